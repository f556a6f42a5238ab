"""A small call of each kernel, at a model's own widths, whose results can be compared between forms."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Self

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from relax_backends.kernels.chains import Chains
from relax_backends.kernels.reference import Kernels
from relax_backends.kernels.shapes import (
    SILU,
    AttentionShape,
    ConvolutionShape,
    DeltaRuleShape,
    ExpertsShape,
    MlpShape,
    RecurrentShape,
    Shape,
)
from relax_backends.kernels.tables import TILE_HEADER, DecodeTables, KvCache, StateCache, tile_members
from relax_backends.model.prefix_tree import PrefixTree
from relax_backends.model.spec import ModelSpec

_ROWS = 8
_WINDOW = 50
"""Short enough to matter in the tree that is used here."""


@dataclass(frozen=True, kw_only=True)
class Shapes:
    hidden: int
    vocabulary: int
    layers: tuple[Shape, ...]
    """One of each kind."""
    dtype: torch.dtype
    device: torch.device

    @classmethod
    def of(cls, spec: ModelSpec) -> Self:
        config, layers = spec.text_config, tuple(dict.fromkeys(spec.layout.shapes))
        return cls(
            hidden=config.hidden_size,
            vocabulary=config.vocab_size,
            layers=layers,
            dtype=spec.dtype,
            device=spec.device,
        )

    @property
    def tolerance(self) -> float:
        """The largest relative error that rounding explains. In float32, most is in torch's sums over a vocabulary."""
        return 5e-4 if self.dtype is torch.float32 else 3e-2


class Inputs:
    """Seeded inputs. The reference gets the same values as the kernel, but in float32 and on the CPU."""

    def __init__(self, shapes: Shapes, *, for_reference: bool) -> None:
        self.shapes, self._generator = shapes, torch.Generator().manual_seed(0)
        self.device, self.dtype = (
            (torch.device("cpu"), torch.float32) if for_reference else (shapes.device, shapes.dtype)
        )

    def normal(self, *shape: int, scale: float = 1) -> Tensor:
        values = torch.randn(shape, generator=self._generator, device="cpu") * scale
        return values.to(self.shapes.dtype).to(self.device, self.dtype)

    def heads(self, shape: AttentionShape, tokens: int) -> list[Tensor]:
        """Queries, keys and values. A score's deviation is 1 at any scale."""
        query = self.normal(tokens, shape.heads, shape.size, scale=shape.size**-0.5 / shape.scale)
        return [query, *(self.normal(tokens, shape.key_heads, size) for size in (shape.size, shape.value_size))]

    def sinks(self, shape: AttentionShape) -> Tensor | None:
        return self.normal(shape.heads) + 3 if shape.has_sinks else None

    def tensor(self, values: object, dtype: torch.dtype = torch.int64) -> Tensor:
        return torch.tensor(values, dtype=dtype, device=self.device)


Case = Callable[[Kernels, Inputs], Sequence[Tensor]]


def cases(shapes: Shapes, *, trains: bool) -> list[tuple[str, Case]]:
    """By name. Layers of one kind that differ in size give several of the same name."""
    listed: list[tuple[str, Case, Case | None]] = [
        ("RMSNorm", _norm, _norm_backward),
        ("log-probs", _score, _score_backward),
        ("sampling", _draw, None),
    ]

    def add(name: str, case: Callable[..., Sequence[Tensor]], shape: Shape, *, has_gradient: bool = True) -> None:
        listed.append((name, partial(case, shape), partial(case, shape, backward=True) if has_gradient else None))

    for shape in shapes.layers:
        if isinstance(shape, AttentionShape):
            options = {"windowed": shape.window, "capped": shape.softcap, "latent": shape.latent_size}
            kind = " ".join([*(word for word, value in options.items() if value), "attention"])
            kind, shape = kind + " with sinks" * shape.has_sinks, replace(shape, window=min(shape.window, _WINDOW))
            add("the rotary embedding", _rotary, shape, has_gradient=False)
            add(f"tree {kind}", _tree_attention, shape)
            add(f"prefill {kind}", _prefill_attention, shape, has_gradient=False)
            add(f"decode {kind}", _decode_attention, shape, has_gradient=False)
        elif isinstance(shape, ConvolutionShape):
            add("the convolution", _convolution, shape)
            add("the convolution's decode step", _convolution_step, shape, has_gradient=False)
        elif isinstance(shape, DeltaRuleShape):
            add("the gated delta rule", _delta_rule, shape)
            add("the gated delta rule's decode step", _delta_rule_step, shape, has_gradient=False)
        elif shape.gating:
            add(
                "SwiGLU" if shape.gating == SILU else "GeGLU" if shape.gating.cubic else "clamped SwiGLU",
                _swiglu,
                shape,
            )
        if isinstance(shape, ExpertsShape):
            add("experts", _experts, shape)
    gradients = [(f"{name}'{'s' * (name[-1] != 's')} gradient", case) for name, _, case in listed if case and trains]
    return [(name, case) for name, case, _ in listed] + gradients


def matmuls(kernels: Kernels, make: Inputs) -> list[Tensor]:
    hidden, inner = make.shapes.hidden, 700
    weight, total, inputs = make.normal(inner, hidden), make.normal(inner, hidden), make.normal(263, hidden)
    outputs = kernels.linear(inputs, weight, make.normal(inner))
    kernels.add_weight_gradient(total, outputs, inputs)
    return [outputs, total, kernels.linear(inputs[:_ROWS], weight), kernels.linear(outputs, weight.T)]


def _norm(kernels: Kernels, make: Inputs) -> list[Tensor]:
    return [kernels.norm(make.normal(_ROWS, width), make.normal(width), 1e-2)[0] for width in _norm_widths(make)]


def _norm_backward(kernels: Kernels, make: Inputs) -> list[Tensor]:
    results: list[Tensor] = []
    for width in _norm_widths(make):
        hidden, weight = make.normal(_ROWS, width), make.normal(width)
        results += kernels.norm_backward(
            make.normal(_ROWS, width), hidden, weight, kernels.norm(hidden, weight, 1e-2)[1]
        )
    return results


def _norm_widths(make: Inputs) -> list[int]:
    heads = [shape for shape in make.shapes.layers if isinstance(shape, AttentionShape | DeltaRuleShape)]
    return sorted({make.shapes.hidden, *(shape.size for shape in heads)})


def _rotary(shape: AttentionShape, kernels: Kernels, make: Inputs) -> list[Tensor]:
    cos, sin = (make.normal(_ROWS, shape.rotary_size // 2) for _ in range(2))
    query, key, _ = make.heads(shape, _ROWS)
    return [kernels.rotate(query, cos, sin), kernels.rotate(key, cos, sin, inverse=True)]


def _swiglu(shape: MlpShape, kernels: Kernels, make: Inputs, *, backward: bool = False) -> Sequence[Tensor]:
    assert shape.gating is not None
    grad, gate, up = (make.normal(_ROWS, shape.inner, scale=4) for _ in range(3))
    return (
        kernels.swiglu_backward(grad, gate, up, shape.gating) if backward else [kernels.swiglu(gate, up, shape.gating)]
    )


def _logits(make: Inputs) -> tuple[Tensor, Tensor]:
    last = make.shapes.vocabulary - 1
    return make.normal(_ROWS, last + 1, scale=3), make.tensor([row * last // (_ROWS - 1) for row in range(_ROWS)])


def _score(kernels: Kernels, make: Inputs) -> Sequence[Tensor]:
    return kernels.score(*_logits(make), 0.7).unbind()


def _score_backward(kernels: Kernels, make: Inputs) -> list[Tensor]:
    logits, targets = _logits(make)
    scores = kernels.score(logits, targets, 0.7)
    return [kernels.score_backward(make.normal(3, _ROWS).float(), logits, targets, 0.7, scores)]


def _draw(kernels: Kernels, make: Inputs) -> list[Tensor]:
    """Each draw is in the middle of a likely token's share, where rounding cannot move it to another."""
    logits, rows = _logits(make)[0], [3, 3, 0, 1, 7, 7, 2, 5]
    temperatures = torch.tensor([1, 1, 0.5, 1.5, 1, 0.7, 1, 1])
    probs = (logits.cpu().double()[rows] / temperatures[:, None]).softmax(-1)
    middles = (probs.cumsum(-1) - probs / 2).gather(1, probs.topk(2).indices[:, 1:])[:, 0]
    temperatures[-1] = 0
    draws = middles.float().to(make.device)
    tokens, log_probs = kernels.draw(logits, make.tensor(rows), temperatures.to(make.device), draws)
    # Compare the tokens by their logits, since a token next to the right one has nearly the same number.
    return [logits[rows, tokens.long()], log_probs]


def _tree() -> PrefixTree:
    """A prompt of 70 tokens, and three responses of which two begin alike. It has whole blocks and partial ones.

    Tokens 40 to 65 are an image.
    """
    prompt = [0] * 40 + list(range(-99, -73)) + [0] * 4
    responses = ([1] * 135, [1] * 9 + [2] * 20, [3] * 4)
    return PrefixTree([np.array(prompt + response) for response in responses], bidirectional_media=True)


def _padded(kernels: Kernels, states: Tensor) -> Tensor:
    return functional.pad(states, (0, 0) * (states.ndim - 1) + (0, kernels.padded(len(states)) - len(states)))


def _results(make: Inputs, outputs: Sequence[Tensor], leaves: Sequence[Tensor], backward: bool) -> Sequence[Tensor]:
    if not backward:
        return outputs
    return torch.autograd.grad(outputs, leaves, [make.normal(*output.shape).to(output.dtype) for output in outputs])


def _tree_attention(shape: AttentionShape, kernels: Kernels, make: Inputs, *, backward: bool = False) -> list[Tensor]:
    tree, sinks = _tree(), make.sinks(shape)
    results: list[Tensor] = []
    for first in (0, 67):
        leaves = make.heads(shape, len(tree) - first) + (make.heads(shape, first)[1:] if first else [])
        leaves = [leaf.requires_grad_(backward) for leaf in (*leaves, sinks) if leaf is not None]
        query, key, value = (_padded(kernels, leaf) for leaf in leaves[:3])
        attend = kernels.tree_attention(tree.mask(np.arange(first, len(tree)), shape.window), make.device, make.dtype)
        output = attend(shape, query, (key, value), (leaves[3], leaves[4]) if first else None, sinks)
        results += _results(make, [output[: len(tree) - first]], leaves, backward)
    return results


def _filled_cache(shape: AttentionShape, kernels: Kernels, make: Inputs, tokens: int) -> tuple[KvCache, np.ndarray]:
    """A cache whose second layer holds the tokens in shuffled slots, and NaN in the others."""
    cache = KvCache([shape] * 2, make.dtype, make.device)
    cache.allocate(tokens + 9)
    for states in (*cache.layers[0], *cache.layers[1]):
        states.fill_(torch.nan)
    slots = np.random.default_rng(0).permutation(tokens + 8)[:tokens] + 1
    _, key, value = make.heads(shape.cached, tokens)
    kernels.store(key, key if shape.latent_size else value, cache, 1, make.tensor(slots))
    return cache, slots


def _prefill_attention(shape: AttentionShape, kernels: Kernels, make: Inputs) -> list[Tensor]:
    tree = _tree()
    if shape.latent_size:
        (_, key, value), slots = make.heads(shape, len(tree)), np.arange(len(tree))
    else:
        cache, slots = _filled_cache(shape, kernels, make, len(tree))
        key, value = cache.layers[1]
    queries = np.concatenate([[3], np.arange(40, 66), np.arange(130, len(tree))])
    attend = kernels.prefill_attention(tree.mask(queries, shape.window), slots, make.device, make.dtype)
    return [
        attend(shape, _padded(kernels, make.heads(shape, len(queries))[0]), (key, value), make.sinks(shape))[
            : len(queries)
        ]
    ]


def _decode_attention(shape: AttentionShape, kernels: Kernels, make: Inputs) -> list[Tensor]:
    tree = _tree()
    cache, slots = _filled_cache(shape, kernels, make, len(tree))
    page_table = np.zeros((3, len(tree.paths[0])), dtype=np.int32)
    for row, path in zip(page_table, tree.paths, strict=True):
        row[: len(path)] = slots[path]
    own = [[0, 70, 205, 0], [1, 0, 99, 1], [2, 70, 74, 2], [2, 0, 1, 3]]
    members = tile_members([own for own in make.shapes.layers if isinstance(own, AttentionShape)])
    shared = np.full((2, TILE_HEADER + members), -1)
    shared[0, : TILE_HEADER + 2], shared[1, :TILE_HEADER] = [2, 0, 70, 2, 0], 0
    tables = DecodeTables(*(make.tensor(table, torch.int32) for table in (page_table, own, shared)))
    query = make.heads(shape.cached, len(own))[0]
    return list(kernels.decode_attention(shape.cached, query, cache, 1, tables, make.sinks(shape)))


def _chains(kernels: Kernels, make: Inputs) -> tuple[Chains, int]:
    """The tree, with its last response on a second initial state, and its number of rows."""
    parents = _tree().ancestors(1)
    parents[-4] = -2
    return Chains(parents, np.array([69, 100, len(parents) - 1]), kernels.padded(len(parents)), make.device, 2), len(
        parents
    )


def _filled_states(shape: RecurrentShape, make: Inputs) -> tuple[StateCache, Tensor]:
    cache = StateCache([shape] * 2, make.device)
    cache.allocate(4)
    cache.rows.copy_(make.normal(4, cache.width))
    return cache, make.tensor([2, -1, 0, -1])


def _filters(shape: ConvolutionShape, make: Inputs) -> tuple[Tensor, Tensor | None, bool]:
    return (
        make.normal(shape.channels, shape.width),
        make.normal(shape.channels) if shape.has_bias else None,
        shape.has_silu,
    )


def _convolution(
    shape: ConvolutionShape, kernels: Kernels, make: Inputs, *, backward: bool = False
) -> Sequence[Tensor]:
    chains, rows = _chains(kernels, make)
    inputs, taps = make.normal(2 * (shape.width - 1) + rows, shape.channels), chains.taps(shape.width)[0][:rows]
    if backward:
        return kernels.convolve_backward(make.normal(rows, shape.channels), inputs, taps, *_filters(shape, make))
    return [kernels.convolve(inputs, taps, *_filters(shape, make))]


def _convolution_step(shape: ConvolutionShape, kernels: Kernels, make: Inputs) -> list[Tensor]:
    cache, rows = _filled_states(shape, make)
    return [kernels.convolve_step(make.normal(4, shape.channels), *_filters(shape, make), cache, 1, rows), cache.rows]


def _delta_inputs(shape: DeltaRuleShape, make: Inputs, rows: int) -> list[Tensor]:
    query, key = (make.normal(rows, shape.key_heads, shape.size, scale=shape.size**-0.5) for _ in range(2))
    log_decay, rate = (make.normal(rows, shape.heads).float() for _ in range(2))
    return [query, key, make.normal(rows, shape.heads, shape.value_size), -(log_decay - 3).exp(), rate.sigmoid()]


def _delta_rule(shape: DeltaRuleShape, kernels: Kernels, make: Inputs, *, backward: bool = False) -> Sequence[Tensor]:
    chains, rows = _chains(kernels, make)
    leaves = [
        leaf.requires_grad_(backward)
        for leaf in (*_delta_inputs(shape, make, rows), make.normal(2, *shape.state).float())
    ]
    output, finals = kernels.delta_rule([_padded(kernels, leaf) for leaf in leaves[:5]], leaves[5], chains)
    return _results(make, [output[:rows], finals], leaves, backward)


def _delta_rule_step(shape: DeltaRuleShape, kernels: Kernels, make: Inputs) -> list[Tensor]:
    cache, rows = _filled_states(shape, make)
    return [kernels.delta_rule_step(_delta_inputs(shape, make, 4), cache, 1, rows), cache.rows]


def _experts(shape: ExpertsShape, kernels: Kernels, make: Inputs, *, backward: bool = False) -> list[Tensor]:
    hidden, ends, results = make.shapes.hidden, make.tensor([3, 3, 40], torch.int32), []
    for outputs, inputs in ((2 * shape.inner, hidden), (hidden, shape.inner)):
        weights = make.normal(3, inputs, outputs).mT if shape.is_transposed else make.normal(3, outputs, inputs)
        rows = make.normal(40, inputs)
        if backward and kernels.name == "cpu":
            grad, total = make.normal(40, outputs), torch.zeros_like(weights)
            kernels.add_grouped_gradient(total, grad, rows, ends)
            results += [kernels.grouped_linear(grad, weights.mT, ends), total]
        elif backward:
            leaves = rows.requires_grad_(), weights.requires_grad_()
            results += _results(make, [kernels.grouped_linear(*leaves, ends)], leaves, backward)
        else:
            with torch.inference_mode():
                results.append(kernels.grouped_linear(rows, weights, ends))
    return results
