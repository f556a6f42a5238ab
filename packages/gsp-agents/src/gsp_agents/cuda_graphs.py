"""Updates replayed from CUDA graphs, as a small network's kernels take less time to run than to launch."""

from collections import Counter
from collections.abc import Callable, Hashable, Sequence
from typing import Generic, TypeVar

import torch
from torch import Tensor

from gsp_agents.environment import Array

Result = TypeVar("Result")

# CUDA libraries initialise themselves in their first calls, which cannot be captured.
_WARMUP_CALLS = 2


class CudaGraphs(Generic[Result]):
    """A graph for each kind of call. Its inputs are copied to the tensors that it was captured with."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._calls: Counter[Hashable] = Counter()
        self._captured: dict[Hashable, tuple[list[Tensor], Callable[[], Result]]] = {}

    def run(self, kind: Hashable, step: Callable[..., Result], arrays: Sequence[Array]) -> Result:
        """Calls `step` with the arrays as tensors. The next call overwrites the result.

        Calls of one kind, with arrays of the same shapes, must run the same operations and read no value back.
        """
        kind = (kind, *(array.shape for array in arrays))
        if kind not in self._captured:
            inputs = [torch.tensor(array, device=self._device) for array in arrays]
            self._calls[kind] += 1
            if self._calls[kind] <= _WARMUP_CALLS:
                return step(*inputs)
            self._captured[kind] = inputs, capture(lambda: step(*inputs))
        inputs, replay = self._captured[kind]
        for tensor, array in zip(inputs, arrays, strict=True):
            tensor.copy_(torch.from_numpy(array), non_blocking=True)
        return replay()


def capture(run: Callable[[], Result]) -> Callable[[], Result]:
    """Record `run` without running it."""
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        result = run()

    def replay() -> Result:
        graph.replay()
        return result

    return replay
