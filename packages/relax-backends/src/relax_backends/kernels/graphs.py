"""CUDA graphs."""

import gc
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor


class Graphs:
    """Graphs that are replayed one at a time, and so share their memory. Capture the largest first."""

    def __init__(self) -> None:
        self._pool: Any = None

    def capture(self, run: Callable[[], Tensor]) -> Callable[[], Tensor]:
        """A replay of `run`, whose output is valid until the next replay of any. `run` must be safe to repeat."""
        run()  # Kernels cannot be compiled or loaded during a capture.
        graph = torch.cuda.CUDAGraph()
        collects = gc.isenabled()
        gc.disable()  # Destroying an older graph would ruin the capture.
        try:
            with torch.cuda.graph(graph, pool=self._pool, capture_error_mode="thread_local"):
                output = run()
        finally:
            if collects:
                gc.enable()
        self._pool = graph.pool()

        def replay() -> Tensor:
            graph.replay()
            return output

        return replay
