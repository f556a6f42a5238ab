"""Launches the tree attention kernels, with the lists of the blocks that they must not skip."""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from relax_backends.kernels.cuda.launch import LOG2_E, blocks, head_constants, key_block, stages
from relax_backends.kernels.cuda.tree_attention import forward_kernel, key_gradient_kernel, query_gradient_kernel
from relax_backends.kernels.reference import sink_gradient
from relax_backends.kernels.shapes import AttentionShape
from relax_backends.kernels.tables import KeysAndValues, to_device
from relax_backends.model.prefix_tree import TreeMask
from relax_core import Integers


def block_lists(mask: TreeMask, block: int, prefix_length: int) -> list[Integers]:
    """Three flat lists of blocks, each followed by the offsets into it.

    In the first, query block b sees the whole of the key blocks from offset 2b to 2b + 1, and a part of those from
    2b + 1 to 2b + 2. The others have the query blocks that see each block of keys, and each block of the prefix.
    """
    nodes, lowest, ends = (part.reshape(-1, block) for part in (mask.nodes, mask.lowest, mask.ends))
    low, high, floor = nodes[:, :1], nodes[:, -1:], lowest.min(axis=1, keepdims=True)
    first = np.arange(len(ends)) * block
    touched = (first <= high) & (low < ends.max(axis=1)) & (floor < first + block)
    whole = (first + block - 1 <= low) & (high < ends.min(axis=1)) & (lowest.max(axis=1, keepdims=True) <= first)
    in_prefix = floor < np.arange(-prefix_length, 0, block) + block
    by_queries = np.stack([whole, touched & ~whole], axis=1).reshape(-1, len(ends))
    return [
        part
        for listed in (by_queries, touched.T, in_prefix.T)
        for part in (np.append(np.nonzero(listed)[1], 0), np.concatenate([[0], listed.sum(axis=1).cumsum()]))
    ]


class BlockSparseTree:
    """Built once for a forward pass, and used by every layer with its window. The mask is padded to whole blocks.

    Nodes are numbered from the first after the prefix, so those of the prefix are negative. With `slots`, the keys
    are read in place in the KV cache.
    """

    def __init__(self, mask: TreeMask, device: torch.device, slots: Integers | None = None) -> None:
        self._mask, self._device = mask, device
        self._nodes, self._lowest, self._ends = map(self._table, (mask.nodes, mask.lowest, mask.ends))
        self._slots = None if slots is None else self._table(slots)
        self._lists: dict[int, list[Tensor]] = {}

    def __call__(
        self,
        shape: AttentionShape,
        query: Tensor,
        own: KeysAndValues,
        prefix: KeysAndValues | None,
        sinks: Tensor | None,
    ) -> Tensor:
        apply: Any = _Attention.apply
        output: Tensor = apply(self, shape, sinks, query, *own, *(prefix or (None, None)))
        return output

    def forward(
        self,
        shape: AttentionShape,
        query: Tensor,
        own: KeysAndValues,
        prefix: KeysAndValues | None,
        sinks: Tensor | None,
    ) -> tuple[Tensor, Tensor]:
        """The output, and each query's log-sum-exp as [heads, queries]."""
        output = query.new_empty((*query.shape[:2], shape.value_size))
        logsumexp = query.new_empty(query.shape[1::-1], dtype=torch.float32)
        grid, arguments, constants = self._by_queries(shape, query, own, prefix)
        forward_kernel[grid](*arguments, self._slots, sinks, output, logsumexp, **constants)
        return output, logsumexp

    def backward(self, shape: AttentionShape, grad: Tensor, saved: tuple[Any, ...]) -> list[Tensor | None]:
        """The gradients of the sinks, the queries, the keys and values, and the prefix's keys and values."""
        output, logsumexp, sinks, query, *states = saved
        own, prefix = (states[0], states[1]), None if states[2] is None else (states[2], states[3])
        gradients, deltas = [torch.empty_like(query)], torch.empty_like(logsumexp)
        grid, arguments, constants = self._by_queries(shape, query, own, prefix)
        query_gradient_kernel[grid](*arguments, output, logsumexp, grad, deltas, gradients[0], **constants)
        lists = self._lists[constants["block"]]
        for is_prefix, (key, value) in enumerate([own, prefix] if prefix else [own]):
            gradients += [torch.empty_like(key), torch.empty_like(value)]
            key_gradient_kernel[blocks(len(key), constants["block"]), key.shape[1]](
                *(query, key, value, *arguments[7:10], *lists[2 + 2 * is_prefix :][:2]),
                *(logsumexp, grad, deltas, *gradients[-2:], len(query), len(key), is_prefix),
                **constants,
                query_block=min(32, constants["block"]),  # A larger block would not fit in the registers.
            )
        grad_sinks = None if sinks is None else sink_gradient(sinks, logsumexp / LOG2_E, deltas)
        return [grad_sinks, *gradients, *([] if prefix else [None, None])]

    def _by_queries(
        self, shape: AttentionShape, query: Tensor, own: KeysAndValues, prefix: KeysAndValues | None
    ) -> tuple[tuple[int, int], tuple[Any, ...], dict[str, Any]]:
        block, prefix_length = key_block(shape.size, query.itemsize), len(prefix[0]) if prefix else 0
        if block not in self._lists:
            self._lists[block] = [self._table(part) for part in block_lists(self._mask, block, prefix_length)]
        tables = (self._nodes, self._lowest, self._ends, *self._lists[block][:2])
        arguments = (query, *own, *(prefix or own), prefix_length, len(query), *tables)
        launch = {"block": block, "num_warps": 4, "num_stages": stages(shape.size, query.itemsize, 2)}
        return (len(query) // block, shape.heads), arguments, head_constants(shape) | launch

    def _table(self, values: Integers) -> Tensor:
        return to_device(values.astype(np.int32), self._device)


class _Attention(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, tree: BlockSparseTree, shape: AttentionShape, sinks: Any, query: Tensor, *states: Any
    ) -> Tensor:
        output, logsumexp = tree.forward(shape, query, states[:2], None if states[2] is None else states[2:], sinks)
        ctx.tree, ctx.shape = tree, shape
        ctx.save_for_backward(output, logsumexp, sinks, query, *states)
        return output

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor | None, ...]:
        return None, None, *ctx.tree.backward(ctx.shape, gradients[0].contiguous(), ctx.saved_tensors)
