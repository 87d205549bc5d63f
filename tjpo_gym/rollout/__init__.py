"""Plays groups of episodes: the runner, its vector environment, its pools of environments, and scripted players."""
