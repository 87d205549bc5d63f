"""Plays an environment at random, to learn what it is like and to check it."""
