"""Each operation of the fast path in plain torch. The tuned forms subclass this, and are checked against it."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor
from torch.nn import functional

from relax_backends.kernels.chains import Chains
from relax_backends.kernels.delta_rule import chunked_delta_rule, scan
from relax_backends.kernels.shapes import SILU, AttentionShape, Gating
from relax_backends.kernels.tables import DecodeTables, KeysAndValues, KvCache, StateCache, to_device
from relax_backends.kernels.tiled_attention import TiledAttention, attention
from relax_backends.model.prefix_tree import TreeMask
from relax_core import Integers

TreeAttention = Callable[[AttentionShape, Tensor, KeysAndValues, KeysAndValues | None, Tensor | None], Tensor]
"""A layer's shape, the new nodes' queries, their keys and values, those of the prefix, and sinks, to the output."""
CachedAttention = Callable[[AttentionShape, Tensor, KeysAndValues, Tensor | None], Tensor]
"""A layer's shape, queries, the keys and values in every slot, and sinks, to the output."""

_GATHERED_ELEMENTS = 2**26


class Kernels:
    """Tensors are [tokens, ...] and contiguous. Autograd differentiates those with no `_backward`."""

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
        """Rotate the first channels of [tokens, heads, head size]: twice as many as `cos` and `sin` have columns."""
        half = cos.shape[1]
        first, second, rest = states.split([half, half, states.shape[2] - 2 * half], dim=-1)
        cos, sin = cos[:, None], -sin[:, None] if inverse else sin[:, None]
        return torch.cat([first * cos - second * sin, second * cos + first * sin, rest], dim=-1).to(states.dtype)

    def swiglu(self, gate: Tensor, up: Tensor, gating: Gating = SILU) -> Tensor:
        if gating == SILU:
            return functional.silu(gate) * up
        wide, up = gate.float().clamp(max=gating.limit), up.clamp(-gating.limit, gating.limit)
        return (wide * torch.sigmoid(gating.slope * wide + gating.cubic * wide**3)).to(up.dtype) * (up + gating.offset)

    def swiglu_backward(
        self, grad: Tensor, gate: Tensor, up: Tensor, gating: Gating = SILU
    ) -> tuple[Tensor, Tensor, Tensor]:
        """The gradients of `gate` and of `up`, and `swiglu` again. It may overwrite `grad`."""
        with torch.enable_grad():
            inputs = gate.detach().requires_grad_(), up.detach().requires_grad_()
            output = self.swiglu(*inputs, gating)
        grad_gate, grad_up = torch.autograd.grad(output, inputs, grad)
        return grad_gate, grad_up, output.detach()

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

    def tree_attention(self, mask: TreeMask, device: torch.device, dtype: torch.dtype) -> TreeAttention:
        """For training on a tree's last nodes, in `padded` rows. All of them descend from the earlier ones."""
        tiled = TiledAttention(mask, device, dtype)
        read = to_device(tiled.key_nodes, device)

        def attend(
            shape: AttentionShape,
            query: Tensor,
            own: KeysAndValues,
            prefix: KeysAndValues | None,
            sinks: Tensor | None,
        ) -> Tensor:
            key, value = (torch.cat(pair) for pair in zip(prefix, own, strict=True)) if prefix else own
            return tiled(shape, query, key.index_select(0, read), value.index_select(0, read), sinks)

        return attend

    def prefill_attention(
        self, mask: TreeMask, slots: Integers, device: torch.device, dtype: torch.dtype
    ) -> CachedAttention:
        """For any of a tree's nodes, in `padded` rows. `slots` has each node's slot."""
        tiled = TiledAttention(mask, device, dtype)
        read = to_device(slots[tiled.key_nodes], device)
        return lambda shape, query, stored, sinks: tiled(shape, query, stored[0][read], stored[1][read], sinks)

    def store(self, key: Tensor, value: Tensor, cache: KvCache, layer: int, slots: Tensor) -> None:
        for stored, new in zip(cache.layers[layer], (key, value), strict=True):
            stored.index_copy_(0, slots, new)

    def decode_attention(
        self,
        shape: AttentionShape,
        query: Tensor,
        cache: KvCache,
        layer: int,
        tables: DecodeTables,
        sinks: Tensor | None = None,
    ) -> Tensor:
        """Each row of [rows, heads, head size] attends to its sequence. `shape` is the layer's `cached` one."""
        keys, values = cache.layers[layer][0], cache.layers[layer][1][..., : shape.value_size]
        sequences, lengths = tables.own[:, :1], tables.own[:, 2:3]
        longest = min(int(lengths.max()), shape.window or 2**31)
        positions = (lengths - longest).clamp(min=0) + torch.arange(longest, device=query.device)
        visible = positions < lengths
        slots = tables.page_table[sequences, positions * visible]  # An unused slot may hold NaN.
        rows = max(1, _GATHERED_ELEMENTS // (longest * query[0].numel()))
        outputs = [
            attention(shape, own[:, None], keys[read], values[read], mask[:, None, None], sinks)[:, 0]
            for own, read, mask in zip(query.split(rows), slots.split(rows), visible.split(rows), strict=True)
        ]
        return torch.cat(outputs)

    def convolve(self, inputs: Tensor, taps: Tensor, weight: Tensor, bias: Tensor | None, has_silu: bool) -> Tensor:
        """Output row r filters the rows `taps[r]` of `inputs`. `weight` is [channels, taps]."""
        output = sum(inputs.index_select(0, rows) * own.float() for rows, own in zip(taps.T, weight.T, strict=True))
        assert isinstance(output, Tensor)
        output = output if bias is None else output + bias
        return (functional.silu(output) if has_silu else output).to(inputs.dtype)

    def convolve_backward(
        self, grad: Tensor, inputs: Tensor, taps: Tensor, weight: Tensor, bias: Tensor | None, has_silu: bool
    ) -> tuple[Tensor, Tensor, Tensor]:
        """The gradients of `inputs`, `weight` and `bias`, even if there is no bias."""
        with torch.enable_grad():
            given = inputs, weight, weight.new_zeros(len(weight)) if bias is None else bias
            leaves = [part.detach().requires_grad_() for part in given]
            output = self.convolve(leaves[0], taps, leaves[1], leaves[2], has_silu)
        grad_inputs, grad_weight, grad_bias = torch.autograd.grad(output, leaves, grad)
        return grad_inputs, grad_weight, grad_bias

    def convolve_step(
        self,
        inputs: Tensor,
        weight: Tensor,
        bias: Tensor | None,
        has_silu: bool,
        cache: StateCache,
        layer: int,
        rows: Tensor,
    ) -> Tensor:
        """Each input continues one of the cache's `rows`, which is updated. Padding has row -1, and no history."""
        seen = torch.cat([_read_states(cache, layer, rows).to(inputs.dtype), inputs[:, None]], dim=1)
        cache.layer(layer)[rows[rows >= 0]] = seen[rows >= 0, 1:].float()
        taps = torch.arange(seen.shape[:2].numel(), device=inputs.device).view(len(seen), -1)
        return self.convolve(seen.flatten(0, 1), taps, weight, bias, has_silu)

    def delta_rule(self, inputs: Sequence[Tensor], initial: Tensor, chains: Chains) -> tuple[Tensor, Tensor]:
        """The outputs, and the states after `chains.kept`, of the rule in `delta_rule_step`."""
        return chunked_delta_rule(scan, inputs, initial, chains)

    def delta_rule_step(self, inputs: Sequence[Tensor], cache: StateCache, layer: int, rows: Tensor) -> Tensor:
        """As `convolve_step`, for queries, keys and values, and the float32 [rows, heads] log-decay and rate."""
        query, key, value, log_decay, rate = (part.float() for part in inputs)
        query, key = (
            part.repeat_interleave(value.shape[1] // key.shape[1], dim=1)[..., None] for part in (query, key)
        )
        state = _read_states(cache, layer, rows) * log_decay.exp()[..., None, None]
        error = value - (key * state).sum(2)
        state += key * (rate[..., None] * error)[:, :, None]
        cache.layer(layer)[rows[rows >= 0]] = state[rows >= 0]
        return (query * state).sum(2).to(inputs[2].dtype)

    def grouped_linear(self, inputs: Tensor, weights: Tensor, ends: Tensor) -> Tensor:
        """The rows from `ends[e - 1]` to `ends[e]` go through `weights[e]`, [outputs, inputs] with any strides."""
        groups = _groups(inputs, ends)
        return torch.cat([functional.linear(rows, weight) for rows, weight in zip(groups, weights, strict=True)])

    def add_grouped_gradient(self, total: Tensor, grad_output: Tensor, inputs: Tensor, ends: Tensor) -> None:
        """`add_weight_gradient` for each group. Only the CPU's `grouped_linear`, which has no gradient, needs it."""
        for group, grad, rows in zip(total, _groups(grad_output, ends), _groups(inputs, ends), strict=True):
            self.add_weight_gradient(group, grad, rows)


def _groups(rows: Tensor, ends: Tensor) -> Sequence[Tensor]:
    groups: Sequence[Tensor] = rows.split(ends.diff(prepend=ends.new_zeros(1)).tolist())
    return groups


def sink_gradient(sinks: Tensor | None, logsumexp: Tensor, deltas: Tensor) -> Tensor | None:
    """From each query's log-sum-exp and its output times that output's gradient, both [heads, queries]."""
    return None if sinks is None else -((sinks[:, None] - logsumexp).exp() * deltas).sum(1).to(sinks.dtype)


def _read_states(cache: StateCache, layer: int, rows: Tensor) -> Tensor:
    states = cache.layer(layer)[rows]
    states[rows < 0] = 0
    return states
