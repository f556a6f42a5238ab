"""Operators in terms of those in `operators`, where torch has no such decomposition or a wasteful one.

Parameters are named as in torch's schemas. NotImplemented means that the case needs none, or has none.
"""

import math
from collections.abc import Callable, Sequence
from itertools import accumulate
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import linear

# Operators of our own stay whole in a trace. Their results serve only as examples, so they are zeros.
_LIBRARY = torch.library.Library("gsp_c_export", "DEF")
_SCHEMAS: dict[str, Callable[..., Tensor]] = {
    "square(Tensor self)": torch.zeros_like,
    "affine(Tensor rows, Tensor weight, Tensor? bias)": lambda rows, weight, _: rows.new_zeros(len(rows), len(weight)),
    # For one sequence [steps, inputs], each step's output and then the last cell.
    "lstm_layer(Tensor steps, Tensor hidden, Tensor cell, Tensor[] weights)": lambda steps, hidden, *_: (
        steps.new_zeros(len(steps) + 1, len(hidden))
    ),
}
for _schema, _example in _SCHEMAS.items():
    _LIBRARY.impl(_LIBRARY.define(f"{_schema} -> Tensor"), _example, "CPU")
_OURS, _ATEN = torch.ops.gsp_c_export, torch.ops.aten


def lstm_by_layers(inputs: Tensor, state: Any, weights: Any, has_biases: Any, layers: int, *options: Any) -> Any:
    """`torch.lstm`, unless its sequences are packed or its outputs projected."""
    if isinstance(state, Tensor) or state[0].shape != state[1].shape:
        return NotImplemented
    _, _, bidirectional, batch_first = options
    directions, each = 1 + bidirectional, 4 if has_biases else 2
    sequences, hiddens, cells = inputs if batch_first else inputs.transpose(0, 1), [], []
    for layer in range(layers):
        outputs = []
        for number in range(layer * directions, (layer + 1) * directions):
            is_reversed, own = number % directions, weights[number * each : (number + 1) * each]
            starts = zip(sequences.flip(1) if is_reversed else sequences, *(s[number] for s in state), strict=True)
            results = torch.stack([_OURS.lstm_layer(*start, own) for start in starts])
            outputs.append(results[:, :-1].flip(1) if is_reversed else results[:, :-1])
            hiddens.append(results[:, -2])
            cells.append(results[:, -1])
        sequences = torch.cat(outputs, dim=2)
    return sequences if batch_first else sequences.transpose(0, 1), torch.stack(hiddens), torch.stack(cells)


def _addmm(self: Tensor, mat1: Tensor, mat2: Tensor, beta: float, alpha: float) -> Any:
    if self.shape == mat2.shape[1:] and alpha == beta == 1:
        return _OURS.affine(mat1, mat2.T, self)
    return _OURS.affine(mat1, mat2.T, None) * alpha + self * beta


def _bmm(self: Tensor, mat2: Tensor) -> Any:
    """torch repeats a layer's weights for each sequence, if its inputs are not contiguous."""
    return NotImplemented if mat2.stride(0) else self.flatten(0, 1).mm(mat2[0]).unflatten(0, self.shape[:2])


def _convolution(input: Tensor, weight: Tensor, bias: Tensor | None, groups: int, **options: Any) -> Any:
    if options["transposed"]:
        return NotImplemented
    axes, patches = input.ndim - 2, input
    for axis, size in enumerate(weight.shape[2:]):
        stride, padding, dilation = (
            options[key][axis % len(options[key])] for key in ("stride", "padding", "dilation")
        )
        patches = _padded(patches, axis + 2, padding, padding, 0)
        patches = patches.unfold(axis + 2, (size - 1) * dilation + 1, stride)[..., ::dilation]
    biases = [None] * groups if bias is None else bias.chunk(groups)
    layers = zip(patches.chunk(groups, 1), weight.chunk(groups), biases, strict=True)
    outputs = [linear(part.movedim(1, axes + 1).flatten(axes + 1), own.flatten(1), add) for part, own, add in layers]
    return torch.cat(outputs, dim=-1).movedim(-1, 1).contiguous()


def _padded(self: Tensor, dim: int, before: int, after: int, value: float) -> Tensor:
    """A negative amount crops."""
    self = self.narrow(dim, max(-before, 0), self.shape[dim] + min(before, 0) + min(after, 0))
    ends = [self.new_full((*self.shape[:dim], max(n, 0), *self.shape[dim + 1 :]), value) for n in (before, after)]
    return torch.cat([ends[0], self, ends[1]], dim)


def _constant_pad(self: Tensor, pad: Sequence[int], value: float) -> Tensor:
    for back, (before, after) in enumerate(zip(pad[::2], pad[1::2], strict=True)):
        self = _padded(self, self.ndim - 1 - back, before, after, value)
    return self


def _split_with_sizes(self: Tensor, split_sizes: Sequence[int], dim: int) -> list[Tensor]:
    return [self.narrow(dim, end - size, size) for end, size in zip(accumulate(split_sizes), split_sizes, strict=True)]


def _split(self: Tensor, split_size: int, dim: int) -> list[Tensor]:
    return [_ATEN.slice(self, dim, start, start + split_size) for start in range(0, self.shape[dim], split_size)]


def _positions(self: Tensor, dim: int) -> Tensor:
    return torch.arange(self.shape[dim]).view(-1, *[1] * (self.ndim - 1 - dim % self.ndim))


def _argmax(self: Tensor, dim: int | None, keepdim: bool) -> Tensor:
    """The first of the greatest, or of the NaNs, so it is always in range."""
    if dim is None:
        return _argmax(self.flatten(), 0, False).view([1] * self.ndim * keepdim)
    is_best = (self == self.amax(dim, keepdim=True)) | self.isnan()
    return torch.where(is_best, _positions(self, dim), self.shape[dim]).amin(dim, keepdim)


def _extreme(of_two: Any, of_many: Any, position: Any) -> Callable[..., Any]:
    def extreme(self: Tensor, other: Tensor | None = None, dim: int | None = None, keepdim: bool = False) -> Any:
        if other is not None:
            return of_two(self, other)
        return of_many(self) if dim is None else (of_many(self, dim, keepdim), position(self, dim, keepdim))

    return extreme


def _gather(self: Tensor, dim: int, index: Tensor, **_: Any) -> Tensor:
    """By comparing with every position, so that no index can read outside an array."""
    dim %= self.ndim
    lines = self[tuple(slice(None if axis == dim else size) for axis, size in enumerate(index.shape))]
    is_picked = index[..., None] == torch.arange(self.shape[dim])
    return torch.where(is_picked, lines[..., None].transpose(dim, -1), 0).sum(dim=-1).to(self.dtype)


def _index(self: Tensor, indices: Sequence[Tensor | None]) -> Any:
    """Indices of adjacent axes are one index of those axes flattened."""
    axes = [axis for axis, index in enumerate(indices) if index is not None]
    given = [index for index in indices if index is not None]
    if axes[-1] - axes[0] >= len(axes) or any(index.dtype in (torch.bool, torch.uint8) for index in given):
        return NotImplemented
    flat = given[0] % self.shape[axes[0]]
    for axis, index in zip(axes[1:], given[1:], strict=True):
        flat = flat * self.shape[axis] + index % self.shape[axis]
    before, after = self.shape[: axes[0]], self.shape[axes[-1] + 1 :]
    lines = self.reshape(math.prod(before), -1, math.prod(after))
    picked = _gather(lines, 1, flat.reshape(1, -1, 1).expand(len(lines), -1, lines.shape[2]))
    return picked.reshape((*before, *flat.shape, *after))


def _index_put(self: Tensor, indices: Sequence[Tensor | None], values: Tensor, accumulate: bool) -> Any:
    """Only `tensor[condition] = number`."""
    mask, *more = indices
    if more or mask is None or mask.dtype != torch.bool or values.numel() != 1 or accumulate:
        return NotImplemented
    return torch.where(mask.view(*mask.shape, *[1] * (self.ndim - mask.ndim)), values.view(()), self)


def _mean(self: Tensor, dim: list[int] | None = None, keepdim: bool = False, **_: Any) -> Tensor:
    total = self.sum(dim, keepdim)
    return total / (self.numel() // total.numel())


def _var(self: Tensor, dim: list[int] | None, correction: float | None, keepdim: bool) -> Tensor:
    total = (self - _mean(self, dim, True)).square().sum(dim, keepdim)
    return total / (self.numel() // total.numel() - (1 if correction is None else correction))


def _clamp(self: Tensor, min: Any = None, max: Any = None) -> Tensor:
    for bound, limit in ((min, torch.maximum), (max, torch.minimum)):
        if bound is not None:
            self = limit(self, bound if isinstance(bound, Tensor) else torch.tensor(bound))
    return self


def _pow(self: Any, exponent: Any) -> Any:
    forms: dict[float, Callable[[Tensor], Tensor]]
    forms = {2: _OURS.square, 3: lambda x: _OURS.square(x) * x, 0.5: torch.sqrt}
    return forms[exponent](self) if not isinstance(exponent, Tensor) and exponent in forms else NotImplemented


def _div(self: Tensor, other: Any, rounding_mode: str | None = None) -> Any:
    if rounding_mode is None:
        return NotImplemented
    rest = self % other if rounding_mode == "floor" else self.fmod(other)
    return ((self - rest) / other).round().to(rest.dtype)


def _round(self: Tensor, decimals: int = 0) -> Any:
    return (self * 10.0**decimals).round() / 10.0**decimals if decimals else NotImplemented


def _any(self: Tensor, dim: Any = None, keepdim: bool = False) -> Tensor:
    return (self != 0).sum(dim, keepdim) > 0


DECOMPOSITIONS: dict[str, Callable[..., Any]] = {
    "add": lambda self, other, alpha: NotImplemented if alpha == 1 else self + other * alpha,
    "sub": lambda self, other, alpha: NotImplemented if alpha == 1 else self - other * alpha,
    "rsub": lambda self, other, alpha: NotImplemented if alpha == 1 else other - self * alpha,
    "div": _div,
    "floor_divide": lambda self, other: _div(self, other, "floor"),
    "pow": _pow,
    "round": _round,
    "ceil": lambda self: -(-self).floor(),
    "sign": lambda self: (self > 0).to(self.dtype) - (self < 0).to(self.dtype),
    "rsqrt": lambda self: self.sqrt().reciprocal(),
    "tan": lambda self: self.sin() / self.cos(),
    "atan": lambda self: self.atan2(torch.tensor(1.0)),
    "asin": lambda self: self.atan2(((1 - self) * (1 + self)).sqrt()),
    "acos": lambda self: ((1 - self) * (1 + self)).sqrt().atan2(self),
    "hypot": lambda self, other: (self.square() + other.square()).sqrt(),
    "log2": lambda self: self.log() / math.log(2),
    "log10": lambda self: self.log() / math.log(10),
    **dict.fromkeys(("clamp", "clamp_min", "clamp_max"), _clamp),
    "mm": lambda self, mat2: _OURS.affine(self, mat2.T, None),
    "addmm": _addmm,
    "bmm": _bmm,
    "convolution": _convolution,
    "constant_pad_nd": _constant_pad,
    **dict.fromkeys(("split", "unsafe_split"), _split),
    **dict.fromkeys(("split_with_sizes", "unsafe_split_with_sizes"), _split_with_sizes),
    "unbind": lambda self, dim: [self.select(dim, index) for index in range(self.shape[dim])],
    "mean": _mean,
    "var": _var,
    "var_mean": lambda self, dim, correction, keepdim: (_var(self, dim, correction, keepdim), self.mean(dim, keepdim)),
    "any": _any,
    "all": lambda self, **options: ~_any(self == 0, **options),
    "argmax": _argmax,
    "argmin": lambda self, dim, keepdim: _argmax(-self, dim, keepdim),
    "max": _extreme(torch.maximum, torch.amax, torch.argmax),
    "min": _extreme(torch.minimum, torch.amin, torch.argmin),
    # These four are only for indices that vary.
    "gather": _gather,
    "index": _index,
    "index_select": lambda self, dim, index: _index(self, [*[None] * (dim % self.ndim), index.view(-1)]),
    "index_put": _index_put,
}
