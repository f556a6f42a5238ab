"""Records the operations of a function, without changing any tensor that existed before it."""

import inspect
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cache
from typing import Any

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

from gsp_agents.compiled.decompositions import DECOMPOSITIONS, adam_constants
from gsp_agents.compiled.formulas import FORMULAS, IDENTITIES
from gsp_agents.compiled.llvm import ELEMENTS

_ALLOCATIONS = {"empty", "empty_like", "empty_strided", "new_empty", "new_empty_strided"}
_FILLS = {"zeros": 0, "zeros_like": 0, "new_zeros": 0, "zero": 0, "ones": 1, "ones_like": 1, "new_ones": 1}
_SOURCES = {"clone": "self", "_to_copy": "self", "scalar_tensor": "s", "fill": "value", "full_like": "fill_value"}
# With this many threads, torch is the faster for a product of this many terms.
_MANY_THREADS, _LARGE_PRODUCT = 4, 2**25


@dataclass
class Operation:
    action: str | Callable[..., Any]
    """A formula's name, `matmul`, `matmul_relu`, or a function to call with the inputs."""
    outputs: list[Tensor]
    inputs: list[Any]


def storage_id(tensor: Tensor) -> int:
    return tensor.untyped_storage().data_ptr()


def tensors_in(*values: Any) -> list[Tensor]:
    return [leaf for leaf in tree_leaves(values) if isinstance(leaf, Tensor) and leaf.numel()]


class Trace(TorchDispatchMode):
    """Each operation also runs on the temporaries, to give their shapes. Their values mean nothing."""

    def __init__(self, inputs: Sequence[Tensor]) -> None:
        super().__init__()
        self.operations: list[Operation] = []
        self.temporaries: dict[int, Tensor] = {}
        self._inputs = {storage_id(tensor) for tensor in inputs}

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # Skipping it would import it, which takes seconds.

    def __torch_dispatch__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs, schema, name = kwargs or {}, function._schema, function.overloadpacket.__name__
        if name == "_local_scalar_dense" or (
            torch.Tag.nondeterministic_seeded in function.tags and "attention" not in name
        ):
            raise TypeError(f"a compiled function cannot call {function}")
        if function.is_view or torch.Tag.inplace_view in function.tags or name.lstrip("_").startswith("unsafe_"):
            return function(*args, **kwargs)
        given = {each.name: each.default_value for each in schema.arguments}
        given |= dict(zip(given, args, strict=False)) | kwargs
        is_supported = all(each.dtype in ELEMENTS for each in tensors_in(args, kwargs)) and not (
            given.get("rounding_mode") or "out" in given
        )
        if is_supported and name == "_fused_adam_":
            return self._adam(given)
        if is_supported and name in DECOMPOSITIONS:
            with self:
                result = DECOMPOSITIONS[name](*_arguments(DECOMPOSITIONS[name], given))
            if result is not NotImplemented:
                return result

        written = tensors_in([given[each.name] for each in schema.arguments if each.alias_info])
        changes_state = any(storage_id(tensor) not in self.temporaries for tensor in written)
        result = (args[0] if schema.returns else None) if changes_state else function(*args, **kwargs)
        if is_supported and isinstance(result, Tensor) and result.dtype in ELEMENTS:
            lowered = self._lower(name.removesuffix("_"), given, result, in_place=bool(written))
            if lowered is not None:
                return lowered
        outputs = [] if written else [self._temporary(tensor) for tensor in tensors_in(result)]
        self._record(lambda positional, named: function(*positional, **named), outputs, [args, kwargs])
        return result

    def _lower(self, name: str, given: dict[str, Any], result: Tensor, *, in_place: bool) -> Tensor | None:
        """Records the kernel for an operation that gave `result`, and returns its output. None if there is none."""
        if name in _ALLOCATIONS or not result.numel():
            return self._temporary(result)
        if name in ("mm", "addmm"):
            return None if in_place else self._matmul(given, result)
        if name in IDENTITIES:
            return self._reduce(name, given, result)
        inputs: list[Any]
        if name in _FILLS or name in _SOURCES:
            name, inputs = "copy", [_FILLS[name] if name in _FILLS else given[_SOURCES[name]]]
        elif name in FORMULAS:
            inputs = _arguments(FORMULAS[name], given)
        else:
            return None
        if not in_place:
            result = self._temporary(result if name == "copy" else _laid_out_like(result, tensors_in(inputs)))
        last = self.operations[-1] if self.operations else None
        if name == "relu" and in_place and last and last.action == "matmul" and _is_all_of(result, last.outputs[0]):
            last.action = "matmul_relu"
        else:
            self._record(name, [result], inputs)
        return result

    def _matmul(self, given: dict[str, Any], result: Tensor) -> Tensor | None:
        left, right, bias = (
            (given["mat1"], given["mat2"], given["self"]) if "mat1" in given else (given["self"], given["mat2"], 0)
        )
        terms = result.numel() * len(right)
        is_large = torch.get_num_threads() >= _MANY_THREADS and terms >= _LARGE_PRODUCT
        if (
            is_large
            or not terms
            or result.dtype != torch.float32
            or given.get("alpha", 1) != 1
            or given.get("beta", 1) != 1
        ):
            return None
        # Activations have the batch as their fastest axis. Then no weight is ever transposed, and no lane is idle.
        if storage_id(right) not in self.temporaries.keys() | self._inputs:
            result = result.T.contiguous().T
        self._record("matmul", [self._temporary(result)], [left, right, bias])
        return result

    def _reduce(self, name: str, given: dict[str, Any], result: Tensor) -> Tensor:
        source = given["self"]
        axes = [axis % max(source.ndim, 1) for axis in given.get("dim") or range(source.ndim)]
        kept = result.reshape([1 if axis in axes else size for axis, size in enumerate(source.shape)])
        kept = self._temporary(_laid_out_like(kept, [source]))
        # An integer cannot hold an infinity.
        first = IDENTITIES[name] if kept.is_floating_point() else max(-(2.0**62), min(IDENTITIES[name], 2.0**62))
        self._record("copy", [kept], [first])
        self._record(f"accumulate_{name}", [kept.expand(source.shape)], [kept, source])
        return kept if given.get("keepdim") else kept.squeeze(axes)

    def _adam(self, given: dict[str, Any]) -> None:
        with self:
            constants = adam_constants(*_arguments(adam_constants, given | {"step": given["state_steps"][0]}))
        for *state, grad in zip(*(given[name] for name in ("self", "exp_avgs", "exp_avg_sqs", "grads")), strict=True):
            self._record("adam", state, [*state, grad, *constants])

    def _temporary(self, tensor: Tensor) -> Tensor:
        if tensor.numel():
            self.temporaries[storage_id(tensor)] = tensor.detach()
        return tensor

    def _record(self, action: str | Callable[..., Any], outputs: list[Tensor], inputs: list[Any]) -> None:
        # Views of their own, as torch may later reshape these in place.
        self.operations.append(Operation(action, *tree_map_only(Tensor, Tensor.detach, (outputs, inputs))))


def _arguments(function: Callable[..., Any], given: dict[str, Any]) -> list[Any]:
    return [given.get(name) if default is None else given.get(name, default) for name, default in _defaults(function)]


@cache
def _defaults(function: Callable[..., Any]) -> list[tuple[str, Any]]:
    parameters = inspect.signature(function).parameters.values()
    return [(each.name, None if each.default is each.empty else each.default) for each in parameters]


def _is_all_of(view: Tensor, tensor: Tensor) -> bool:
    return view.data_ptr() == tensor.data_ptr() and view.numel() == tensor.numel()


def _laid_out_like(result: Tensor, operands: Sequence[Tensor]) -> Tensor:
    """A copy with its axes in the order of the largest operand's. The longest axis is the fastest if none decides."""
    strides = [torch.broadcast_tensors(each, result)[0].stride() for each in operands if each.ndim]
    if result.ndim < 2 or not strides:
        return result
    shape = torch.broadcast_shapes(result.shape, *(each.shape for each in operands))
    spans = [[stride for stride, size in zip(own, shape, strict=True) if stride and size > 1] for own in strides]
    model = max(zip(spans, strides, strict=True), key=lambda each: (len(each[0]), each[0] != sorted(each[0])[::-1]))[1]
    order = sorted(range(result.ndim), key=lambda axis: -(model[axis] or 1.5) if shape[axis] > 1 else -result.numel())
    return torch.empty_permuted(result.shape, order, dtype=result.dtype).copy_(result)
