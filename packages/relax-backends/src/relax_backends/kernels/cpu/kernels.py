"""The fast path's operations on a CPU, in float32."""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from relax_backends.hardware import on_huge_pages
from relax_backends.kernels.cpu import rows as row_kernels
from relax_backends.kernels.cpu import tree_attention, vocabulary
from relax_backends.kernels.cpu.matmul import matmul
from relax_backends.kernels.cpu.paged_attention import attend_to_tiles
from relax_backends.kernels.reference import CachedAttention, Kernels, TreeAttention
from relax_backends.kernels.tables import DecodeTables, KeysAndValues, KvCache
from relax_backends.model.prefix_tree import PrefixTree
from relax_core import Integers

_GRADIENT_SHARES = 16
_HAS_AVX2 = torch.backends.cpu.get_cpu_capability().startswith("AVX")
"""Other processors keep torch's matmuls, which on Apple's use a matrix unit that LLVM cannot."""


def _rows(*tensors: Tensor) -> list[np.ndarray]:
    return [tensor.contiguous().numpy(force=True).reshape(-1, tensor.shape[-1]) for tensor in tensors]


def _copied(weight: Tensor) -> Tensor:
    """FSDP frees a weight by resizing its storage, which torch forbids once numpy has seen it. No engine shards."""
    return weight if torch.is_inference_mode_enabled() else weight.detach().clone()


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
        output, shape = torch.empty_like(states), (*states.shape[:2], 2, -1)
        halves = [tensor.numpy(force=True).reshape(shape) for tensor in (states, output)]
        row_kernels.rotate(halves[0], cos, sin, -1.0 if inverse else 1.0, halves[1])
        return output

    def swiglu(self, gate: Tensor, up: Tensor) -> Tensor:
        row_kernels.swiglu(*_rows(gate, up, output := gate.new_empty(gate.shape)))
        return output

    def swiglu_backward(self, grad: Tensor, gate: Tensor, up: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        grad, grad_up, output = grad.contiguous(), gate.new_empty(gate.shape), gate.new_empty(gate.shape)
        row_kernels.swiglu_backward(*_rows(grad, gate, up, grad_up, output))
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

    def tree_attention(self, tree: PrefixTree, first: int, device: torch.device, dtype: torch.dtype) -> TreeAttention:
        every = np.arange(len(tree))
        tables = every[first:], tree.end, np.where(every < first, -1 - every, every - first)

        def attend(query: Tensor, key: Tensor, value: Tensor, prefix: KeysAndValues | None) -> Tensor:
            apply: Any = _TreeAttention.apply
            output: Tensor = apply(tables, query, key, value, *(prefix or (key[:0].detach(),) * 2))
            return output

        return attend

    def prefill_attention(
        self, tree: PrefixTree, queries: Integers, slots: Integers, device: torch.device, dtype: torch.dtype
    ) -> CachedAttention:
        # No source is negative, so the second keys and values are not read.
        return lambda query, cache, layer: _attend((query, *cache.layers[layer] * 2), (queries, tree.end, slots))[0]

    def store(self, key: Tensor, value: Tensor, cache: KvCache, layer: int, slots: Tensor) -> None:
        row_kernels.store(key, value, *cache.layers[layer], slots)

    def decode_attention(self, query: Tensor, cache: KvCache, layer: int, tables: DecodeTables) -> Tensor:
        rows, heads, size = query.shape
        states, threads = query.new_empty((rows, heads, size + 2)), torch.get_num_threads()
        states.zero_()[..., size].fill_(-1e30)
        # A slot's heads lie together, so one thread reads them all if there are rows enough for every thread.
        for tiles, parts in ((tables.shared, heads), (tables.own, 1 if rows >= 2 * threads else cache.heads)):
            attend_to_tiles(size)(query, *cache.layers[layer], tables.page_table, tiles, parts, states)
        return states[..., :size] / states[..., size + 1 :]


def _attend(states: tuple[Tensor, ...], tables: tuple[Integers, ...]) -> tuple[Tensor, Tensor]:
    output, logsumexp = torch.empty_like(states[0]), states[0].new_empty(states[0].shape[1::-1])
    tree_attention.attend(*states, *tables, output, logsumexp)
    return output, logsumexp


class _TreeAttention(torch.autograd.Function):
    """Takes the tables, the queries, the keys and values, and the prefix's keys and values."""

    @staticmethod
    def forward(ctx: Any, tables: tuple[Integers, ...], *states: Tensor) -> Tensor:
        output, logsumexp = _attend(states, tables)
        ctx.tables = tables
        ctx.save_for_backward(*states, output, logsumexp)
        return output

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor | None, ...]:
        *states, output, logsumexp = ctx.saved_tensors
        (rows, heads, size), (first, key_heads, _) = output.shape, states[3].shape
        grad_query, by_head = torch.empty_like(output), output.new_zeros((heads, 2, first + rows, size))
        grad_output = gradients[0].contiguous()
        tree_attention.attend_backward(*states, *ctx.tables, output, logsumexp, grad_output, grad_query, by_head)
        keys, values = by_head.unflatten(0, (key_heads, -1)).sum(1).permute(1, 2, 0, 3).contiguous()
        return None, grad_query, keys[first:], values[first:], keys[:first], values[:first]
