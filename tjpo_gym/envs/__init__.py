"""The built-in environments. `import tjpo_gym` registers them."""
