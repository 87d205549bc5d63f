"""The user's agent program as an environment."""
