"""Each operation of the fast path in plain torch. The tuned forms subclass this, and are checked against it."""

from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from relax_backends.kernels.tables import DecodeTables, KeysAndValues, KvCache, to_device
from relax_backends.kernels.tiled_attention import TiledAttention, attention
from relax_backends.model.prefix_tree import PrefixTree
from relax_core import Integers

TreeAttention = Callable[[Tensor, Tensor, Tensor, KeysAndValues | None], Tensor]
"""The new nodes' queries, keys and values, and the keys and values of the prefix before them, to the output."""
CachedAttention = Callable[[Tensor, KvCache, int], Tensor]
"""Queries, the cache and a layer's index, to the output."""

_GATHERED_ELEMENTS = 2**26


class Kernels:
    """Tensors are [tokens, ...] and contiguous. Only `tree_attention` is differentiated by autograd."""

    name = "reference"
    has_graphs = False
    """Whether a decode step never waits for the host, so that a CUDA graph can replay it."""

    def padded(self, tokens: int) -> int:
        """How many rows a pass over this many tokens has."""
        return tokens

    def linear(self, inputs: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
        """`inputs @ weight.T + bias`, for any strides."""
        return functional.linear(inputs, weight, bias)

    def add_weight_gradient(self, total: Tensor, grad_output: Tensor, inputs: Tensor) -> None:
        """`total += grad_output.T @ inputs`, where `total` may be of a wider type."""
        if total.dtype is inputs.dtype:
            total.addmm_(grad_output.T, inputs)
        else:
            total.add_(grad_output.T @ inputs)

    def norm(self, hidden: Tensor, weight: Tensor, epsilon: float) -> tuple[Tensor, Tensor]:
        """RMSNorm and each row's float32 scale, rounded at the same points as in transformers."""
        wide = hidden.float()
        scale = wide.square().mean(-1, keepdim=True).add_(epsilon).rsqrt_()
        return (wide * scale).to(hidden.dtype).mul_(weight), scale

    def norm_backward(self, grad: Tensor, hidden: Tensor, weight: Tensor, scale: Tensor) -> tuple[Tensor, Tensor]:
        """The gradients of `hidden` and of `weight`."""
        normalized = hidden * scale
        weighted = grad * normalized
        grad_weight = weighted.flatten(0, -2).sum(0)
        # A matmul with `weight` would not be reproducible: its rounding in MKL depends on the weight's address.
        correction = weighted.mul_(weight).mean(-1, keepdim=True).neg_()
        return normalized.mul_(correction).addcmul_(grad, weight).mul_(scale).to(hidden.dtype), grad_weight

    def rotate(self, states: Tensor, cos: Tensor, sin: Tensor, inverse: bool = False) -> Tensor:
        """The rotary embedding of [tokens, heads, head size]. `cos` and `sin` are [tokens, head size / 2]."""
        first, second = states.chunk(2, dim=-1)
        cos, sin = cos[:, None], -sin[:, None] if inverse else sin[:, None]
        return torch.cat([first * cos - second * sin, second * cos + first * sin], dim=-1)

    def swiglu(self, gate: Tensor, up: Tensor) -> Tensor:
        return functional.silu(gate).mul_(up)

    def swiglu_backward(self, grad: Tensor, gate: Tensor, up: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """The gradients of `gate` and of `up`, and `swiglu` again. It may overwrite `grad`."""
        activated = functional.silu(gate)
        return torch.ops.aten.silu_backward(grad * up, gate), activated * grad, activated.mul_(up)

    def score(self, logits: Tensor, targets: Tensor, temperature: float) -> Tensor:
        """[3, rows] in float32: the target's log-prob, the entropy and the log-sum-exp of the scaled logits."""
        scaled = logits.float() / temperature
        log_probs = scaled.log_softmax(-1)
        chosen = log_probs.gather(1, targets[:, None])[:, 0]
        entropy = -log_probs.exp().mul_(log_probs).sum(-1)
        return torch.stack([chosen, entropy, scaled.gather(1, targets[:, None])[:, 0] - chosen])

    def score_backward(
        self, grad: Tensor, logits: Tensor, targets: Tensor, temperature: float, scores: Tensor
    ) -> Tensor:
        """The gradient of `logits`, given `grad` of `scores`. It may overwrite `logits`."""
        # For scaled logits z: d log p(target) / dz = onehot - p, dH / dz = -p (log p + H), d logsumexp / dz = p.
        on_log_prob, on_entropy, on_logsumexp = grad[..., None] / temperature
        log_probs = (logits.float() / temperature).log_softmax(-1)
        result = log_probs.exp()
        result.mul_(log_probs.add_(scores[1, :, None]).mul_(-on_entropy).add_(on_logsumexp - on_log_prob))
        return result.scatter_add_(1, targets[:, None], on_log_prob).to(logits.dtype)

    def draw(self, logits: Tensor, rows: Tensor, temperatures: Tensor, draws: Tensor) -> Tensor:
        """[2, draws] in float32: the token where a row's cumulative distribution reaches a draw, and its log-prob.

        `rows` say which row of `logits` each draw is from. A temperature of 0 is greedy, with unscaled log-probs.
        """
        greedy = temperatures[:, None] == 0
        log_probs = (logits[rows].float() / torch.where(greedy, 1, temperatures[:, None])).log_softmax(-1)
        cumulative = log_probs.exp().cumsum(-1)
        drawn = torch.searchsorted(cumulative, draws[:, None] * cumulative[:, -1:]).clamp_(max=logits.shape[1] - 1)
        tokens = torch.where(greedy, log_probs.argmax(-1, keepdim=True), drawn)
        return torch.stack([tokens[:, 0].float(), log_probs.gather(1, tokens)[:, 0]])

    def tree_attention(self, tree: PrefixTree, first: int, device: torch.device, dtype: torch.dtype) -> TreeAttention:
        """For training on the nodes from `first` on, in `padded` rows. All of them descend from the earlier ones."""
        tiled = TiledAttention(tree.tiles(np.arange(first, len(tree))), device, dtype)
        key_nodes = to_device(tiled.key_nodes, device)

        def attend(query: Tensor, key: Tensor, value: Tensor, prefix: KeysAndValues | None) -> Tensor:
            if prefix is not None:
                key, value = torch.cat([prefix[0], key]), torch.cat([prefix[1], value])
            return tiled(query, key.index_select(0, key_nodes), value.index_select(0, key_nodes))

        return attend

    def prefill_attention(
        self, tree: PrefixTree, queries: Integers, slots: Integers, device: torch.device, dtype: torch.dtype
    ) -> CachedAttention:
        """For the ascending nodes `queries`, in `padded` rows. `slots` has each node's slot in the cache."""
        tiled = TiledAttention(tree.tiles(queries), device, dtype)
        read = to_device(slots[tiled.key_nodes], device)
        return lambda query, cache, layer: tiled(query, *(part.index_select(0, read) for part in cache.layers[layer]))

    def store(self, key: Tensor, value: Tensor, cache: KvCache, layer: int, slots: Tensor) -> None:
        for stored, new in zip(cache.layers[layer], (key, value), strict=True):
            stored.index_copy_(0, slots, new)

    def decode_attention(self, query: Tensor, cache: KvCache, layer: int, tables: DecodeTables) -> Tensor:
        """Each row of [rows, heads, head size] attends to its whole sequence."""
        keys, values = cache.layers[layer]
        sequences, lengths = tables.own[:, 0], tables.own[:, 2]
        longest = int(lengths.max())
        visible = torch.arange(longest, device=query.device) < lengths[:, None]
        slots = tables.page_table[sequences, :longest]
        slots = torch.where(visible, slots, slots[:, :1])  # An unused slot may hold NaN.
        rows = max(1, _GATHERED_ELEMENTS // (longest * query[0].numel()))
        outputs = [
            attention(own[:, None], keys[read], values[read], mask[:, None, None])[:, 0]
            for own, read, mask in zip(query.split(rows), slots.split(rows), visible.split(rows), strict=True)
        ]
        return torch.cat(outputs)

    def grouped_linear(self, inputs: Tensor, weights: Tensor, ends: Tensor) -> Tensor:
        """The rows from `ends[e - 1]` to `ends[e]` go through the layer `weights[e]`, which is [outputs, inputs]."""
        groups = inputs.tensor_split(ends[:-1].tolist())
        return torch.cat([functional.linear(rows, weight) for rows, weight in zip(groups, weights, strict=True)])
