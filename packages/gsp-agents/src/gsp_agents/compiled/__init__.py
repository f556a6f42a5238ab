"""Runs a whole update, or a whole step of acting, as one call.

A small network's operations take less time to compute than torch takes to dispatch them. So a function is traced once,
backward pass and optimizer included, and replayed as machine code on a CPU, or as a CUDA graph on a GPU.
"""

from collections.abc import Callable, Hashable
from typing import Any

import numpy as np
import torch
from torch import Tensor

Results = dict[str, Tensor]
Graph = Callable[[list[Any]], Results]


class Compiled:
    """Calls `function` with each numpy argument as a tensor, and traces it again for new shapes or other arguments.

    If `enabled`, it must read no tensor's value, draw no random number, and change tensors only in place.
    """

    def __init__(self, function: Callable[..., Results], device: torch.device, *, enabled: bool) -> None:
        self._function, self._device = function, device
        self.enabled = enabled and device.type in ("cpu", "cuda")
        self._graphs: dict[Hashable, Graph] = {}

    def __call__(self, *arguments: Any) -> Results:
        if not self.enabled:
            return {name: value.detach() for name, value in self._function(*map(self._tensor, arguments)).items()}
        key = tuple([each.shape if isinstance(each, np.ndarray) else each for each in arguments])
        if key not in self._graphs:
            self._graphs[key] = self._trace(arguments)
        results = self._graphs[key]([each for each in arguments if isinstance(each, np.ndarray)])
        return {name: tensor.detach().clone() for name, tensor in results.items()}

    def __getstate__(self) -> dict[str, Any]:
        """A copy has weights of its own, at other addresses."""
        return vars(self) | {"_graphs": {}}

    def _tensor(self, argument: Any) -> Any:
        if not isinstance(argument, np.ndarray):
            return argument
        return torch.from_numpy(argument.copy()).to(self._device)  # A simulator's arrays may be read-only.

    @torch.inference_mode(False)
    def _trace(self, arguments: tuple[Any, ...]) -> Graph:
        from gsp_agents.compiled.cpu_graph import CpuGraph
        from gsp_agents.compiled.cuda_graph import CudaGraph

        given = list(map(self._tensor, arguments))
        inputs = [each for each in given if isinstance(each, Tensor)]
        return (CpuGraph if self._device.type == "cpu" else CudaGraph)(lambda: self._function(*given), inputs)
