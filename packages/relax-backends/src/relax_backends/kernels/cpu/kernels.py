"""The fast path's operations on a CPU, in float32."""

from collections.abc import Sequence
from dataclasses import astuple
from functools import cache
from typing import Any

import numpy as np
import torch
from torch import Tensor

from relax_backends.hardware import on_huge_pages
from relax_backends.kernels.chains import Chains, Chunks
from relax_backends.kernels.cpu import recurrence, tree_attention, vocabulary
from relax_backends.kernels.cpu import rows as row_kernels
from relax_backends.kernels.cpu.matmul import add_grouped_products, grouped_matmul, matmul
from relax_backends.kernels.cpu.paged_attention import attend_to_tiles
from relax_backends.kernels.reference import CachedAttention, Kernels, TreeAttention, sink_gradient
from relax_backends.kernels.shapes import SILU, AttentionShape, Gating
from relax_backends.kernels.tables import DecodeTables, KeysAndValues, KvCache, StateCache
from relax_backends.model.prefix_tree import TreeMask
from relax_core import Integers

_CHUNK = 64
"""Rounding errors in the gradient of the delta rule's decay add up over this many tokens."""
_GRADIENT_SHARES = 16
_HAS_AVX2 = torch.backends.cpu.get_cpu_capability().startswith("AVX")
"""Other processors keep torch's matmuls, which on Apple's use a matrix unit that LLVM cannot."""


def _rows(*tensors: Tensor) -> list[np.ndarray]:
    return [tensor.contiguous().numpy(force=True).reshape(-1, tensor.shape[-1]) for tensor in tensors]


def _copied(weight: Tensor) -> Tensor:
    """FSDP frees a weight by resizing its storage, which torch forbids once numpy has seen it. No engine shards."""
    return weight if torch.is_inference_mode_enabled() else weight.detach().clone()


@cache
def _fields(gating: Gating) -> np.ndarray:
    return np.array(astuple(gating), dtype=np.float32)


def _filters(weight: Tensor, bias: Tensor | None) -> tuple[Tensor, Tensor]:
    by_tap = weight.detach().T.clone(memory_format=torch.contiguous_format)
    return by_tap, weight.new_zeros(len(weight)) if bias is None else _copied(bias)


def _sink_scores(shape: AttentionShape, sinks: Tensor | None) -> Tensor:
    return torch.full((shape.heads,), tree_attention.NOTHING_SEEN) if sinks is None else _copied(sinks)


class CpuKernels(Kernels):
    name = "cpu"

    def linear(self, inputs: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
        if not (_HAS_AVX2 and inputs.dtype is weight.dtype is torch.float32 and weight.numel()):
            return super().linear(inputs, weight, bias)
        rows, output = inputs.reshape(-1, inputs.shape[-1]), inputs.new_empty((*inputs.shape[:-1], weight.shape[0]))
        matmul(on_huge_pages(output).view(-1, weight.shape[0]), rows, weight)
        return output if bias is None else output.add_(bias)

    def add_weight_gradient(self, total: Tensor, grad_output: Tensor, inputs: Tensor) -> None:
        if _HAS_AVX2 and len(inputs):
            matmul(total, grad_output.T, inputs.T, adds=True)
        else:
            super().add_weight_gradient(total, grad_output, inputs)

    def norm(self, hidden: Tensor, weight: Tensor, epsilon: float) -> tuple[Tensor, Tensor]:
        output, scale = hidden.new_empty(hidden.shape), hidden.new_empty((*hidden.shape[:-1], 1))
        row_kernels.norm(*_rows(hidden), _copied(weight), epsilon, *_rows(output, scale))
        return output, scale

    def norm_backward(self, grad: Tensor, hidden: Tensor, weight: Tensor, scale: Tensor) -> tuple[Tensor, Tensor]:
        grad_hidden, grad_weights = hidden.new_empty(hidden.shape), hidden.new_zeros((_GRADIENT_SHARES, len(weight)))
        row_kernels.norm_backward(*_rows(grad, hidden), _copied(weight), *_rows(scale, grad_hidden), grad_weights)
        return grad_hidden, grad_weights.sum(0)

    def rotate(self, states: Tensor, cos: Tensor, sin: Tensor, inverse: bool = False) -> Tensor:
        row_kernels.rotate(states, cos, sin, -1.0 if inverse else 1.0, output := torch.empty_like(states))
        return output

    def swiglu(self, gate: Tensor, up: Tensor, gating: Gating = SILU) -> Tensor:
        row_kernels.swiglu(*_rows(gate, up), _fields(gating), *_rows(output := gate.new_empty(gate.shape)))
        return output

    def swiglu_backward(
        self, grad: Tensor, gate: Tensor, up: Tensor, gating: Gating = SILU
    ) -> tuple[Tensor, Tensor, Tensor]:
        grad, grad_up, output = grad.contiguous(), gate.new_empty(gate.shape), gate.new_empty(gate.shape)
        row_kernels.swiglu_backward(*_rows(grad, gate, up), _fields(gating), *_rows(grad_up, output))
        return grad, grad_up, output

    def score(self, logits: Tensor, targets: Tensor, temperature: float) -> Tensor:
        vocabulary.score(logits, targets, float(temperature), scores := logits.new_empty((3, len(logits))))
        return scores

    def score_backward(
        self, grad: Tensor, logits: Tensor, targets: Tensor, temperature: float, scores: Tensor
    ) -> Tensor:
        vocabulary.score_backward(grad, logits, targets, float(temperature), scores)
        return logits

    def draw(self, logits: Tensor, rows: Tensor, temperatures: Tensor, draws: Tensor) -> Tensor:
        vocabulary.draw(logits, rows, temperatures, draws, drawn := logits.new_empty((2, len(rows))))
        return drawn

    def tree_attention(self, mask: TreeMask, device: torch.device, dtype: torch.dtype) -> TreeAttention:
        every, first = np.arange(len(mask.ends)), len(mask.ends) - len(mask.nodes)
        tables = mask.nodes, mask.lowest, mask.ends, np.where(every < first, -1 - every, every - first)

        def attend(
            shape: AttentionShape,
            query: Tensor,
            own: KeysAndValues,
            prefix: KeysAndValues | None,
            sinks: Tensor | None,
        ) -> Tensor:
            apply: Any = _TreeAttention.apply
            output: Tensor = apply(shape, tables, sinks, query, *own, *(prefix or [part[:0].detach() for part in own]))
            return output

        return attend

    def prefill_attention(
        self, mask: TreeMask, slots: Integers, device: torch.device, dtype: torch.dtype
    ) -> CachedAttention:
        tables = mask.nodes, mask.lowest, mask.ends, slots
        # No source is negative, so the second keys and values are not read.
        return lambda shape, query, stored, sinks: _attend(shape, tables, sinks, (query, *stored, *stored))[0]

    def store(self, key: Tensor, value: Tensor, cache: KvCache, layer: int, slots: Tensor) -> None:
        row_kernels.store(key, value, *cache.layers[layer], slots)

    def decode_attention(
        self,
        shape: AttentionShape,
        query: Tensor,
        cache: KvCache,
        layer: int,
        tables: DecodeTables,
        sinks: Tensor | None = None,
    ) -> Tensor:
        (rows, heads, _), size = query.shape, shape.value_size
        states, attend = query.new_zeros((rows, heads, size + 2)), attend_to_tiles(shape.size, size)
        states[..., size].copy_(_sink_scores(shape, sinks))
        states[..., size + 1].fill_(1)
        # A slot's heads lie together, so one thread reads them all if there are rows enough for every thread.
        own_parts = 1 if rows >= 2 * torch.get_num_threads() else shape.key_heads
        for tiles, parts in [*([] if shape.window else [(tables.shared, heads)]), (tables.own, own_parts)]:
            stored = (*cache.layers[layer], tables.page_table)
            attend(query, *stored, tiles, parts, shape.window, *_scaling(shape), states)
        return states[..., :size] / states[..., size + 1 :]

    def convolve(self, inputs: Tensor, taps: Tensor, weight: Tensor, bias: Tensor | None, has_silu: bool) -> Tensor:
        output = inputs.new_empty((len(taps), len(weight)))
        recurrence.convolve(inputs, taps, *_filters(weight, bias), has_silu, output)
        return output

    def convolve_backward(
        self, grad: Tensor, inputs: Tensor, taps: Tensor, weight: Tensor, bias: Tensor | None, has_silu: bool
    ) -> tuple[Tensor, Tensor, Tensor]:
        if has_silu:
            recurrence.silu_gradient(grad, grad := self.convolve(inputs, taps, weight, bias, False))
        by_tap = _filters(weight, bias)[0]
        grad_inputs, grad_weight = torch.zeros_like(inputs), torch.zeros_like(by_tap)
        recurrence.convolve_backward(grad, inputs, taps, by_tap, grad_inputs, grad_weight)
        return grad_inputs, grad_weight.T.contiguous(), grad.sum(0)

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
        output, states = torch.empty_like(inputs), (cache.rows, cache.offsets[layer], rows)
        recurrence.convolve_step(inputs, *_filters(weight, bias), has_silu, *states, output)
        return output

    def delta_rule(self, inputs: Sequence[Tensor], initial: Tensor, chains: Chains) -> tuple[Tensor, Tensor]:
        apply: Any = _DeltaRule.apply
        output, finals = apply(chains.chunks(_CHUNK), *inputs, initial.flatten(2))
        return output, finals.unflatten(2, initial.shape[2:])

    def delta_rule_step(self, inputs: Sequence[Tensor], cache: StateCache, layer: int, rows: Tensor) -> Tensor:
        recurrence.delta_rule_step(
            tuple(inputs), cache.rows, cache.offsets[layer], rows, output := torch.empty_like(inputs[2])
        )
        return output

    def grouped_linear(self, inputs: Tensor, weights: Tensor, ends: Tensor) -> Tensor:
        return grouped_matmul(on_huge_pages(inputs.new_empty((len(inputs), weights.shape[1]))), inputs, weights, ends)

    def add_grouped_gradient(self, total: Tensor, grad_output: Tensor, inputs: Tensor, ends: Tensor) -> None:
        add_grouped_products(total, grad_output, inputs, ends)


def _scaling(shape: AttentionShape) -> tuple[float, float]:
    return float(shape.scale), float(shape.softcap)


def _attend(
    shape: AttentionShape, tables: tuple[Integers, ...], sinks: Tensor | None, states: tuple[Tensor, ...]
) -> tuple[Tensor, Tensor]:
    rows, heads, _ = states[0].shape
    output, logsumexp = states[0].new_empty((rows, heads, shape.value_size)), states[0].new_empty((heads, rows))
    tree_attention.attend(states, tables, _scaling(shape), _sink_scores(shape, sinks), output, logsumexp)
    return output, logsumexp


class _TreeAttention(torch.autograd.Function):
    """`states` are the queries, the keys and values, and the prefix's keys and values."""

    @staticmethod
    def forward(ctx: Any, shape: AttentionShape, tables: Any, sinks: Tensor | None, *states: Tensor) -> Tensor:
        output, logsumexp = _attend(shape, tables, sinks, states)
        ctx.shape, ctx.tables = shape, tables
        ctx.save_for_backward(*states, output, logsumexp, sinks)
        return output

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor | None, ...]:
        *states, output, logsumexp, sinks = ctx.saved_tensors
        (rows, heads, _), (first, key_heads, _) = output.shape, states[3].shape
        by_head = [output.new_zeros((heads, first + rows, part.shape[2])) for part in states[1:3]]
        grad_query, deltas = torch.empty_like(states[0]), torch.empty_like(logsumexp)
        given = tuple(states), ctx.tables, _scaling(ctx.shape), output, logsumexp, gradients[0].contiguous()
        tree_attention.attend_backward(*given, (grad_query, *by_head, deltas))
        keys, values = (part.unflatten(0, (key_heads, -1)).sum(1).transpose(0, 1).contiguous() for part in by_head)
        grad_sinks = sink_gradient(sinks, logsumexp, deltas)
        return None, None, grad_sinks, grad_query, keys[first:], values[first:], keys[:first], values[:first]


class _DeltaRule(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, chunks: Chunks, *inputs: Tensor) -> tuple[Tensor, Tensor]:
        query, key, value, log_decay, rate, initial = inputs
        output, errors = torch.empty_like(value), torch.empty_like(value)
        finals = initial.new_empty((len(chunks.kept), *initial.shape[1:]))
        recurrence.delta_rule(inputs[:5], initial, chunks.table, chunks.kept, (output, errors, finals))
        ctx.chunks = chunks
        ctx.save_for_backward(query, key, errors, log_decay, rate, initial)
        return output, finals

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor | None, ...]:
        saved = ctx.saved_tensors
        (rows, key_heads, size), heads = saved[1].shape, saved[2].shape[1]
        by_head, others = saved[0].new_zeros((2, rows, heads, size)), [torch.empty_like(part) for part in saved[2:]]
        grads, tables = (gradients[0].contiguous(), *by_head, *others[:3]), (ctx.chunks.table, ctx.chunks.kept)
        recurrence.delta_rule_backward(saved[:5], saved[5], *tables, grads, gradients[1].contiguous(), others[3])
        return None, *by_head.unflatten(2, (key_heads, -1)).sum(3), *others
