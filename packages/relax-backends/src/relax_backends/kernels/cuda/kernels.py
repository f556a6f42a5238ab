"""The fast path's operations on a GPU."""

import numpy as np
import torch
from torch import Tensor

from relax_backends.kernels.cuda import elementwise, experts, paged_attention, vocabulary
from relax_backends.kernels.cuda.tree_attention import BlockSparseTree
from relax_backends.kernels.reference import CachedAttention, Kernels, TreeAttention
from relax_backends.model.prefix_tree import PrefixTree
from relax_core import Integers

_ROW_MULTIPLE = 256
"""A multiple of every attention block."""
_SIZES_PER_DOUBLING = 16


class CudaKernels(Kernels):
    name = "cuda"
    has_graphs = True

    swiglu = staticmethod(elementwise.swiglu)
    swiglu_backward = staticmethod(elementwise.swiglu_backward)
    score = staticmethod(vocabulary.score)
    score_backward = staticmethod(vocabulary.score_backward)
    draw = staticmethod(vocabulary.draw)
    store = staticmethod(paged_attention.store)
    decode_attention = staticmethod(paged_attention.decode_attention)
    grouped_linear = staticmethod(experts.grouped_linear)

    def padded(self, tokens: int) -> int:
        """With few sizes, cuBLAS reuses its choice of kernel and the allocator reuses its blocks."""
        step = max(_ROW_MULTIPLE, (1 << (tokens.bit_length() - 1)) // _SIZES_PER_DOUBLING)
        return -(-tokens // step) * step

    def norm(self, hidden: Tensor, weight: Tensor, epsilon: float) -> tuple[Tensor, Tensor]:
        normed, scale = torch.ops.aten._fused_rms_norm(hidden, weight.shape, weight, epsilon)
        return normed, scale

    def norm_backward(self, grad: Tensor, hidden: Tensor, weight: Tensor, scale: Tensor) -> tuple[Tensor, Tensor]:
        grad_hidden, grad_weight = torch.ops.aten._fused_rms_norm_backward(
            grad, hidden, weight.shape, scale, weight, [True, True]
        )
        return grad_hidden, grad_weight

    def rotate(self, states: Tensor, cos: Tensor, sin: Tensor, inverse: bool = False) -> Tensor:
        return elementwise.rotate(states, cos, sin, inverse)

    def tree_attention(self, tree: PrefixTree, first: int, device: torch.device, dtype: torch.dtype) -> TreeAttention:
        count = len(tree) - first
        nodes = np.arange(self.padded(count))
        # Each row of padding is a leaf that no real node sees.
        return BlockSparseTree(nodes, np.concatenate([tree.end[first:] - first, nodes[count:] + 1]), device)

    def prefill_attention(
        self, tree: PrefixTree, queries: Integers, slots: Integers, device: torch.device, dtype: torch.dtype
    ) -> CachedAttention:
        # Padding repeats the last query. Its keys are seen by none, but must be real: an unused slot may hold NaN.
        nodes, keys = (
            np.pad(queries, (0, self.padded(len(queries)) - len(queries)), "edge"),
            -len(tree) % _ROW_MULTIPLE,
        )
        sparse = BlockSparseTree(nodes, np.pad(tree.end, (0, keys)), device, np.pad(slots, (0, keys), "edge"))
        return lambda query, cache, layer: sparse.forward(query, cache.layers[layer], None)[0]
