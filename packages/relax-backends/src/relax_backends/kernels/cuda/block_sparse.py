"""Launches the tree attention kernels, with the lists of the blocks that they must not skip."""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from relax_backends.kernels.cuda.launch import LOG2_E, blocks, head_constants
from relax_backends.kernels.cuda.tilings import Pass, Tiling, tiling
from relax_backends.kernels.cuda.tree_attention import forward_kernel, key_gradient_kernel, query_gradient_kernel
from relax_backends.kernels.reference import sink_gradient
from relax_backends.kernels.shapes import AttentionShape
from relax_backends.kernels.tables import KeysAndValues, to_device
from relax_backends.model.prefix_tree import TreeMask
from relax_core import Integers


def block_lists(
    mask: TreeMask, query_block: int, key_block: int, prefix_length: int, *, by_keys: bool
) -> list[Integers]:
    """A flat list of the key blocks that each query block sees, or the reverse, and the offsets into it.

    For block b, those from offset 2b to 2b + 1 need no mask, and those from 2b + 1 to 2b + 2 do. With a
    `prefix_length` the keys are the prefix's, and otherwise the tree's.
    """
    nodes, lowest = (part.reshape(-1, query_block) for part in (mask.nodes, mask.lowest))
    low, high = nodes[:, :1], nodes[:, -1:]
    first = np.arange(-prefix_length, 0 if prefix_length else len(mask.ends), key_block)
    touched, whole = lowest.min(axis=1, keepdims=True) < first + key_block, lowest.max(axis=1, keepdims=True) <= first
    if not prefix_length:
        ends = mask.ends.reshape(-1, key_block)
        touched &= (first <= high) & (low < ends.max(axis=1))
        whole &= (first + key_block - 1 <= low) & (high < ends.min(axis=1))
    touched, whole = (touched.T, whole.T) if by_keys else (touched, whole)
    listed = np.stack([whole, touched & ~whole], axis=1).reshape(-1, whole.shape[1])
    return [np.append(np.nonzero(listed)[1], 0), np.concatenate([[0], listed.sum(axis=1).cumsum()])]


class BlockSparseTree:
    """Built once for a forward pass, and used by every layer with its window. The mask is padded to whole blocks.

    Nodes are numbered from the first after the prefix, so those of the prefix are negative. With `slots`, the keys
    are read in place in the KV cache.
    """

    def __init__(self, mask: TreeMask, device: torch.device, slots: Integers | None = None) -> None:
        self._mask, self._device = mask, device
        self._nodes, self._lowest, self._ends = map(self._table, (mask.nodes, mask.lowest, mask.ends))
        self._slots = None if slots is None else self._table(slots)
        self._lists: dict[tuple[int, ...], list[Tensor]] = {}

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
        grid, arguments, constants = self._by_queries("forward", shape, query, own, prefix)
        forward_kernel[grid](*arguments, self._slots, sinks, output, logsumexp, **constants)
        return output, logsumexp

    def backward(self, shape: AttentionShape, grad: Tensor, saved: tuple[Any, ...]) -> list[Tensor | None]:
        """The gradients of the sinks, the queries, the keys and values, and the prefix's keys and values."""
        output, logsumexp, sinks, query, *states = saved
        own, prefix = (states[0], states[1]), None if states[2] is None else (states[2], states[3])
        gradients, deltas = [torch.empty_like(query)], torch.empty_like(logsumexp)
        grid, arguments, constants = self._by_queries("query gradient", shape, query, own, prefix)
        query_gradient_kernel[grid](*arguments, output, logsumexp, grad, deltas, gradients[0], **constants)
        chosen = tiling("key gradient", shape.size, query)
        for is_prefix, (key, value) in enumerate([own, prefix] if prefix else [own]):
            gradients += [torch.empty_like(key), torch.empty_like(value)]
            key_gradient_kernel[key.shape[1], blocks(len(key), chosen.key_block)](
                *(query, key, value, *self._tables(chosen, is_prefix * len(key), by_keys=True)),
                *(logsumexp, grad, deltas, *gradients[-2:], len(query), len(key), is_prefix),
                **head_constants(shape) | chosen._asdict(),
            )
        grad_sinks = None if sinks is None else sink_gradient(sinks, logsumexp / LOG2_E, deltas)
        return [grad_sinks, *gradients, *([] if prefix else [None, None])]

    def _by_queries(
        self, name: Pass, shape: AttentionShape, query: Tensor, own: KeysAndValues, prefix: KeysAndValues | None
    ) -> tuple[tuple[int, int], tuple[Any, ...], dict[str, Any]]:
        chosen, prefix_length = tiling(name, shape.size, query), len(prefix[0]) if prefix else 0
        arguments = (query, *own, *(prefix or own), prefix_length, len(query), *self._tables(chosen, 0, by_keys=False))
        return (shape.heads, len(query) // chosen.query_block), arguments, head_constants(shape) | chosen._asdict()

    def _tables(self, chosen: Tiling, prefix_length: int, *, by_keys: bool) -> tuple[Tensor, ...]:
        sizes = chosen.query_block, chosen.key_block, prefix_length
        if (key := (*sizes, by_keys)) not in self._lists:
            self._lists[key] = [self._table(part) for part in block_lists(self._mask, *sizes, by_keys=by_keys)]
        return self._nodes, self._lowest, self._ends, *self._lists[key]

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
