"""Turns a traced graph into C statements. A value stays an expression until it is needed twice, or as an array."""

import math
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from string import Formatter
from typing import Any

import torch
from torch import Tensor

from gsp_agents.c_export.body import Body
from gsp_agents.c_export.constants import Constants
from gsp_agents.c_export.expressions import (
    Entry,
    Expression,
    Formula,
    Loops,
    as_number,
    as_truth,
    entries_of,
    literal,
    nested,
    size_of,
    viewed,
)
from gsp_agents.c_export.operators import CONVERSIONS, FORMULAS, REARRANGEMENTS, REDUCTIONS, TRUTHS, VIEWS
from gsp_agents.c_export.trace import NARROW_INTEGERS, Node, UnsupportedError, traced

_LONGEST_EXPRESSION = 4  # In operations. Longer ones would save little memory, and be hard to read.
_NEUTRAL = {"mul": 1, "div": 1, "add": 0, "sub": 0}

Operand = Node | Tensor


@dataclass(frozen=True)
class Lowered:
    """Statements that read arrays named as the inputs, and write only within `float *scratch`."""

    lines: list[str]
    scratch: int
    outputs: dict[str, Entry]
    """Dense, and within the scratch array."""


def lowered(
    function: Callable[..., Mapping[str, Tensor]], shapes: Mapping[str, tuple[int, ...]], constants: Constants
) -> Lowered:
    nodes, outputs = traced(function, shapes)
    lowering = _Lowering(constants)
    uses = Counter([*(each for node in nodes for each in node.operands), *outputs.values()])
    for node in nodes:
        lowering.add(node, is_shared=uses[node] > 1)
    results = {name: lowering.result(name, output) for name, output in outputs.items()}
    return Lowered(*lowering.body.finish(list(results.values())), results)


class _Lowering:
    def __init__(self, constants: Constants) -> None:
        self.body, self._constants = Body(), constants
        self._values: dict[Node, Expression] = {}

    def add(self, node: Node, *, is_shared: bool) -> None:
        self.body.origin = node.origin
        value = self._values[node] = self._lower(node)
        if size_of(value) > (0 if is_shared else _LONGEST_EXPRESSION):
            self._stored(node)

    def result(self, name: str, output: Operand) -> Entry:
        value = self._value(output)
        if isinstance(value, Entry) and value.layout.is_contiguous() and self.body.owns(value):
            return value
        return self.body.store(self.body.allocate(name, _shape(output)), value)

    def _lower(self, node: Node) -> Expression:
        if node.operator is None:
            return Entry.dense(node.name, node.example.shape)
        for names, lower in (
            (FORMULAS, self._formula),
            (CONVERSIONS, self._convert),
            (VIEWS, self._view),
            (REDUCTIONS, self._reduce),
            (REARRANGEMENTS, self._rearrange),
        ):
            if node.name in names:
                return lower(node)
        others: dict[str, Callable[..., Expression]]
        others = {"cat": self._cat, "affine": self._affine, "bmm": self._product, "lstm_layer": self._lstm}
        return others[node.name](node, *node.arguments.values())

    def _value(self, operand: Operand) -> Expression:
        return self._values[operand] if isinstance(operand, Node) else self._constants.entry(operand)

    def _stored(self, operand: Operand) -> Entry:
        """As a dense array."""
        value = self._value(operand)
        if isinstance(value, Entry) and value.layout.is_contiguous():
            return value
        name = operand.name if isinstance(operand, Node) else "constant"
        stored = self.body.store(self.body.allocate(name, _shape(operand)), value)
        if isinstance(operand, Node):
            self._values[operand] = stored
        return stored

    def _repeatable(self, operand: Operand) -> Expression:
        """Without operations that a broadcast would repeat."""
        value = self._value(operand)
        return self._stored(operand) if size_of(value) else value

    def _broadcast(self, operand: Operand | float, shape: Sequence[int]) -> Expression:
        if not isinstance(operand, Node | Tensor):
            return self._constants.entry(torch.tensor(operand))
        value = self._value(operand) if _shape(operand).numel() == math.prod(shape) else self._repeatable(operand)
        return viewed(value, lambda layout: layout.expand(*shape) if shape else layout)

    def _formula(self, node: Node) -> Expression:
        given, shape = node.arguments, node.example.shape
        if isinstance(given.get("other"), int | float) and given["other"] == _NEUTRAL.get(node.name):
            return as_number(self._broadcast(given["self"], shape))
        template, operands = "", []
        for text, field, mark, _ in Formatter().parse(FORMULAS[node.name]):
            template += text + "{}" * bool(field)
            if field:
                operands.append((as_truth if mark else as_number)(self._broadcast(given[field], shape)))
        value = Formula(template, tuple(operands), node.name in TRUTHS)
        return as_truth(value) if node.example.dtype == torch.bool else value

    def _convert(self, node: Node) -> Expression:
        source = node.arguments[CONVERSIONS[node.name]]
        value, before, after = self._broadcast(source, node.example.shape), _example(source), node.example
        if after.dtype == torch.bool:
            return value if before.dtype == torch.bool else as_truth(value)
        if before.is_floating_point() and not after.is_floating_point():
            value = Formula("trunc_f({})", (value,))
        if after.dtype in NARROW_INTEGERS and before.dtype not in (after.dtype, torch.bool):
            return _wrapped(value, torch.iinfo(after.dtype))
        return value

    def _view(self, node: Node) -> Expression:
        (key, source), *_ = node.arguments.items()

        def view(layout: Tensor) -> Tensor:
            assert node.operator
            result: Tensor = node.operator(**(node.arguments | {key: layout}))
            return result

        grows = node.example.numel() > source.example.numel()
        try:
            return viewed(self._repeatable(source) if grows else self._value(source), view)
        except RuntimeError:  # These strides cannot take the new shape.
            dense = self.body.store(self.body.allocate(node.name, source.example.shape), self._value(source))
            return viewed(dense, view)

    def _cat(self, node: Node, tensors: Sequence[Operand], dim: int) -> Expression:
        parts = [each for each in tensors if _shape(each).numel()]
        if len(parts) == 1:
            return self._value(parts[0])
        joined = self.body.allocate("joined", node.example.shape)
        for part, layout in zip(parts, joined.layout.split([_shape(each)[dim] for each in parts], dim), strict=True):
            self.body.store(Entry(joined.array, layout), self._value(part))
        return joined

    def _rearrange(self, node: Node) -> Expression:
        """Runs the operator on the entries' positions, which gives a table of where each result comes from."""
        assert node.operator
        sources = {key: node.arguments[key] for key in REARRANGEMENTS[node.name]}
        sizes = [_shape(each).numel() for each in sources.values()]
        numbers = zip(sources.items(), torch.arange(sum(sizes)).split(sizes), strict=True)
        positions = {key: own.view(_shape(source)) for (key, source), own in numbers}
        table = node.operator(**(node.arguments | positions))
        if len(sources) == 1:
            pool = self._stored(sources["self"])
        else:
            pool = self.body.allocate("sources", [sum(sizes)])
            for source, layout in zip(sources.values(), pool.layout.split(sizes), strict=True):
                if layout.numel():
                    self.body.store(Entry(pool.array, layout.view(_shape(source))), self._value(source))
        table = table + pool.layout.storage_offset()
        name = self._constants.array(table.to(torch.int16 if table.max() < 2**15 else torch.int32), "positions")
        result = self.body.allocate(node.name, table.shape)
        loop = f"for (int i = 0; i < {table.numel()}; i++)"
        self.body.add(nested([loop], [f"{result.array}[i] = {pool.array}[{name}[i]];"]), result, [pool])
        return result

    def _reduce(self, node: Node) -> Expression:
        source, dim = node.arguments["self"], node.arguments.get("dim")
        shape = source.example.shape
        axes = {axis % len(shape) for axis in ([dim] if isinstance(dim, int) else dim or range(len(shape))) if shape}
        return self._accumulate(node, node.name, as_number(self._value(source)), shape, sorted(axes))

    def _accumulate(self, node: Node, kind: str, term: Expression, shape: Sequence[int], axes: list[int]) -> Entry:
        is_running = kind == "cumsum"
        order = [*(axis for axis in range(len(shape)) if axis not in axes), *axes]
        result = self.body.allocate(node.name, node.example.shape)
        kept = [1 if axis in axes and not is_running else size for axis, size in enumerate(shape)]
        target = Entry(result.array, result.layout.view(kept).expand(shape).permute(order))
        term = viewed(term, lambda layout: layout.permute(order))
        loops = Loops(target.layout.shape, [target, *entries_of(term)], len(axes))
        start, template = REDUCTIONS[kind]
        update, output = f"total = {loops.text(Formula(template, (Formula('total'), term)))};", loops.text(target)
        steps = nested(loops.inner, [f"{output} = {update}" if is_running else update])
        lines = [f"float total = {literal(start)};", *steps, *([] if is_running else [f"{output} = total;"])]
        self.body.add(nested(loops.outer, lines, is_block=True), result, entries_of(term))
        return result

    def _product(self, node: Node, left: Operand, right: Operand) -> Entry:
        """Of matrices that are not a layer's."""
        shape = [*node.example.shape, _shape(left)[-1]]
        rows = viewed(self._repeatable(left), lambda layout: layout.unsqueeze(-2).expand(shape))
        columns = viewed(
            self._repeatable(right),
            lambda layout: (layout if node.name == "affine" else layout.mT).unsqueeze(-3).expand(shape),
        )
        return self._accumulate(node, "sum", Formula("{} * {}", (rows, columns)), shape, [len(shape) - 1])

    def _affine(self, node: Node, rows: Operand, weight: Operand, bias: Operand | None) -> Expression:
        if isinstance(weight, Node) or isinstance(bias, Node):
            product = self._product(node, rows, weight)
            return product if bias is None else Formula("{} + {}", (product, self._broadcast(bias, _shape(node))))
        inputs, result = self._stored(rows), self.body.allocate("linear", node.example.shape)
        arguments = f"&{self._constants.layer(weight, bias)}, {_shape(rows)[0]}, {inputs.pointer}, {result.pointer}"
        self.body.add([f"apply_layer({arguments});"], result, [inputs])
        return result

    def _lstm(self, node: Node, steps: Operand, hidden: Operand, cell: Operand, weights: list[Any]) -> Entry:
        if any(isinstance(each, Node) for each in weights):
            raise UnsupportedError(f"{node.origin} has an LSTM whose weights depend on its inputs.")
        inputs, first = self._stored(steps), self._stored(hidden)
        result = self.body.allocate("lstm", node.example.shape)
        gates = self.body.allocate("gates", [2, len(weights[0])])
        self.body.store(Entry(result.array, result.layout[-1]), self._value(cell))
        layers = [
            f"&{self._constants.layer(*pair)}" for pair in zip(weights[:2], weights[2:] or [None] * 2, strict=True)
        ]
        pointers = ", ".join(each.pointer for each in (inputs, first, gates, result))
        call = [f"apply_lstm({', '.join(layers)},", f"           {_shape(steps)[0]}, {pointers});"]
        self.body.add(call, result, [inputs, first, gates, result])
        return result


def _wrapped(whole: Expression, limits: torch.iinfo) -> Formula:
    """As torch keeps only the low bits of an integer that does not fit."""
    least, count = Formula(literal(limits.min)), Formula(literal(2**limits.bits))
    rest = Formula("remainder_f({}, {})", (Formula("{} - {}", (whole, least)), count))
    return Formula("{} + {}", (rest, least))


def _example(operand: Operand) -> Tensor:
    return operand.example if isinstance(operand, Node) else operand


def _shape(operand: Operand) -> torch.Size:
    return _example(operand).shape
