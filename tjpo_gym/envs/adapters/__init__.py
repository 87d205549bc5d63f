"""Adapters for other people's environments. Each needs its package, which is an extra of the same name."""
