"""The `tjpo` command."""
