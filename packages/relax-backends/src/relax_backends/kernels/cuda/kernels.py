"""The fast path's operations on a GPU."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from relax_backends.kernels.chains import Chains
from relax_backends.kernels.cuda import (
    convolution,
    delta_rule,
    elementwise,
    experts,
    norm,
    paged_attention,
    vocabulary,
)
from relax_backends.kernels.cuda.block_sparse import BlockSparseTree
from relax_backends.kernels.delta_rule import chunked_delta_rule
from relax_backends.kernels.reference import CachedAttention, Kernels, TreeAttention
from relax_backends.model.prefix_tree import TreeMask
from relax_core import Integers

_ROW_MULTIPLE = 256
"""A multiple of every attention block."""
_SIZES_PER_DOUBLING = 16


class CudaKernels(Kernels):
    name = "cuda"
    has_graphs = True

    norm_backward = staticmethod(norm.norm_backward)
    norm = staticmethod(norm.norm)
    swiglu = staticmethod(elementwise.swiglu)
    swiglu_backward = staticmethod(elementwise.swiglu_backward)
    score = staticmethod(vocabulary.score)
    score_backward = staticmethod(vocabulary.score_backward)
    draw = staticmethod(vocabulary.draw)
    store = staticmethod(paged_attention.store)
    decode_attention = staticmethod(paged_attention.decode_attention)
    convolve = staticmethod(convolution.convolve)
    convolve_backward = staticmethod(convolution.convolve_backward)
    convolve_step = staticmethod(convolution.convolve_step)
    delta_rule_step = staticmethod(delta_rule.delta_rule_step)

    def padded(self, tokens: int) -> int:
        """With few sizes, cuBLAS reuses its choice of kernel and the allocator reuses its blocks."""
        step = max(_ROW_MULTIPLE, (1 << (tokens.bit_length() - 1)) // _SIZES_PER_DOUBLING)
        return -(-tokens // step) * step

    def add_weight_gradient(self, total: Tensor, grad_output: Tensor, inputs: Tensor) -> None:
        if total.is_cpu or total.dtype is inputs.dtype:
            super().add_weight_gradient(total, grad_output, inputs)
        else:
            torch.addmm(total, grad_output.T, inputs, out_dtype=total.dtype, out=total)

    def rotate(self, states: Tensor, cos: Tensor, sin: Tensor, inverse: bool = False) -> Tensor:
        return elementwise.rotate(states, cos, sin, inverse)

    def tree_attention(self, mask: TreeMask, device: torch.device, dtype: torch.dtype) -> TreeAttention:
        count = len(mask.nodes)
        first, padding = len(mask.ends) - count, np.arange(count, self.padded(count))
        # Each row of padding is a leaf that sees only itself, and that no real node sees.
        parts = (mask.nodes, padding), (mask.lowest, padding), (mask.ends[first:], padding + 1)
        return BlockSparseTree(TreeMask(*(np.concatenate([own - first, added]) for own, added in parts)), device)

    def prefill_attention(
        self, mask: TreeMask, slots: Integers, device: torch.device, dtype: torch.dtype
    ) -> CachedAttention:
        # Padding repeats the last query. Its keys are seen by none, but must be real: an unused slot may hold NaN.
        rows, keys = (0, self.padded(len(mask.nodes)) - len(mask.nodes)), (0, -len(slots) % _ROW_MULTIPLE)
        padded = TreeMask(np.pad(mask.nodes, rows, "edge"), np.pad(mask.lowest, rows, "edge"), np.pad(mask.ends, keys))
        sparse = BlockSparseTree(padded, device, np.pad(slots, keys, "edge"))
        return lambda shape, query, stored, sinks: sparse.forward(shape, query, stored, None, sinks)[0]

    def delta_rule(self, inputs: Sequence[Tensor], initial: Tensor, chains: Chains) -> tuple[Tensor, Tensor]:
        return chunked_delta_rule(delta_rule.scan, inputs, initial, chains)

    def grouped_linear(self, inputs: Tensor, weights: Tensor, ends: Tensor) -> Tensor:
        if torch.is_inference_mode_enabled():
            return experts.grouped_linear(inputs, weights, ends)
        # torch's kernel is faster for many rows and has a gradient, but its rows must be whole multiples of 16 bytes.
        if inputs.is_cpu or inputs.dtype is not torch.bfloat16 or any(size % 8 for size in weights.shape[1:]):
            return super().grouped_linear(inputs, weights, ends)
        return functional.grouped_mm(inputs, weights.mT, offs=ends)
