"""C expressions for an entry of a tensor, and the loops that run them. Every array holds floats."""

import math
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

import numpy as np
import torch
from torch import Tensor

_CALL = re.compile(r"\w+\(.*\)")


@dataclass(frozen=True)
class Entry:
    array: str
    layout: Tensor
    """Only its shape, strides and offset matter, so torch's own views say where an entry is."""

    @classmethod
    def dense(cls, array: str, shape: Sequence[int]) -> "Entry":
        return cls(array, torch.empty(tuple(shape), dtype=torch.uint8))

    @property
    def pointer(self) -> str:
        offset = self.layout.storage_offset()
        return f"{self.array} + {offset}" if offset else self.array


@dataclass(frozen=True)
class Formula:
    template: str
    """With {} for each operand. A literal has none."""
    operands: tuple["Expression", ...] = ()
    is_truth: bool = False


Expression = Entry | Formula


def literal(value: float) -> str:
    """The shortest text that reads back as the same float32."""
    with np.errstate(over="ignore"):
        rounded = np.float32(value)
    if not math.isfinite(rounded):
        return "not_a_number()" if math.isnan(rounded) else "infinity()" if rounded > 0 else "-infinity()"
    return f"{rounded!s}f"


def as_number(value: Expression) -> Expression:
    return Formula("(float){}", (value,)) if isinstance(value, Formula) and value.is_truth else value


def as_truth(value: Expression) -> Expression:
    return value if isinstance(value, Formula) and value.is_truth else Formula("{} != 0.0f", (value,), True)


def entries_of(value: Expression) -> list[Entry]:
    return [value] if isinstance(value, Entry) else [each for part in value.operands for each in entries_of(part)]


def size_of(value: Expression) -> int:
    """Its operations."""
    return 0 if isinstance(value, Entry) or not value.operands else 1 + sum(map(size_of, value.operands))


def viewed(value: Expression, view: Callable[[Tensor], Tensor]) -> Expression:
    if isinstance(value, Entry):
        return Entry(value.array, view(value.layout))
    return replace(value, operands=tuple(viewed(each, view) for each in value.operands))


class Loops:
    """Nested loops over entries of one shape. Axes become one loop where every entry's strides allow it."""

    def __init__(self, shape: Sequence[int], entries: Sequence[Entry], inner_axes: int = 0) -> None:
        """The last `inner_axes` get loops of their own."""
        loops: list[tuple[int, int]] = []  # Each one's fastest axis, and its length.
        first_inner = len(shape) - inner_axes
        for axis, length in enumerate(shape):
            if length == 1:
                continue
            if loops and (loops[-1][0] < first_inner) == (axis < first_inner):
                strides = [(each.layout.stride(loops[-1][0]), each.layout.stride(axis)) for each in entries]
                if all(slow == fast * length for slow, fast in strides):
                    length *= loops.pop()[1]
            loops.append((axis, length))
        names = ["ijk"[depth] if depth < 3 else f"i{depth}" for depth in range(len(loops))]
        self._counters = {axis: name for (axis, _), name in zip(loops, names, strict=True)}
        heads = [f"for (int {n} = 0; {n} < {length}; {n}++)" for (_, length), n in zip(loops, names, strict=True)]
        outer = sum(axis < first_inner for axis, _ in loops)
        self.outer, self.inner = heads[:outer], heads[outer:]

    def text(self, value: Expression, *, is_operand: bool = False) -> str:
        if isinstance(value, Entry):
            return f"{value.array}[{self.index(value)}]"
        is_call = bool(_CALL.fullmatch(value.template))
        text = value.template.format(*(self.text(each, is_operand=not is_call) for each in value.operands))
        is_whole = is_call or not (value.operands or text.startswith("-"))
        return f"({text})" if is_operand and not is_whole else text

    def index(self, entry: Entry) -> str:
        steps = [(entry.layout.stride(axis), name) for axis, name in self._counters.items()]
        terms = [name if stride == 1 else f"{stride} * {name}" for stride, name in steps if stride]
        offset = entry.layout.storage_offset()
        return " + ".join([*terms, str(offset)] if offset or not terms else terms)


def nested(heads: Sequence[str], body: Sequence[str], *, is_block: bool = False) -> list[str]:
    """The lines of `body` within these loops. A block gets braces even without a loop."""
    lines = list(body)
    if is_block:
        lines = [f"{heads[-1]} {{" if heads else "{", *(f"    {line}" for line in lines), "}"]
    for head in reversed(heads[:-1] if is_block else heads):
        lines = [head, *(f"    {line}" for line in lines)]
    return lines
