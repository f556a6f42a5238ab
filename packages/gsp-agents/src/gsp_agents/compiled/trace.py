"""Records the operations of a function, without changing any tensor that existed before it."""

import inspect
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cache
from threading import Lock
from typing import Any

import torch
from torch import Tensor, UntypedStorage
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_map_only

from gsp_agents.compiled import Results
from gsp_agents.compiled.decompositions import DECOMPOSITIONS, adam_constants
from gsp_agents.compiled.formulas import FORMULAS, IDENTITIES
from gsp_agents.compiled.llvm import ELEMENTS

_COMPOSITE = torch._C.DispatchKey.CompositeImplicitAutograd
_UNMARKED_VIEWS = {"_unsafe_view", "unsafe_split", "unsafe_split_with_sizes"}
_ALLOCATIONS = {"empty", "empty_like", "empty_permuted", "empty_strided", "new_empty", "new_empty_strided"}
_FILLS = {"zeros": 0, "zeros_like": 0, "new_zeros": 0, "zero": 0, "ones": 1, "ones_like": 1, "new_ones": 1}
# Operations that copy one of their arguments, and its name.
_COPIES = {"copy": "src", "clone": "self", "_to_copy": "self", "scalar_tensor": "s", "fill": "value"}
_COPIES |= dict.fromkeys(("full", "full_like", "new_full"), "fill_value")
_ON_BOOLEANS = {"bitwise_and": "logical_and", "bitwise_or": "logical_or", "bitwise_not": "logical_not"}
# No kernel has these options.
_OPTIONS = ("rounding_mode", "amsgrad", "maximize", "grad_scale", "found_inf")
# With this many threads, torch is the faster for a product of this many terms.
_MANY_THREADS, _LARGE_PRODUCT = 4, 2**25
_ONEDNN_FLAG = Lock()  # The flag is one for all threads.


@dataclass
class Operation:
    action: str | Callable[..., Any]
    """A formula's name, `matmul`, `matmul_relu`, or one of torch's operators, whose inputs are (args, kwargs)."""
    outputs: list[Tensor]
    inputs: list[Any]


def traced(run: Callable[[], Results], inputs: Sequence[Tensor]) -> tuple["Trace", Results]:
    # Without oneDNN, torch composes an LSTM of operations that have kernels.
    with _ONEDNN_FLAG, torch.backends.mkldnn.flags(enabled=False, allow_tf32=None), RefuseReads():
        try:
            with Trace(inputs, reorders=True) as trace:
                return trace, run()
        except RuntimeError:  # A `view` may need the strides that torch would have given.
            with Trace(inputs, reorders=False) as trace:
                return trace, run()


def tensors_in(*values: Any) -> list[Tensor]:
    """Those that are not empty, at any depth of lists, tuples and dicts."""
    found = []
    for value in values:
        if isinstance(value, list | tuple | dict):
            found += tensors_in(*(value.values() if isinstance(value, dict) else value))
        elif isinstance(value, Tensor) and value.numel():
            found.append(value)
    return found


class RefuseReads(TorchFunctionMode):
    """These read a tensor without any operation that `Trace` would see."""

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if function in (Tensor.tolist, Tensor.numpy, Tensor.__array__):
            raise TypeError(f"a compiled function cannot call {function.__name__}")
        return function(*args, **(kwargs or {}))


class Trace(TorchDispatchMode):
    """Each operation also runs on the temporaries, to give their shapes. Their values mean nothing.

    If it `reorders`, a result has the strides that suit the kernels, and not those that torch would give.
    """

    def __init__(self, inputs: Sequence[Tensor], *, reorders: bool) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.operations: list[Operation] = []
        self.temporaries: set[UntypedStorage] = set()
        self.state: dict[UntypedStorage, Tensor] = {}
        """A tensor for each storage that is neither an input nor a temporary."""
        self._inputs, self._reorders = {tensor.untyped_storage() for tensor in inputs}, reorders

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # Skipping it would import it, which takes seconds.

    def __torch_dispatch__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs, name = kwargs or {}, function.overloadpacket.__name__
        if name == "lift_fresh" and args[0].untyped_storage().resizable():
            with self:  # `torch.tensor` gives a new tensor in each call, which the function may then change.
                return args[0].clone()
        if torch._C._dispatch_has_kernel_for_dispatch_key(function.name(), _COMPOSITE):
            # These arrive whole where autograd is bypassed. Some, such as `reshape`, claim to be views and may copy.
            with self:
                return function._op_dk(_COMPOSITE, *args, **kwargs)
        operands = tensors_in(args, kwargs)
        for tensor in operands:
            if (storage := tensor.untyped_storage()) not in self.temporaries and storage not in self._inputs:
                self.state.setdefault(storage, tensor)
        if function.is_view or torch.Tag.inplace_view in function.tags or name in _UNMARKED_VIEWS:
            return function(*args, **kwargs)
        if _is_unrepeatable(function, operands):
            raise TypeError(f"a compiled function cannot call {function}")

        given = {each.name: each.default_value for each in function._schema.arguments}
        given |= dict(zip(given, args, strict=False)) | kwargs
        written = _written(function, given)
        result = self._rehearse(function, args, kwargs, written)
        if _may_have_kernel(function, given, [*operands, *tensors_in(result)]):
            lowered = self._lower(name, given, result, written)
            if lowered is not NotImplemented:
                return lowered
        return self._leave_to_torch(function, args, kwargs, result, written)

    def _rehearse(self, function: Any, args: Any, kwargs: Any, written: Sequence[Tensor]) -> Any:
        """Calls it with a copy of each tensor that it must not change yet."""
        copies = {id(each): each.clone() for each in written if each.untyped_storage() not in self.temporaries}
        if not copies:
            return function(*args, **kwargs)
        originals = {id(copies[id(each)]): each for each in written if id(each) in copies}
        args, kwargs = tree_map_only(Tensor, lambda each: copies.get(id(each), each), (args, kwargs))
        return tree_map_only(Tensor, lambda each: originals.get(id(each), each), function(*args, **kwargs))

    def _leave_to_torch(self, function: Any, args: Any, kwargs: Any, result: Any, written: Sequence[Tensor]) -> Any:
        def output(tensor: Tensor) -> Tensor:
            # A clone, as some operators return one of their arguments, or the same tensor twice.
            return tensor if any(tensor is each for each in written) else self._temporary(tensor.clone())

        result = tree_map_only(Tensor, output, result)
        self._record(function, tensors_in(result), [args, kwargs])
        return result

    def _lower(self, name: str, given: dict[str, Any], result: Any, written: Sequence[Tensor]) -> Any:
        """Records the kernels for an operation that gave `result`, and returns its output, or NotImplemented."""
        outputs = written or tensors_in(result)
        is_float = bool(outputs) and all(each.dtype == torch.float32 for each in outputs)
        if name in _ALLOCATIONS:
            return self._temporary(result)
        if isinstance(result, Tensor) and not outputs:
            return result
        if name == "_fused_adam_":
            return self._adam(given)
        if name in DECOMPOSITIONS and (is_float or name == "argmax"):
            return self._decompose(DECOMPOSITIONS[name], given, result)
        if name in ("mm", "addmm") and is_float:
            return self._matmul(given, result)
        if name in IDENTITIES and is_float:
            return self._reduce(name, given, result)
        if isinstance(result, Tensor) and (formula := _formula(name.removesuffix("_"), given, result)):
            return self._in_place(*formula, result) if written else self._elementwise(*formula, result)
        return NotImplemented

    def _decompose(self, decomposition: Callable[..., Any], given: dict[str, Any], result: Any) -> Any:
        with self:
            composed = decomposition(*_arguments(decomposition, given))
            if self._reorders or not isinstance(composed, Tensor):
                return composed
            return torch.empty_like(result).copy_(composed)

    def _elementwise(self, formula: str, inputs: list[Any], result: Tensor) -> Tensor:
        if self._reorders and formula != "copy":
            result = _laid_out_like(result, tensors_in(inputs))
        self._record(formula, [self._temporary(result)], inputs)
        return result

    def _in_place(self, formula: str, inputs: list[Any], result: Tensor) -> Any:
        # A kernel's lanes must not read or write what another lane writes.
        aliases = [each for each in tensors_in(inputs) if each.untyped_storage() is result.untyped_storage()]
        if 0 in result.stride() or not all(each.is_set_to(result) for each in aliases):
            return NotImplemented
        last = self.operations[-1] if self.operations else None
        if formula == "relu" and last and last.action == "matmul" and _is_all_of(result, last.outputs[0]):
            last.action = "matmul_relu"
        else:
            self._record(formula, [result], inputs)
        return result

    def _matmul(self, given: dict[str, Any], result: Tensor) -> Any:
        left, right = given.get("mat1", given["self"]), given["mat2"]
        terms = result.numel() * len(right)
        is_large = torch.get_num_threads() >= _MANY_THREADS and terms >= _LARGE_PRODUCT
        if is_large or not terms or given.get("alpha", 1) != 1 or given.get("beta", 1) != 1:
            return NotImplemented
        # Activations have the batch as their fastest axis. Then no weight is ever transposed, and no lane is idle.
        if self._reorders and right.untyped_storage() in self.state:
            result = result.T.contiguous().T
        self._record("matmul", [self._temporary(result)], [left, right, given["self"] if "mat1" in given else 0])
        return result

    def _reduce(self, name: str, given: dict[str, Any], result: Tensor) -> Tensor:
        source = given["self"]
        axes = [axis % max(source.ndim, 1) for axis in given.get("dim") or range(source.ndim)]
        kept = result.reshape([1 if axis in axes else size for axis, size in enumerate(source.shape)])
        kept = self._temporary(_laid_out_like(kept, [source]) if self._reorders else kept)
        self._record("copy", [kept], [IDENTITIES[name]])
        self._record(f"accumulate_{name}", [kept.expand(source.shape)], [kept, source])
        return kept if given.get("keepdim") else kept.squeeze(axes)

    def _adam(self, given: dict[str, Any]) -> None:
        with self:
            constants = adam_constants(*_arguments(adam_constants, given))
        tensors = (given[name] for name in ("self", "exp_avgs", "exp_avg_sqs", "grads"))
        for *state, grad, own in zip(*tensors, constants, strict=True):
            self._record("adam", state, [*state, grad, *own])

    def _temporary(self, tensor: Tensor) -> Tensor:
        if tensor.numel():
            self.temporaries.add(tensor.untyped_storage())
        return tensor

    def _record(self, action: str | Callable[..., Any], outputs: list[Tensor], inputs: list[Any]) -> None:
        # Views of their own, as torch may later reshape these in place.
        self.operations.append(Operation(action, *tree_map_only(Tensor, Tensor.detach, (outputs, inputs))))


def _is_unrepeatable(function: Any, operands: Sequence[Tensor]) -> bool:
    """Whether it draws random numbers, or gives a shape or a Python number that depends on a tensor's values."""
    if function is torch.ops.aten.index.Tensor:
        return any(index.dtype in (torch.bool, torch.uint8) for index in operands[1:])
    if torch.Tag.nondeterministic_seeded in function.tags:
        return "attention" not in function.__name__  # On a CPU, those have no dropout.
    return torch.Tag.data_dependent_output in function.tags or torch.Tag.dynamic_output_shape in function.tags


def _written(function: Any, given: dict[str, Any]) -> list[Tensor]:
    names = [each.name for each in function._schema.arguments if each.is_write]
    if function is torch.ops.aten.native_batch_norm.default:  # Its schema omits them.
        names += ["running_mean", "running_var"]
    return tensors_in([given[name] for name in names])


def _may_have_kernel(function: Any, given: dict[str, Any], tensors: Sequence[Tensor]) -> bool:
    return (
        function.namespace == "aten"
        and all(tensor.dtype in ELEMENTS and tensor.is_cpu for tensor in tensors)
        and not any(each.is_out for each in function._schema.arguments)
        and all(given.get(option) is None or given[option] is False for option in _OPTIONS)
    )


def _formula(name: str, given: dict[str, Any], result: Tensor) -> tuple[str, list[Any]] | None:
    """Its name and inputs, if computing it in float32 rounds no integer that torch would keep exact."""
    inputs: list[Any]
    if name in _FILLS or name in _COPIES:
        name, inputs = "copy", [_FILLS[name] if name in _FILLS else given[_COPIES[name]]]
    elif (name := _ON_BOOLEANS.get(name, name)) in FORMULAS:
        inputs = _arguments(FORMULAS[name], given)
    else:
        return None
    dtypes = {each.dtype for each in tensors_in(inputs, result)}
    is_cast = torch.float32 in dtypes and (result.dtype != torch.int64 or name == "copy")
    return (name, inputs) if is_cast or torch.int64 not in dtypes else None


def _arguments(function: Callable[..., Any], given: dict[str, Any]) -> list[Any]:
    return [given.get(name, default) for name, default in _defaults(function)]


@cache
def _defaults(function: Callable[..., Any]) -> list[tuple[str, Any]]:
    parameters = inspect.signature(function).parameters.values()
    return [(each.name, None if each.default is each.empty else each.default) for each in parameters]


def _is_all_of(view: Tensor, tensor: Tensor) -> bool:
    return view.data_ptr() == tensor.data_ptr() and view.numel() == tensor.numel()


def _laid_out_like(result: Tensor, operands: Sequence[Tensor]) -> Tensor:
    """A copy with its axes in the order of the operand that spans the most, and of a transposed one in a tie."""
    if result.ndim < 2 or not operands:
        return result
    operands = torch.broadcast_tensors(result, *operands)[1:]

    def precedence(operand: Tensor) -> tuple[int, bool]:
        strides = [stride for stride, size in zip(operand.stride(), operand.shape, strict=True) if stride and size > 1]
        return len(strides), strides != sorted(strides, reverse=True)

    model = max(operands, key=precedence)
    # An axis that the model is broadcast along comes just outside its fastest one.
    order = sorted(range(result.ndim), key=lambda axis: (model.shape[axis] > 1, -(model.stride()[axis] or 1.5)))
    return torch.empty_permuted(result.shape, order, dtype=result.dtype).copy_(result)
