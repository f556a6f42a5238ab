"""Runs a whole update, or a whole step of acting, as one call.

A small network's operations take less time to compute than torch takes to dispatch them. So a function is traced once,
backward pass and optimizer included, and replayed as machine code on a CPU, or as a CUDA graph on a GPU.
"""

from collections.abc import Callable, Sequence
from threading import Lock
from typing import Any, Protocol

import numpy as np
import torch
from torch import Tensor

from gsp_agents.environment import Array

Results = dict[str, Tensor]


class Graph(Protocol):
    def __call__(self, arrays: Sequence[Array]) -> Results: ...

    def is_stale(self) -> bool:
        """Whether a tensor that it uses has moved to other memory."""


class Compiled:
    """Calls `function` with each numpy argument as a tensor, and traces it again for new shapes or other arguments.

    If `enabled`, it must read no tensor's value and draw no random number. Its Python runs only when it is traced, so
    any state must be in tensors that exist before the call, and change in place.
    """

    def __init__(self, function: Callable[..., Results], device: torch.device, *, enabled: bool) -> None:
        self._function, self._device = function, device
        self.enabled = enabled and device.type in ("cpu", "cuda")
        self._graphs: dict[tuple[Any, ...], Graph] = {}
        self._lock = Lock()  # All calls of a graph use the same memory.

    def __call__(self, *arguments: Any) -> Results:
        if not self.enabled:
            return {name: value.detach() for name, value in self._function(*map(self._tensor, arguments)).items()}
        key = tuple(
            [(each.dtype, each.shape) if isinstance(each, np.ndarray) else (type(each), each) for each in arguments]
        )
        with self._lock:
            graph = self._graphs.get(key)
            if graph is None or graph.is_stale():
                graph = self._graphs[key] = self._trace(arguments)
            results = graph([each for each in arguments if isinstance(each, np.ndarray)])
            return {name: tensor.clone() for name, tensor in results.items()}

    def __getstate__(self) -> dict[str, Any]:
        """A copy has weights of its own, at other addresses."""
        return vars(self) | {"_graphs": {}, "_lock": None}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state, _lock=Lock())

    def _tensor(self, argument: Any) -> Any:
        if not isinstance(argument, np.ndarray):
            return argument
        return torch.from_numpy(argument.copy()).to(self._device)  # A simulator's arrays may be read-only.

    @torch.inference_mode(False)
    def _trace(self, arguments: tuple[Any, ...]) -> Graph:
        from gsp_agents.compiled.cpu_graph import CpuGraph
        from gsp_agents.compiled.cuda_graph import CudaGraph

        if any(isinstance(each, Tensor) for each in arguments):
            raise TypeError("a compiled function takes numpy arrays, not tensors")
        # A clone is always aligned alike. numpy's memory is not, and torch's matmuls round by alignment.
        given = [self._tensor(each).clone() if isinstance(each, np.ndarray) else each for each in arguments]
        inputs = [each for each in given if isinstance(each, Tensor)]
        return (CpuGraph if self._device.type == "cpu" else CudaGraph)(lambda: self._function(*given), inputs)
