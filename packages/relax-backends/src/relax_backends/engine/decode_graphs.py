"""Replays decode steps from CUDA graphs, one for each of a few batch sizes."""

import logging
from bisect import bisect_left
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from time import perf_counter
from typing import Any

import torch
from numpy.typing import NDArray
from torch import Tensor

from relax_backends.engine.sampler import Ranking
from relax_backends.kernels.check import USE_THE_REFERENCE
from relax_backends.kernels.graphs import Graphs
from relax_backends.model.policy import Policy
from relax_core import RunError

logger = logging.getLogger(__name__)

Arrays = Sequence[NDArray[Any]]
_REPLAY_TOLERANCE = 0.05


def batch_sizes(most: int) -> list[int]:
    """8, 16, 32, 48, 64, 96, 128 and so on, up to the first that holds `most`."""
    sizes = sorted([8, 16, *(factor << shift for factor in (32, 48) for shift in range(most.bit_length()))])
    return sizes[: bisect_left(sizes, most) + 1]


@dataclass(frozen=True)
class _Graph:
    inputs: list[Tensor]
    replay: Callable[[], Tensor]


class DecodeGraphs:
    """A graph holds the whole of `run(inputs, variant)`. `padding(size)` gives inputs on which it changes no job.

    The graphs last as long as the weights stay at their addresses, which a weight update does not change.
    """

    def __init__(
        self,
        policy: Policy,
        run: Callable[[Sequence[Tensor], Ranking], Tensor],
        padding: Callable[[int], Arrays],
        most: int,
    ) -> None:
        self._run, self._padding, self._device = run, padding, policy.spec.device
        self._sizes = batch_sizes(most)
        self._weights, self._buffers = list(policy.module.parameters()), list(policy.module.buffers())
        self._addresses: list[int] = []
        self._graphs: dict[Ranking, dict[int, _Graph]] = {}

    def batch_size(self, jobs: int) -> int:
        return self._sizes[bisect_left(self._sizes, jobs)]

    def replay(self, arrays: Arrays, variant: Ranking) -> Tensor:
        if (addresses := [tensor.data_ptr() for tensor in self._weights + self._buffers]) != self._addresses:
            # Offloaded weights come back at new addresses.
            self._addresses, self._graphs, self._recorder = addresses, {}, Graphs()
        if variant not in self._graphs:
            self._graphs[variant] = self._capture(variant)
        graph = self._graphs[variant][arrays[-1].shape[1]]
        for static, array in zip(graph.inputs, arrays, strict=True):
            static.copy_(torch.from_numpy(array), non_blocking=True)
        return graph.replay()

    def _capture(self, variant: Ranking) -> dict[int, _Graph]:
        """Capture every size at once, so that no later step has to wait."""
        began, graphs = perf_counter(), {}
        try:
            for size in reversed(self._sizes):
                inputs = [torch.from_numpy(array).to(self._device) for array in self._padding(size)]
                graphs[size] = _Graph(inputs, self._recorder.capture(partial(self._run, inputs, variant)))
        except torch.OutOfMemoryError:
            raise
        except RuntimeError as error:
            cause = str(error).strip().partition("\n")[0]
            raise RunError(
                f"A decode step cannot be captured in a CUDA graph: {cause}\n{USE_THE_REFERENCE}"
            ) from error
        self._check(graphs[self._sizes[0]], variant)
        logger.debug("Captured %d CUDA graphs in %.1f s.", len(graphs), perf_counter() - began)
        return graphs

    def _check(self, graph: _Graph, variant: Ranking) -> None:
        """A replay must follow a weight update. The update here negates every weight, which can be undone exactly."""
        for weight in self._weights:
            weight.neg_()
        try:
            replayed, expected = graph.replay()[1].cpu(), self._run(graph.inputs, variant)[1].cpu()
        finally:
            for weight in self._weights:
                weight.neg_()
        if not torch.allclose(replayed, expected, rtol=0, atol=_REPLAY_TOLERANCE, equal_nan=True):
            raise RunError(
                f"After a weight update, a CUDA graph gives a log-prob of {replayed[0]:.3g} where the same step "
                f"without it gives {expected[0]:.3g}. {USE_THE_REFERENCE}"
            )
