"""A function replayed from a CUDA graph."""

import gc
from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from gsp_agents.compiled import Results
from gsp_agents.environment import Array

# CUDA libraries initialise themselves in their first calls, which cannot be captured.
_WARMUP_CALLS = 2


class CudaGraph:
    """`run` reads `inputs`, which each call fills. The next call overwrites the results."""

    def __init__(self, run: Callable[[], Results], inputs: Sequence[Tensor]) -> None:
        self._run, self._inputs, self._calls = run, inputs, 0

    def __call__(self, arrays: Sequence[Array]) -> Results:
        for tensor, array in zip(self._inputs, arrays, strict=True):
            tensor.copy_(torch.from_numpy(array), non_blocking=True)
        if self._calls == _WARMUP_CALLS:
            self._run = capture(self._run)
        self._calls += 1
        return {name: tensor.detach() for name, tensor in self._run().items()}

    def is_stale(self) -> bool:
        return False  # A capture does not tell which tensors it uses.


def capture(run: Callable[[], Results]) -> Callable[[], Results]:
    """Record `run` without running it."""
    graph, collects = torch.cuda.CUDAGraph(), gc.isenabled()
    gc.disable()  # Destroying an older graph would ruin the capture.
    try:
        with torch.cuda.graph(graph):
            results = run()
    finally:
        if collects:
            gc.enable()

    def replay() -> Results:
        graph.replay()
        return results

    return replay
