"""A training step as a CUDA graph: one launch in place of hundreds."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable

import torch
from torch import Tensor

# These let cuDNN time its algorithms and the optimiser make its state, neither of which can be captured.
STEPS_BEFORE_CAPTURE = 2


class CudaGraphStep:
    """Calls `step(indices)`, from a graph for each shape of `indices`. Every call takes exactly one step.

    `step` must not wait for the GPU, and must keep whatever changes between calls in tensors that stay in place.
    """

    def __init__(self, step: Callable[[Tensor], None], device: torch.device) -> None:
        self.step, self.device = step, device
        self.side = torch.cuda.Stream(device)
        self.calls: Counter[torch.Size] = Counter()
        self.graphs: dict[torch.Size, tuple[torch.cuda.CUDAGraph, Tensor]] = {}

    def __call__(self, indices: Tensor) -> None:
        shape = indices.shape
        self.calls[shape] += 1
        with torch.cuda.device(self.device):
            if self.calls[shape] <= STEPS_BEFORE_CAPTURE:
                self._warm_up(indices)
                return
            if shape not in self.graphs:
                self.graphs[shape] = self._capture(indices.clone())
            graph, captured_indices = self.graphs[shape]
            captured_indices.copy_(indices)
            graph.replay()

    def _warm_up(self, indices: Tensor) -> None:
        """On the stream of the capture, for which cuBLAS then has its workspace."""
        self.side.wait_stream(torch.cuda.current_stream())
        # cuDNN's rules of thumb suit ungrouped convolutions on large batches. It remembers what it has timed.
        before, torch.backends.cudnn.benchmark = torch.backends.cudnn.benchmark, True
        try:
            with torch.cuda.stream(self.side):
                self.step(indices)
        finally:
            torch.backends.cudnn.benchmark = before
        torch.cuda.current_stream().wait_stream(self.side)

    def _capture(self, indices: Tensor) -> tuple[torch.cuda.CUDAGraph, Tensor]:
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph, stream=self.side):
            self.step(indices)
        return graph, indices
