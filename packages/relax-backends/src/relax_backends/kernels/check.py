"""Compares each tuned kernel with its reference form, on a small input of a model's own widths."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from relax_backends.kernels.reference import Kernels
from relax_backends.kernels.tables import TILE_HEADER, DecodeTables, KvCache, tile_members
from relax_backends.model.prefix_tree import PrefixTree
from relax_backends.model.spec import ModelSpec
from relax_core import RunError

USE_THE_REFERENCE = "To run without it, more slowly, set --kernels reference."
_ROWS = 8


@dataclass(frozen=True, kw_only=True)
class Shapes:
    hidden: int
    inner: int
    heads: int
    key_heads: int
    head_size: int
    vocabulary: int
    has_experts: bool
    dtype: torch.dtype
    device: torch.device

    @classmethod
    def of(cls, spec: ModelSpec) -> Self:
        config, (_, key_heads, head_size) = spec.text_config, spec.cache_shape
        has_experts = bool(getattr(config, "num_experts_per_tok", None))
        return cls(
            hidden=config.hidden_size,
            inner=config.moe_intermediate_size if has_experts else config.intermediate_size,
            heads=config.num_attention_heads,
            key_heads=key_heads,
            head_size=head_size,
            vocabulary=config.vocab_size,
            has_experts=has_experts,
            dtype=spec.dtype,
            device=spec.device,
        )

    @property
    def tolerance(self) -> float:
        """The largest relative error that rounding explains. In float32, most is in torch's sums over a vocabulary."""
        return 5e-4 if self.dtype is torch.float32 else 3e-2


class _Inputs:
    """Seeded inputs. The reference gets the same values as the kernel, but in float32 and on the CPU."""

    def __init__(self, shapes: Shapes, *, for_reference: bool) -> None:
        self.shapes, self._generator = shapes, torch.Generator().manual_seed(0)
        self.device, self.dtype = (
            (torch.device("cpu"), torch.float32) if for_reference else (shapes.device, shapes.dtype)
        )

    def normal(self, *shape: int, scale: float = 1) -> Tensor:
        values = torch.randn(shape, generator=self._generator, device="cpu") * scale
        return values.to(self.shapes.dtype).to(self.device, self.dtype)

    def heads(self, tokens: int) -> list[Tensor]:
        """Queries, keys and values."""
        shapes = self.shapes
        counts = (shapes.heads, shapes.key_heads, shapes.key_heads)
        return [self.normal(tokens, count, shapes.head_size) for count in counts]

    def tensor(self, values: object, dtype: torch.dtype = torch.int64) -> Tensor:
        return torch.tensor(values, dtype=dtype, device=self.device)


Case = Callable[[Kernels, _Inputs], Sequence[Tensor]]


def kernel_errors(kernels: Kernels, shapes: Shapes, *, trains: bool = True) -> Iterator[tuple[str, float]]:
    """Each kernel's name, and the largest relative error of its outputs."""
    cases = _FORWARD | (_BACKWARD if trains else {}) | ({"experts": _experts} if shapes.has_experts else {})
    return _errors(kernels, shapes, (_MATMULS if kernels.name == "cpu" else {}) | cases)


def _errors(kernels: Kernels, shapes: Shapes, cases: dict[str, Case]) -> Iterator[tuple[str, float]]:
    for name, case in cases.items():
        with torch.enable_grad():
            expected = case(Kernels(), _Inputs(shapes, for_reference=True))
            try:
                actual = [part.detach().cpu().float() for part in case(kernels, _Inputs(shapes, for_reference=False))]
            except Exception as error:
                cause = str(error).strip().rpartition("\n")[2] or type(error).__name__
                message = f"The {kernels.name} kernel for {name} cannot run here: {cause}\n{USE_THE_REFERENCE}"
                raise RunError(message) from error
        errors = [
            (own - other.detach()).norm() / other.detach().norm() for own, other in zip(actual, expected, strict=True)
        ]
        yield name, float(torch.stack(errors).max())


def require_agreement(kernels: Kernels, shapes: Shapes, *, trains: bool) -> None:
    _require_small(kernels, shapes, kernel_errors(kernels, shapes, trains=trains))


def require_matmuls_agree(kernels: Kernels) -> None:
    """For a CPU, whatever the model is."""
    unused = dict.fromkeys(("heads", "key_heads", "head_size", "vocabulary"), 1)
    shapes = Shapes(hidden=64, inner=200, **unused, has_experts=False, dtype=torch.float32, device=torch.device("cpu"))
    _require_small(kernels, shapes, _errors(kernels, shapes, _MATMULS))


def _require_small(kernels: Kernels, shapes: Shapes, errors: Iterator[tuple[str, float]]) -> None:
    for name, error in errors:
        if not error <= shapes.tolerance:
            raise RunError(
                f"The {kernels.name} kernel for {name} differs from its reference by {error:.2g}, and "
                f"{shapes.tolerance:g} is allowed. {USE_THE_REFERENCE}"
            )


def _matmuls(kernels: Kernels, make: _Inputs) -> list[Tensor]:
    hidden, inner = make.shapes.hidden, min(make.shapes.inner, 700)
    weight, total, inputs = make.normal(inner, hidden), make.normal(inner, hidden), make.normal(263, hidden)
    outputs = kernels.linear(inputs, weight, make.normal(inner))
    kernels.add_weight_gradient(total, outputs, inputs)
    return [outputs, total, kernels.linear(inputs[:_ROWS], weight), kernels.linear(outputs, weight.T)]


def _norm(kernels: Kernels, make: _Inputs) -> list[Tensor]:
    return [kernels.norm(make.normal(_ROWS, width), make.normal(width), 1e-2)[0] for width in _norm_widths(make)]


def _norm_backward(kernels: Kernels, make: _Inputs) -> list[Tensor]:
    results: list[Tensor] = []
    for width in _norm_widths(make):
        hidden, weight = make.normal(_ROWS, width), make.normal(width)
        results += kernels.norm_backward(
            make.normal(_ROWS, width), hidden, weight, kernels.norm(hidden, weight, 1e-2)[1]
        )
    return results


def _norm_widths(make: _Inputs) -> tuple[int, int]:
    return make.shapes.hidden, make.shapes.head_size


def _rotary(kernels: Kernels, make: _Inputs) -> list[Tensor]:
    cos, sin = (make.normal(_ROWS, make.shapes.head_size // 2) for _ in range(2))
    query, key, _ = make.heads(_ROWS)
    return [kernels.rotate(query, cos, sin), kernels.rotate(key, cos, sin, inverse=True)]


def _swiglu(kernels: Kernels, make: _Inputs) -> list[Tensor]:
    return [kernels.swiglu(make.normal(_ROWS, make.shapes.inner, scale=3), make.normal(_ROWS, make.shapes.inner))]


def _swiglu_backward(kernels: Kernels, make: _Inputs) -> Sequence[Tensor]:
    return kernels.swiglu_backward(*(make.normal(_ROWS, make.shapes.inner, scale=3) for _ in range(3)))


def _logits(make: _Inputs) -> tuple[Tensor, Tensor]:
    last = make.shapes.vocabulary - 1
    return make.normal(_ROWS, last + 1, scale=3), make.tensor([row * last // (_ROWS - 1) for row in range(_ROWS)])


def _score(kernels: Kernels, make: _Inputs) -> Sequence[Tensor]:
    return kernels.score(*_logits(make), 0.7).unbind()


def _score_backward(kernels: Kernels, make: _Inputs) -> list[Tensor]:
    logits, targets = _logits(make)
    scores = kernels.score(logits, targets, 0.7)
    return [kernels.score_backward(make.normal(3, _ROWS).float(), logits, targets, 0.7, scores)]


def _draw(kernels: Kernels, make: _Inputs) -> list[Tensor]:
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
    """A prompt of 70 tokens, and three responses of which two begin alike. It has whole blocks and partial ones."""
    prompt = [0] * 70
    return PrefixTree([np.array(prompt + response) for response in ([1] * 135, [1] * 9 + [2] * 20, [3] * 4)])


def _padded(kernels: Kernels, states: Tensor) -> Tensor:
    return functional.pad(states, (0, 0, 0, 0, 0, kernels.padded(len(states)) - len(states)))


def _tree_attention(kernels: Kernels, make: _Inputs, *, backward: bool = False) -> list[Tensor]:
    tree = _tree()
    results: list[Tensor] = []
    for first in (0, 67):
        leaves = make.heads(len(tree) - first) + (make.heads(first)[1:] if first else [])
        query, key, value = (_padded(kernels, leaf.requires_grad_(backward)) for leaf in leaves[:3])
        prefix = (leaves[3].requires_grad_(backward), leaves[4].requires_grad_(backward)) if first else None
        output = kernels.tree_attention(tree, first, make.device, make.dtype)(query, key, value, prefix)
        output = output[: len(tree) - first]
        results += torch.autograd.grad(output, leaves, make.normal(*output.shape)) if backward else [output]
    return results


def _filled_cache(kernels: Kernels, make: _Inputs, tokens: int) -> tuple[KvCache, np.ndarray]:
    """A cache whose second layer holds the tokens in shuffled slots, and NaN in the others."""
    cache = KvCache(2, make.shapes.key_heads, make.shapes.head_size, make.dtype, make.device)
    cache.allocate(tokens + 9)
    for states in (*cache.layers[0], *cache.layers[1]):
        states.fill_(torch.nan)
    slots = np.random.default_rng(0).permutation(tokens + 8)[:tokens] + 1
    _, key, value = make.heads(tokens)
    kernels.store(key, value, cache, 1, make.tensor(slots))
    return cache, slots


def _prefill_attention(kernels: Kernels, make: _Inputs) -> list[Tensor]:
    tree = _tree()
    cache, slots = _filled_cache(kernels, make, len(tree))
    queries = np.concatenate([[3], np.arange(130, len(tree))])
    attend = kernels.prefill_attention(tree, queries, slots, make.device, make.dtype)
    return [attend(_padded(kernels, make.heads(len(queries))[0]), cache, 1)[: len(queries)]]


def _decode_attention(kernels: Kernels, make: _Inputs) -> list[Tensor]:
    tree = _tree()
    cache, slots = _filled_cache(kernels, make, len(tree))
    page_table = np.zeros((3, len(tree.paths[0])), dtype=np.int32)
    for row, path in zip(page_table, tree.paths, strict=True):
        row[: len(path)] = slots[path]
    own = [[0, 70, 205, 0], [1, 0, 99, 1], [2, 70, 74, 2], [2, 0, 1, 3]]
    shared = np.full((2, TILE_HEADER + tile_members(make.shapes.heads, make.shapes.key_heads)), -1)
    shared[0, : TILE_HEADER + 2], shared[1, :TILE_HEADER] = [2, 0, 70, 2, 0], 0
    tables = DecodeTables(*(make.tensor(table, torch.int32) for table in (page_table, own, shared)))
    return list(kernels.decode_attention(make.heads(len(own))[0], cache, 1, tables))


def _experts(kernels: Kernels, make: _Inputs) -> list[Tensor]:
    hidden, inner, ends = make.shapes.hidden, make.shapes.inner, make.tensor([3, 3, 40], torch.int32)
    shapes = ((2 * inner, hidden), (hidden, inner))
    return [kernels.grouped_linear(make.normal(40, shape[1]), make.normal(3, *shape), ends) for shape in shapes]


_MATMULS: dict[str, Case] = {"matmuls": _matmuls}
_FORWARD: dict[str, Case] = {
    "RMSNorm": _norm,
    "the rotary embedding": _rotary,
    "SwiGLU": _swiglu,
    "log-probs": _score,
    "sampling": _draw,
    "tree attention": _tree_attention,
    "prefill attention": _prefill_attention,
    "decode attention": _decode_attention,
}
_BACKWARD: dict[str, Case] = {
    "RMSNorm's gradient": _norm_backward,
    "SwiGLU's gradient": _swiglu_backward,
    "log-probs' gradient": _score_backward,
    "tree attention's gradient": lambda kernels, make: _tree_attention(kernels, make, backward=True),
}
