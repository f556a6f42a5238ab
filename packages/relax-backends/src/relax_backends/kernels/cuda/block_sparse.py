"""Launches the tree attention kernels, with the lists of the blocks that they must not skip."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from relax_backends.kernels.cuda.block_lists import block_lists, in_pieces
from relax_backends.kernels.cuda.launch import LOG2_E, blocks, head_constants
from relax_backends.kernels.cuda.tilings import Pass, tiling
from relax_backends.kernels.cuda.tree_attention import (
    forward_kernel,
    key_gradient_kernel,
    query_gradient_kernel,
    sum_pieces_kernel,
)
from relax_backends.kernels.reference import sink_gradient
from relax_backends.kernels.shapes import AttentionShape
from relax_backends.kernels.tables import KeysAndValues, to_device
from relax_backends.model.prefix_tree import TreeMask
from relax_core import Integers

_SUMMED_AT_ONCE = 1024


class BlockSparseTree:
    """Built once for a forward pass, and used by every layer with its window. The mask is padded to whole blocks.

    Nodes are numbered from the first after the prefix, so those of the prefix are negative. With `slots`, the keys
    are read in place in the KV cache.
    """

    def __init__(self, mask: TreeMask, device: torch.device, slots: Integers | None = None) -> None:
        self._mask, self._device = mask, device
        self._tree = list(map(self._table, (mask.nodes, mask.lowest, mask.ends)))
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
        for is_prefix, (key, value) in enumerate([own, prefix] if prefix else [own]):
            gradients += self._key_gradients(shape, (query, key, value), (logsumexp, grad, deltas), is_prefix)
        grad_sinks = None if sinks is None else sink_gradient(sinks, logsumexp / LOG2_E, deltas)
        return [grad_sinks, *gradients, *([] if prefix else [None, None])]

    def _by_queries(
        self, name: Pass, shape: AttentionShape, query: Tensor, own: KeysAndValues, prefix: KeysAndValues | None
    ) -> tuple[tuple[int, int], tuple[Any, ...], dict[str, Any]]:
        chosen, prefix_length = tiling(name, shape.size, query), len(prefix[0]) if prefix else 0
        if (sizes := chosen[:2]) not in self._lists:
            self._lists[sizes] = list(map(self._table, block_lists(self._mask, *sizes, 0, by_keys=False)))
        arguments = (query, *own, *(prefix or own), prefix_length, len(query), *self._tree, *self._lists[sizes])
        return (shape.heads, len(query) // chosen.query_block), arguments, head_constants(shape) | chosen._asdict()

    def _key_gradients(
        self, shape: AttentionShape, states: Sequence[Tensor], by_query: Sequence[Tensor], is_prefix: int
    ) -> list[Tensor]:
        """Each piece writes a block of its own, and these are then summed in a fixed order."""
        (query, key, _), chosen = states, tiling("key gradient", shape.size, states[0])
        sizes = chosen.query_block, chosen.key_block, is_prefix * len(key)
        if (name := (*sizes, shape.key_heads)) not in self._lists:
            listed, offsets = block_lists(self._mask, *sizes, by_keys=True)
            self._lists[name] = list(map(self._table, (listed, *in_pieces(offsets, shape.key_heads))))
        *tables, further = self._lists[name]
        gradients = [part.new_empty((len(tables[1]) * chosen.key_block, *part.shape[1:])) for part in states[1:]]
        key_gradient_kernel[shape.key_heads, len(tables[1])](
            *(*states, *self._tree, *tables, *by_query, *gradients, len(query), len(key), is_prefix),
            **head_constants(shape) | chosen._asdict(),
        )
        for gradient in gradients:
            elements = chosen.key_block * gradient[0].numel()
            # It is launched even with nothing to sum, so that it is compiled in the first step.
            grid = max(1, len(further)), blocks(elements, _SUMMED_AT_ONCE)
            sum_pieces_kernel[grid](gradient, further, len(further), elements, _SUMMED_AT_ONCE)
        return [gradient[: len(key)] for gradient in gradients]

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
