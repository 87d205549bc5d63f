"""The mechanics of an update: mini-batches, micro-batches, the optimizer and data parallelism."""
