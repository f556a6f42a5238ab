"""Gives a language model its family's parts, and lists what they need of the kernels and of memory."""

from dataclasses import dataclass
from functools import cache
from typing import Any, TypeVar

from torch import nn

from relax_backends.families.family import Family
from relax_backends.kernels.reference import Kernels
from relax_backends.kernels.shapes import AttentionShape, RecurrentShape, Shape
from relax_backends.layers.embedding import Embedding
from relax_backends.layers.forward_pass import DecoderLayer
from relax_backends.layers.part import Part, Saved
from relax_backends.layers.rotary import rotary_sizes
from relax_backends.layers.routers import Router
from relax_core import InputError

Kind = TypeVar("Kind")


@dataclass(frozen=True)
class Layout:
    shapes: tuple[Shape, ...]
    """Of every part, in order."""
    cached: tuple[AttentionShape, ...]
    """The layers of the KV cache."""
    shared: frozenset[int]
    """Those of them that a later layer reads too."""
    recurrent: tuple[RecurrentShape, ...]
    """The layers of the state cache."""
    saved: tuple[Saved, ...]
    """For each decoder layer."""
    routed: tuple[int, ...]
    """The decoder layer of each router."""

    def of(self, kind: type[Kind]) -> list[Kind]:
        return [shape for shape in self.shapes if isinstance(shape, kind)]


def use_parts(language_model: Any, family: Family, kernels: Kernels, *, has_adapters: bool) -> Layout:
    parts: list[Part] = []
    shapes: list[Shape] = []
    cached: list[AttentionShape] = []
    shared: set[int] = set()
    recurrent: list[RecurrentShape] = []
    routed: list[int] = []
    saved: list[Saved] = []
    classes: dict[str, Any] = {"Embedding": Embedding, **family.parts}

    def convert(module: Any, rotary_size: int) -> Saved:
        """Returns what the module saves."""
        inside = [convert(child, rotary_size) for child in module.children()]
        if (kind := classes.get(type(module).__name__)) is None:
            return Saved(*map(sum, zip(*inside, strict=True)))
        module.__class__ = _mixed(kind, module.__class__)
        vars(module).pop("forward", None)
        module.kernels, module.rotary_size = kernels, rotary_size
        try:
            shapes.extend(own := module.prepare(language_model.config, parts))
        except AttributeError as error:
            raise InputError(
                f"The family {family.model_type} declares {type(module).__name__} as {kind.__name__}, but {error}."
            ) from error
        if isinstance(module, Router):
            module.index = len(routed)
            routed.append(len(saved))
        elif hasattr(module, "index"):
            shared.add(module.index)
        elif own and isinstance(own[0], AttentionShape):
            module.index = len(cached)
            cached.append(own[0])
        elif own and isinstance(own[0], RecurrentShape):
            module.index = len(recurrent)
            recurrent.extend(own)
        parts.append(module)
        result: Saved = module.saved(has_adapters)
        return result

    for number, (layer, size) in enumerate(zip(language_model.layers, rotary_sizes(language_model), strict=True)):
        before = len(shapes)
        saved.append(convert(layer, size))
        if not any(isinstance(shape, AttentionShape | RecurrentShape) for shape in shapes[before:]):
            found = ", ".join(dict.fromkeys(type(child).__name__ for child in layer.children()))
            raise InputError(
                f"The family {family.model_type} declares no attention or recurrent part for layer {number}, "
                f"which has {found}."
            )
        layer.__class__ = _mixed(DecoderLayer, layer.__class__)
    for child in language_model.children():
        if child is not language_model.layers:
            convert(child, 0)
    return Layout(tuple(shapes), tuple(cached), frozenset(shared), tuple(recurrent), tuple(saved), tuple(routed))


@cache
def _mixed(ours: Any, theirs: Any) -> type[nn.Module]:
    return type(theirs.__name__, (ours, theirs), {})
