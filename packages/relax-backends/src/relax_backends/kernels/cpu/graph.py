"""What a CUDA graph is to a GPU: a recording of kernel calls, which replays without the Python that made them."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode

from relax_backends.kernels.cpu.jit import recording, use_torch_threads

_ALLOCATIONS = (torch.ops.aten.empty, torch.ops.aten.empty_like, torch.ops.aten.new_empty)


class CpuGraph(TorchDispatchMode):
    """Runs `function` once, and records it. What it calls, and on which memory, must not depend on any values."""

    def __init__(self, function: Callable[[], Tensor]) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self._calls: list[Callable[[], object]] = []
        self._kept: list[object] = []
        """The kernels have only the addresses of some tensors."""
        with recording(self._calls), self:
            self.output = function()

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # Otherwise torch imports its compiler.

    def replay(self) -> Tensor:
        use_torch_threads()
        for call in self._calls:
            call()
        return self.output

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        call = partial(func, *args, **kwargs or {})
        result = call()
        self._kept.append(result)
        inputs = {part.untyped_storage().data_ptr() for part in args if isinstance(part, Tensor)}
        outputs = _listed(result)
        if func._schema.is_mutable:
            self._calls.append(call)
        elif func.overloadpacket not in _ALLOCATIONS and outputs[0].untyped_storage().data_ptr() not in inputs:
            self._calls.append(partial(_call_into, call, outputs))
        return result


def _call_into(call: Callable[[], Any], outputs: Sequence[Tensor]) -> None:
    for output, value in zip(outputs, _listed(call()), strict=True):
        output.copy_(value)


def _listed(result: Any) -> Sequence[Tensor]:
    return result if isinstance(result, list | tuple) else [result]
