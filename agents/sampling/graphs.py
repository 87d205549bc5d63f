"""CUDA graphs, which launch the thousand small kernels of a decoding pass as one."""

import logging
from collections.abc import Callable, Hashable

import torch
from torch import Tensor


class Graphs:
    """Records a pass the first time that its shape comes, and replays it later. Off CUDA, it only runs the pass."""

    def __init__(self, device: torch.device) -> None:
        self._device, self._can_record = device, device.type == "cuda"
        self._recorded: dict[Hashable, tuple[torch.cuda.CUDAGraph, Tensor]] = {}

    def run(self, shape: Hashable, forward: Callable[[], Tensor]) -> Tensor:
        """Run a pass that reads and writes the same tensors at each call. Its result lasts until the next one."""
        if self._can_record and shape not in self._recorded:
            try:
                self._record(shape, forward)
            except torch.OutOfMemoryError:
                raise
            except RuntimeError as error:
                self._can_record = False
                logging.getLogger(__name__).warning("Warning: this model decodes without CUDA graphs: %s", error)
        if shape not in self._recorded:
            return forward()
        graph, result = self._recorded[shape]
        graph.replay()
        return result

    def _record(self, shape: Hashable, forward: Callable[[], Tensor]) -> None:
        # A weight that autocast has cached would be freed while the graph still reads it.
        uncached = torch.autocast("cuda", torch.bfloat16, torch.is_autocast_enabled("cuda"), cache_enabled=False)
        with torch.cuda.device(self._device), uncached:
            # A trial sets the kernels up, and finds a model that waits for the device, which cannot be recorded.
            mode = torch.cuda.get_sync_debug_mode()
            torch.cuda.set_sync_debug_mode("error")
            try:
                forward()
            finally:
                torch.cuda.set_sync_debug_mode(mode)
            pool = next((earlier.pool() for earlier, _ in self._recorded.values()), None)
            with torch.cuda.graph(graph := torch.cuda.CUDAGraph(), pool, capture_error_mode="thread_local"):
                result = forward()
        self._recorded[shape] = graph, result
