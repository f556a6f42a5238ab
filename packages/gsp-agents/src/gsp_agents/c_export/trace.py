"""Records a torch function as a graph of the few operators that have a form in C."""

import sys
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from types import FrameType
from typing import Any

import torch
from torch import Tensor
from torch._decomp import decomposition_table
from torch._ops import OpOverload
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

from gsp_agents.c_export.decompositions import DECOMPOSITIONS, lstm_by_layers
from gsp_agents.c_export.operators import PRIMITIVES, REARRANGEMENTS, VIEWS
from gsp_agents.compiled.trace import RefuseReads, tensors_in

_COMPOSITE = torch._C.DispatchKey.CompositeImplicitAutograd
_SHAPE_ONLY = {f"{fill}_like" for fill in ("empty", "full", "ones", "zeros")}
_SHAPE_ONLY |= {f"new_{fill}" for fill in ("empty", "full", "ones", "zeros")}
_COMPUTED = (torch.float32, torch.float64, torch.int32, torch.int64, torch.bool)
NARROW_INTEGERS = (torch.int8, torch.uint8, torch.int16)  # Arithmetic in these wraps around, and a float's does not.
_OUR_MODULES = ("torch.", f"{__package__}.", "gsp_agents.compiled.")


class UnsupportedError(ValueError):
    """The function does something that the C export cannot."""


@dataclass(eq=False)
class Node:
    """A tensor that depends on the inputs. Any other is a constant, and stays a tensor."""

    name: str
    """The input's, or the operator's."""
    example: Tensor
    operator: OpOverload | None
    arguments: dict[str, Any]
    """By their names in the operator's schema."""
    origin: str = ""
    """The Python function that called the operator."""

    @property
    def operands(self) -> list["Node"]:
        return [each for each in tree_leaves(self.arguments) if isinstance(each, Node)]


def traced(
    function: Callable[..., Mapping[str, Tensor]], shapes: Mapping[str, tuple[int, ...]]
) -> tuple[list[Node], dict[str, Node | Tensor]]:
    """The nodes that the outputs need, in order, and the outputs."""
    inputs = {name: torch.zeros(shape) for name, shape in shapes.items()}
    recorder = _Recorder(inputs)
    with torch.no_grad(), recorder:
        results = _without_mutation(function, inputs.values())
    outputs = {name: recorder.nodes.get(id(result), result) for name, result in results.items()}
    needed = {each for each in outputs.values() if isinstance(each, Node)}
    for node in reversed(recorder.nodes.values()):
        if node in needed:
            needed.update(node.operands)
    return [node for node in recorder.nodes.values() if node in needed], outputs


def _without_mutation(function: Callable[..., Mapping[str, Tensor]], inputs: Iterable[Tensor]) -> dict[str, Tensor]:
    """`torch.func.functionalize` would miss the in-place steps within composite operators, such as a GRU."""
    wrapped = [torch._to_functional_tensor(each) for each in inputs]
    torch._enable_functionalization(reapply_views=True)
    try:
        with _WholeLstms():
            results = function(*wrapped)
        copies = {name: result.clone() for name, result in results.items()}  # A clone applies pending changes.
    finally:
        torch._disable_functionalization()
    return {
        name: torch._from_functional_tensor(each) if torch._is_functional_tensor(each) else each
        for name, each in copies.items()
    }


class _WholeLstms(RefuseReads):
    """torch would unroll an LSTM, and the code would grow with the window's length."""

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if function is torch.lstm and (result := lstm_by_layers(*args)) is not NotImplemented:
            return result
        try:
            return super().__torch_function__(function, types, args, kwargs)
        except TypeError:
            if function.__name__ not in ("tolist", "numpy", "__array__"):
                raise
            raise _refusal("takes a tensor's values out of torch") from None
        except RuntimeError as error:
            if "mutating a non-functional tensor" in str(error):
                raise _refusal("changes a tensor that outlives the step") from None
            raise _refusal(f"cannot be traced for one robot: {str(error).rstrip('.')}") from error


class _Recorder(TorchDispatchMode):
    def __init__(self, inputs: Mapping[str, Tensor]) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        # Each node keeps its example alive, so no id is used twice.
        self.nodes = {id(tensor): Node(name, tensor, None, {}) for name, tensor in inputs.items()}

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # Skipping it would import it, which takes seconds.

    def __torch_dispatch__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs, name = kwargs or {}, function.overloadpacket.__name__
        if torch._C._dispatch_has_kernel_for_dispatch_key(function.name(), _COMPOSITE):
            with self:  # These arrive whole from a decomposition.
                return function._op_dk(_COMPOSITE, *args, **kwargs)
        if torch.Tag.nondeterministic_seeded in function.tags and "attention" not in name:
            raise _refusal("draws random numbers")
        if function._schema.is_mutable and name != "detach_":  # `torch.tensor` ends with that.
            raise _refusal("changes a tensor that outlives the step")
        if name in _SHAPE_ONLY or not any(map(self._varies, tensors_in(args, kwargs))):
            return function(*args, **kwargs)
        if torch.Tag.data_dependent_output in function.tags:
            raise _refusal("branches on a tensor's value, or makes it a Python number. Use torch.where")
        given = {each.name: each.default_value for each in function._schema.arguments}
        given |= dict(zip(given, args, strict=False)) | kwargs
        indices = [value for key, value in given.items() if key not in REARRANGEMENTS.get(name, given)]
        has_varying_indices = any(map(self._varies, tensors_in(indices)))
        if name in DECOMPOSITIONS and (has_varying_indices or name not in REARRANGEMENTS):
            with self:
                if (result := DECOMPOSITIONS[name](**given)) is not NotImplemented:
                    return result
        if name in PRIMITIVES and not has_varying_indices and _is_plain(function, given):
            return self._record(function, given, function(*args, **kwargs))
        if function in decomposition_table and name not in PRIMITIVES:
            with self:
                if (result := decomposition_table[function](*args, **kwargs)) is not NotImplemented:
                    return result
        raise _refusal(f"uses {function}{' with indices that vary' * has_varying_indices}, which has no form in C")

    def _varies(self, tensor: Tensor) -> bool:
        return id(tensor) in self.nodes

    def _record(self, function: OpOverload, given: dict[str, Any], result: Tensor) -> Tensor:
        name = function.overloadpacket.__name__
        is_converted = result.dtype in NARROW_INTEGERS and name in (*VIEWS, "_to_copy", "cat")
        if result.dtype not in _COMPUTED and not is_converted:
            raise _refusal(f"computes in {result.dtype}")
        if result.numel() and not self._varies(result):
            arguments = tree_map_only(Tensor, lambda each: self.nodes.get(id(each), each), given)
            self.nodes[id(result)] = Node(name, result, function, arguments, _origin())
        return result


def _is_plain(function: OpOverload, given: dict[str, Any]) -> bool:
    """Whether it is the overload that the name stands for in `operators`."""
    name = function.overloadpacket.__name__
    if name.startswith("bitwise_"):
        return all(each.dtype == torch.bool for each in tensors_in(given))
    is_ours = function.namespace != "prims" or name in ("broadcast_in_dim", "convert_element_type")
    return is_ours and function is not torch.ops.aten.view.dtype and not given.get("accumulate")


def _origin() -> str:
    """The innermost function on the stack that is neither torch's nor the export's."""
    frame: FrameType | None = sys._getframe()
    while frame and f"{frame.f_globals.get('__name__')}.".startswith(_OUR_MODULES):
        frame = frame.f_back
    return frame.f_code.co_qualname.partition(".<locals>")[0] if frame else ""


def _refusal(cause: str) -> UnsupportedError:
    return UnsupportedError(f"{_origin()} {cause}.")
