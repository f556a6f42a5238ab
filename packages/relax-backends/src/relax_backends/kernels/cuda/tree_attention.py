"""FlashAttention (Dao et al., 2022) over a prefix tree. It skips blocks that hold no ancestor, and copies no keys.

Keys have up to two parts. Those of a prefix are visible to every query. Key k of the tree is visible to the query of
node n if k <= n < ends[k].
"""

from typing import Any

import numpy as np
import torch
from torch import Tensor
from triton import language as tl

from relax_backends.kernels.cuda.launch import blocks, head_constants, kernel, key_block
from relax_backends.kernels.cuda.softmax import NOTHING_SEEN, accumulate, dot, load_head, log2_scale, store_head
from relax_backends.kernels.tables import KeysAndValues, to_device
from relax_core import Integers

_LAUNCH = {"num_warps": 4, "num_stages": 2}


def block_lists(nodes: Integers, ends: Integers, block: int) -> tuple[Integers, Integers]:
    """The key blocks that each block of queries reads, as a flat list and the offsets into it.

    Query block b sees the whole of those from offset 2b to 2b + 1, and a part of those from 2b + 1 to 2b + 2.
    """
    queries, ends = nodes.reshape(-1, block), ends.reshape(-1, block)
    low, high, key_low = queries[:, :1], queries[:, -1:], np.arange(len(ends)) * block
    touched = (key_low <= high) & (low < ends.max(axis=1))
    whole = (key_low + block - 1 <= low) & (high < ends.min(axis=1))
    listed = np.stack([whole, touched & ~whole], axis=1).reshape(-1, len(ends))
    return np.nonzero(listed)[1], np.concatenate([[0], listed.sum(axis=1).cumsum()])


class BlockSparseTree:
    """Built once for a forward pass and used by every layer. `nodes` and `ends` are padded to whole blocks.

    With `slots`, the tree's keys are read in place in the KV cache.
    """

    def __init__(self, nodes: Integers, ends: Integers, device: torch.device, slots: Integers | None = None) -> None:
        self._on_host, self._device = (nodes, ends), device
        self._nodes, self._ends = self._table(nodes), self._table(ends)
        self._slots = None if slots is None else self._table(slots)
        self._lists: dict[int, list[Tensor]] = {}

    def __call__(self, query: Tensor, key: Tensor, value: Tensor, prefix: KeysAndValues | None = None) -> Tensor:
        apply: Any = _Attention.apply
        output: Tensor = apply(self, query, key, value, *(prefix or (None, None)))
        return output

    def forward(self, query: Tensor, own: KeysAndValues, prefix: KeysAndValues | None) -> tuple[Tensor, Tensor]:
        """The output, and each query's log-sum-exp as [heads, queries]."""
        output, logsumexp = torch.empty_like(query), query.new_empty(query.shape[1::-1], dtype=torch.float32)
        grid, arguments, constants = self._by_queries(query, own, prefix)
        forward_kernel[grid](*arguments, self._slots, output, logsumexp, **constants)
        return output, logsumexp

    def backward(
        self,
        grad: Tensor,
        query: Tensor,
        own: KeysAndValues,
        prefix: KeysAndValues | None,
        output: Tensor,
        logsumexp: Tensor,
    ) -> list[Tensor]:
        """The gradients of the queries, the keys and values, and any prefix's keys and values."""
        gradients, delta = [torch.empty_like(query)], torch.empty_like(logsumexp)
        grid, arguments, constants = self._by_queries(query, own, prefix)
        query_gradient_kernel[grid](*arguments, output, logsumexp, grad, delta, gradients[0], **constants)
        for is_prefix, (key, value) in enumerate([own, prefix] if prefix else [own]):
            gradients += [torch.empty_like(key), torch.empty_like(value)]
            key_gradient_kernel[blocks(len(key), constants["block"]), key.shape[1]](
                *(query, key, value, self._ends, logsumexp, grad, delta, *gradients[-2:]),
                *(len(query), len(key), is_prefix),
                **constants,
                query_block=min(32, constants["block"]),  # A larger block would not fit in the registers.
            )
        return gradients

    def _by_queries(
        self, query: Tensor, own: KeysAndValues, prefix: KeysAndValues | None
    ) -> tuple[tuple[int, int], tuple[Any, ...], dict[str, Any]]:
        rows, heads, size = query.shape
        block = key_block(size, query.itemsize)
        if block not in self._lists:
            self._lists[block] = [self._table(part) for part in block_lists(*self._on_host, block)]
        tables = (self._nodes, self._ends, *self._lists[block])
        arguments = (query, *own, *(prefix or own), len(prefix[0]) if prefix else 0, rows, *tables)
        constants = head_constants(heads, own[0].shape[1], size) | {"block": block} | _LAUNCH
        return (rows // block, heads), arguments, constants

    def _table(self, values: Integers) -> Tensor:
        return to_device(values.astype(np.int32), self._device)


class _Attention(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, tree: BlockSparseTree, query: Tensor, key: Tensor, value: Tensor, *prefix: Any) -> Tensor:
        output, logsumexp = tree.forward(query, (key, value), None if prefix[0] is None else prefix)
        ctx.tree = tree
        ctx.save_for_backward(query, key, value, output, logsumexp, *prefix)
        return output

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor | None, ...]:
        query, key, value, output, logsumexp, *saved = ctx.saved_tensors
        prefix = None if saved[0] is None else tuple(saved)
        found = ctx.tree.backward(gradients[0].contiguous(), query, (key, value), prefix, output, logsumexp)
        return None, *found, *([] if prefix else [None, None])


@kernel("prefix_length", "rows")
def forward_kernel(
    query: tl.tensor,
    key: tl.tensor,
    value: tl.tensor,
    prefix_key: tl.tensor,
    prefix_value: tl.tensor,
    prefix_length: int,
    rows: int,
    nodes: tl.tensor,
    ends: tl.tensor,
    listed: tl.tensor,
    offsets: tl.tensor,
    slots: tl.tensor,
    output: tl.tensor,
    logsumexp: tl.tensor,
    heads: tl.constexpr,
    key_heads: tl.constexpr,
    size: tl.constexpr,
    width: tl.constexpr,
    block: tl.constexpr,
) -> None:
    """Each program handles one block of queries and one head."""
    index, head = tl.program_id(0), tl.program_id(1)
    key_head, within, everyone = head // (heads // key_heads), tl.arange(0, block), tl.full([block], 1, tl.int1)
    own = index * block + within
    queries, node = load_head(query, own, everyone, head, heads, size, width), tl.load(nodes + own)[:, None]
    peak, total = tl.full([block], NOTHING_SEEN, tl.float32), tl.zeros([block], tl.float32)
    summed = tl.zeros([block, width], tl.float32)
    if slots is None:
        for start in range(0, prefix_length, block):
            present = start + within < prefix_length
            keys = load_head(prefix_key, start + within, present, key_head, key_heads, size, width)
            values = load_head(prefix_value, start + within, present, key_head, key_heads, size, width)
            scores = tl.where(present[None, :], dot(queries, tl.trans(keys)) * log2_scale(size), -float("inf"))
            peak, total, summed = accumulate(scores, values, peak, total, summed)
    for masked in tl.static_range(2):
        for entry in range(tl.load(offsets + 2 * index + masked), tl.load(offsets + 2 * index + masked + 1)):
            seen = tl.load(listed + entry) * block + within
            read = seen
            if slots is not None:
                read = tl.load(slots + seen)
            keys = load_head(key, read, everyone, key_head, key_heads, size, width)
            values = load_head(value, read, everyone, key_head, key_heads, size, width)
            scores = dot(queries, tl.trans(keys)) * log2_scale(size)
            if masked:
                visible = (seen[None, :] <= node) & (node < tl.load(ends + seen)[None, :])
                scores = tl.where(visible, scores, -float("inf"))
            peak, total, summed = accumulate(scores, values, peak, total, summed)
    store_head(output, own, everyone, head, summed / total[:, None], heads, size, width)
    tl.store(logsumexp + head * rows + own, peak + tl.log2(total))


@kernel("prefix_length", "rows")
def query_gradient_kernel(
    query: tl.tensor,
    key: tl.tensor,
    value: tl.tensor,
    prefix_key: tl.tensor,
    prefix_value: tl.tensor,
    prefix_length: int,
    rows: int,
    nodes: tl.tensor,
    ends: tl.tensor,
    listed: tl.tensor,
    offsets: tl.tensor,
    output: tl.tensor,
    logsumexp: tl.tensor,
    grad_output: tl.tensor,
    delta: tl.tensor,
    grad_query: tl.tensor,
    heads: tl.constexpr,
    key_heads: tl.constexpr,
    size: tl.constexpr,
    width: tl.constexpr,
    block: tl.constexpr,
) -> None:
    """Walks the blocks as `forward_kernel` does. It also writes `delta`: each output times its gradient."""
    index, head = tl.program_id(0), tl.program_id(1)
    key_head, within, everyone = head // (heads // key_heads), tl.arange(0, block), tl.full([block], 1, tl.int1)
    own = index * block + within
    queries, node = load_head(query, own, everyone, head, heads, size, width), tl.load(nodes + own)[:, None]
    grads = load_head(grad_output, own, everyone, head, heads, size, width)
    deltas = tl.sum(load_head(output, own, everyone, head, heads, size, width).to(tl.float32) * grads, 1)
    tl.store(delta + head * rows + own, deltas)
    normalizer = tl.load(logsumexp + head * rows + own)[:, None]
    summed = tl.zeros([block, width], tl.float32)
    for start in range(0, prefix_length, block):
        present = start + within < prefix_length
        keys = load_head(prefix_key, start + within, present, key_head, key_heads, size, width)
        values = load_head(prefix_value, start + within, present, key_head, key_heads, size, width)
        weights = tl.where(present[None, :], tl.exp2(dot(queries, tl.trans(keys)) * log2_scale(size) - normalizer), 0)
        summed += dot(weights * (dot(grads, tl.trans(values)) - deltas[:, None]), keys)
    for masked in tl.static_range(2):
        for entry in range(tl.load(offsets + 2 * index + masked), tl.load(offsets + 2 * index + masked + 1)):
            seen = tl.load(listed + entry) * block + within
            keys = load_head(key, seen, everyone, key_head, key_heads, size, width)
            values = load_head(value, seen, everyone, key_head, key_heads, size, width)
            weights = tl.exp2(dot(queries, tl.trans(keys)) * log2_scale(size) - normalizer)
            if masked:
                weights = tl.where((seen[None, :] <= node) & (node < tl.load(ends + seen)[None, :]), weights, 0)
            summed += dot(weights * (dot(grads, tl.trans(values)) - deltas[:, None]), keys)
    store_head(grad_query, own, everyone, head, summed * size**-0.5, heads, size, width)


@kernel("rows", "key_count", "is_prefix")
def key_gradient_kernel(
    query: tl.tensor,
    key: tl.tensor,
    value: tl.tensor,
    ends: tl.tensor,
    logsumexp: tl.tensor,
    grad_output: tl.tensor,
    delta: tl.tensor,
    grad_key: tl.tensor,
    grad_value: tl.tensor,
    rows: int,
    key_count: int,
    is_prefix: int,
    heads: tl.constexpr,
    key_heads: tl.constexpr,
    size: tl.constexpr,
    width: tl.constexpr,
    block: tl.constexpr,
    query_block: tl.constexpr,
) -> None:
    """Each program handles one block of keys and one key head. A key's descendants are consecutive rows."""
    own, key_head = tl.program_id(0) * block + tl.arange(0, block), tl.program_id(1)
    present, everyone = own < key_count, tl.full([query_block], 1, tl.int1)
    keys = load_head(key, own, present, key_head, key_heads, size, width)
    values = load_head(value, own, present, key_head, key_heads, size, width)
    first = tl.where(is_prefix != 0, 0, own)
    end = tl.where(present, tl.load(ends + own, mask=present & (is_prefix == 0), other=rows), 0)
    key_sum, value_sum = tl.zeros([block, width], tl.float32), tl.zeros([block, width], tl.float32)
    for member in range(heads // key_heads):
        head = key_head * (heads // key_heads) + member
        for start in range(tl.min(first, 0), tl.max(end, 0), query_block):
            seeing = start + tl.arange(0, query_block)
            queries = load_head(query, seeing, everyone, head, heads, size, width)
            grads = load_head(grad_output, seeing, everyone, head, heads, size, width)
            normalizer = tl.load(logsumexp + head * rows + seeing)[None, :]
            weights = tl.exp2(dot(keys, tl.trans(queries)) * log2_scale(size) - normalizer)
            weights = tl.where((first[:, None] <= seeing[None, :]) & (seeing[None, :] < end[:, None]), weights, 0)
            value_sum += dot(weights, grads)
            deltas = tl.load(delta + head * rows + seeing)[None, :]
            key_sum += dot(weights * (dot(values, tl.trans(grads)) - deltas), queries)
    store_head(grad_key, own, present, key_head, key_sum * size**-0.5, key_heads, size, width)
    store_head(grad_value, own, present, key_head, value_sum, key_heads, size, width)
