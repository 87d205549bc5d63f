"""Generates free text: the engine interface, and the local engine with its KV cache."""
