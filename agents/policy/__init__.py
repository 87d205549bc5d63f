"""Turns prompts into tokens, and gives constrained or free-text replies with their log-probabilities."""
