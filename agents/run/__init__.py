"""The run folder: its lock, checkpoints, metrics and stored evaluations. Importing this does not import torch."""
