"""A traced function as a list of kernel calls on fixed addresses."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from functools import partial
from itertools import groupby
from typing import Any

import numpy as np
import torch
from torch import Tensor, UntypedStorage
from torch.utils._pytree import tree_map_only

from gsp_agents.compiled import Results
from gsp_agents.compiled.elementwise import Call, elementwise
from gsp_agents.compiled.llvm import interpreter
from gsp_agents.compiled.matmul import PANEL_SHAPE, matmul
from gsp_agents.compiled.trace import Operation, Trace, tensors_in, traced
from gsp_agents.environment import Array


class CpuGraph:
    """`run` reads `inputs`, which each call fills. The next call overwrites the results.

    torch runs any operation that has no kernel.
    """

    def __init__(self, run: Callable[[], Results], inputs: Sequence[Tensor]) -> None:
        trace, results = traced(run, inputs)
        self._state = list(trace.state.values())
        self._addresses = list(map(Tensor.data_ptr, self._state))
        self._inputs, self._panel = [tensor.numpy() for tensor in inputs], torch.zeros(PANEL_SHAPE)
        self.operations, self._results = _sharing_memory(trace, results)
        self._steps: list[Callable[[], object]] = []
        for has_kernels, operations in groupby(self.operations, lambda each: isinstance(each.action, str)):
            if has_kernels:
                self._steps.append(_Calls([call for operation in operations for call in self._calls(operation)]))
            else:
                self._steps += [partial(_run_in_torch, operation) for operation in operations]

    def __call__(self, arrays: Sequence[Array]) -> Results:
        for own, array in zip(self._inputs, arrays, strict=True):
            own[...] = array
        for step in self._steps:
            step()
        return self._results

    def is_stale(self) -> bool:
        """`share_memory_`, for one, frees a weight's memory, as does sending it to another process."""
        return list(map(Tensor.data_ptr, self._state)) != self._addresses

    def _calls(self, operation: Operation) -> list[Call]:
        name, outputs = str(operation.action), operation.outputs
        # Kernels read numbers from memory too, so that one serves for all values. The operation keeps them alive.
        operation.inputs = [
            each if each is None or isinstance(each, Tensor) else torch.tensor(float(each), dtype=torch.float32)
            for each in operation.inputs
        ]
        if name.startswith("matmul"):
            left, right, bias = operation.inputs
            return matmul(outputs[0], left, right, bias.expand_as(outputs[0]), self._panel, relu=name != "matmul")
        inputs = [None if each is None else each.expand_as(outputs[0]) for each in operation.inputs]
        return elementwise(name, outputs, inputs)


class _Calls:
    """Runs consecutive kernels in one call from Python, and owns their arguments."""

    def __init__(self, calls: Sequence[Call]) -> None:
        self._arguments = [np.array(call[1:], np.int64) for call in calls]
        rows = [(call[0], arguments.ctypes.data) for call, arguments in zip(calls, self._arguments, strict=True)]
        self._table = np.array(rows, np.int64)
        self._header = np.array([len(calls), self._table.ctypes.data], np.int64)
        self._run = partial(interpreter(), self._header.ctypes.data)

    def __call__(self) -> None:
        self._run()


def _run_in_torch(operation: Operation) -> None:
    assert callable(operation.action)
    args, kwargs = operation.inputs
    result = operation.action(*args, **kwargs)
    for output, value in zip(operation.outputs, tensors_in(result), strict=True):
        output.copy_(value)


def _sharing_memory(trace: Trace, results: Results) -> tuple[list[Operation], Results]:
    """Puts each temporary in the memory of the last one of its size to be done with, which is still in the cache."""
    uses = [
        dict.fromkeys(storage for storage in map(Tensor.untyped_storage, used) if storage in trace.temporaries)
        for used in (*(tensors_in(each.outputs, each.inputs) for each in trace.operations), tensors_in(results))
    ]
    last_use = {storage: index for index, used in enumerate(uses) for storage in used}
    homes: dict[UntypedStorage, UntypedStorage] = {}
    free: dict[int, list[UntypedStorage]] = defaultdict(list)
    for index, used in enumerate(uses):
        for storage in used:
            if storage not in homes:
                homes[storage] = free[storage.nbytes()].pop() if free[storage.nbytes()] else storage
        for storage in used:
            if last_use[storage] == index:
                free[storage.nbytes()].append(homes[storage])

    def moved(tensor: Tensor) -> Tensor:
        if (home := homes.get(tensor.untyped_storage())) is None:
            return tensor.detach()
        return tensor.new_empty(0).set_(home, tensor.storage_offset(), tensor.shape, tensor.stride())

    def relocated(value: Any) -> Any:
        return tree_map_only(Tensor, moved, value)

    return [
        Operation(each.action, relocated(each.outputs), relocated(each.inputs)) for each in trace.operations
    ], relocated(results)
