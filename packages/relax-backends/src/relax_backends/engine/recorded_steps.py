"""On a CPU, replays a decode step for as long as the next ones have the same shapes."""

from collections.abc import Callable, Sequence
from functools import partial

from torch import Tensor

from relax_backends.kernels.cpu.graph import CpuGraph

_MOST_ROWS = 64
"""A recording keeps every tensor of its step. With more rows, Python is a small part of the step anyway."""


class RecordedSteps:
    """Only one step is kept, since recording takes little longer than running."""

    def __init__(self, run: Callable[[Sequence[Tensor]], Tensor]) -> None:
        self._run = run
        self.forget()

    def forget(self) -> None:
        """Call this whenever the weights or the cache may have moved."""
        self._shapes: Sequence[tuple[int, ...]] = []
        self._inputs: Sequence[Tensor] = []
        self._graph: CpuGraph | None = None

    def run(self, inputs: Sequence[Tensor]) -> Tensor:
        """The output is valid until the next call."""
        if (shapes := [part.shape for part in inputs]) != self._shapes or inputs[0].shape[-1] > _MOST_ROWS:
            self.forget()
            self._shapes = shapes
            return self._run(inputs)
        if self._graph is None:
            self._inputs, self._graph = inputs, CpuGraph(partial(self._run, inputs))
            return self._graph.output
        for static, new in zip(self._inputs, inputs, strict=True):
            static.copy_(new)
        return self._graph.replay()
