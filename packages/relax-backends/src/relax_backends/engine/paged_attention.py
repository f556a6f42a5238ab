"""A Triton kernel for paged attention in decoding, which reads keys and values in place in the KV cache."""

from typing import Any

import torch
import triton
from torch import Tensor
from triton import language as tl

_MIN_DOT_SIZE = 16  # tl.dot takes no smaller dimension.
_BLOCK_SLOTS = 64


def paged_attention(query: Tensor, cache: Tensor, table: Tensor, table_rows: Tensor, lengths: Tensor) -> Tensor:
    """[rows, heads, head size], for a `query` of that shape and a `cache` of [2, key heads, slots, head size].

    Row i attends to the slots `table[table_rows[i], :lengths[i]]`. No shape depends on the lengths.
    """
    (rows, heads, size), (_, key_heads, slots, _) = query.shape, cache.shape
    query = query.contiguous()
    output = torch.empty_like(query)
    launch: Any = attend_kernel
    launch[rows, key_heads](
        query, cache, table, table_rows, lengths, output, slots, table.shape[1], **sizes(heads, key_heads, size)
    )
    return output


def sizes(heads: int, key_heads: int, size: int) -> dict[str, float]:
    """The constants that the kernel is compiled for."""
    group = heads // key_heads
    return {
        "key_heads": key_heads,
        "group": group,
        "size": size,
        "scale": size**-0.5,
        "padded_group": max(_MIN_DOT_SIZE, triton.next_power_of_2(group)),
        "padded_size": max(_MIN_DOT_SIZE, triton.next_power_of_2(size)),
        "block": _BLOCK_SLOTS,
    }


@triton.jit  # type: ignore[untyped-decorator]
def attend_kernel(
    query: tl.tensor,
    cache: tl.tensor,
    table: tl.tensor,
    table_rows: tl.tensor,
    lengths: tl.tensor,
    output: tl.tensor,
    slots: int,
    table_width: int,
    key_heads: tl.constexpr,
    group: tl.constexpr,
    size: tl.constexpr,
    scale: tl.constexpr,
    padded_group: tl.constexpr,
    padded_size: tl.constexpr,
    block: tl.constexpr,
) -> None:
    """Each program handles one row and one key head, with an online softmax over blocks of slots."""
    row, key_head = tl.program_id(0), tl.program_id(1).to(tl.int64)
    group_heads, channels = tl.arange(0, padded_group)[:, None], tl.arange(0, padded_size)[None, :]
    offsets = ((row * key_heads + key_head) * group + group_heads) * size + channels
    real = (group_heads < group) & (channels < size)
    queries = tl.load(query + offsets, mask=real, other=0.0)
    row_slots, length = table + tl.load(table_rows + row) * table_width, tl.load(lengths + row)

    running_max = tl.full([padded_group], -float("inf"), tl.float32)
    denominator = tl.zeros([padded_group], tl.float32)
    numerator = tl.zeros([padded_group, padded_size], tl.float32)
    start = 0
    while start < length:
        positions = start + tl.arange(0, block)
        slot = tl.load(row_slots + positions, mask=positions < length, other=0)[:, None]
        present = (positions < length)[:, None] & (channels < size)
        keys = tl.load(cache + (key_head * slots + slot) * size + channels, mask=present, other=0.0)
        values = tl.load(cache + ((key_heads + key_head) * slots + slot) * size + channels, mask=present, other=0.0)
        scores = tl.dot(queries, tl.trans(keys), input_precision="ieee") * scale
        scores = tl.where((positions < length)[None, :], scores, -float("inf"))
        new_max = tl.maximum(running_max, tl.max(scores, 1))
        weights, rescale = tl.exp(scores - new_max[:, None]), tl.exp(running_max - new_max)
        denominator = denominator * rescale + tl.sum(weights, 1)
        numerator = numerator * rescale[:, None] + tl.dot(weights.to(values.dtype), values, input_precision="ieee")
        running_max = new_max
        start += block
    tl.store(output + offsets, (numerator / denominator[:, None]).to(queries.dtype), mask=real)
