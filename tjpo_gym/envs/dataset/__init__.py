"""A dataset as an environment: rows of prompts, reward functions as TRL takes them, and Python functions as tools."""
