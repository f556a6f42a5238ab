"""Attention for decoding, which reads the KV cache in place. No shape or grid depends on a sequence's length.

Each range of keys is split among several programs, as in Flash-Decoding, and a prompt that rows share is read once
for them all, as in cascade attention. A last kernel merges the parts.
"""

import torch
from torch import Tensor
from triton import language as tl

from relax_backends.kernels.cuda.launch import MIN_DOT_SIZE, head_constants, kernel, key_block, power_of_two
from relax_backends.kernels.cuda.softmax import NOTHING_SEEN, accumulate, dot, load_head, log2_scale, store_head
from relax_backends.kernels.tables import TILE_HEADER, DecodeTables, KvCache

# Several waves of programs keep a large GPU busy when the sequences' lengths are uneven.
_WANTED_PROGRAMS = 8192
_MOST_SPLITS = 16
_HEADER = tl.constexpr(TILE_HEADER)


def store(key: Tensor, value: Tensor, cache: KvCache, layer: int, slots: Tensor) -> None:
    elements = key[0].numel()
    store_kernel[(len(key),)](key, value, cache.addresses, layer, slots, elements, power_of_two(elements))


def decode_attention(query: Tensor, cache: KvCache, layer: int, tables: DecodeTables) -> Tensor:
    rows, heads, size = query.shape
    splits = max(1, min(_MOST_SPLITS, _WANTED_PROGRAMS // (rows * cache.heads)))
    constants = head_constants(heads, cache.heads, size)
    parts = query.new_empty((2 * splits, rows, heads, size), dtype=torch.float32)
    logsumexps = query.new_empty((2 * splits, rows, heads), dtype=torch.float32)
    for first_part, tiles in ((0, tables.own), (splits, tables.shared)):
        members = tiles.shape[1] - TILE_HEADER
        if len(tiles):
            tile_kernel[len(tiles), cache.heads, splits](
                *(query, cache.addresses, layer, tables.page_table, tables.page_table.shape[1], tiles),
                *(parts, logsumexps, first_part, rows),
                **constants,
                members=members,
                height=power_of_two(members * heads // cache.heads, MIN_DOT_SIZE),
                block=key_block(size, query.itemsize),
                num_warps=4,
                num_stages=3,
            )
    output = torch.empty_like(query)
    merge_kernel[rows, heads](
        parts, logsumexps, tables.own, output, splits, rows, heads, size, constants["width"], 2 * _MOST_SPLITS
    )
    return output


@kernel()
def _cached(addresses: tl.tensor, index: tl.tensor, like: tl.tensor) -> tl.tensor:
    """A pointer to a layer's keys or values. The alignment must be stated, or the loads would not be vectorised."""
    return tl.multiple_of(tl.load(addresses + index).to(tl.pointer_type(like.dtype.element_ty)), 16)


@kernel("layer")
def store_kernel(
    key: tl.tensor,
    value: tl.tensor,
    addresses: tl.tensor,
    layer: int,
    slots: tl.tensor,
    elements: tl.constexpr,
    width: tl.constexpr,
) -> None:
    row, within = tl.program_id(0).to(tl.int64), tl.arange(0, width)
    source, target, present = row * elements + within, tl.load(slots + row) * elements + within, within < elements
    tl.store(_cached(addresses, 2 * layer, key) + target, tl.load(key + source, mask=present), mask=present)
    tl.store(_cached(addresses, 2 * layer + 1, value) + target, tl.load(value + source, mask=present), mask=present)


@kernel("layer", "positions", "first_part", "rows")
def tile_kernel(
    query: tl.tensor,
    addresses: tl.tensor,
    layer: int,
    page_table: tl.tensor,
    positions: int,
    tiles: tl.tensor,
    parts: tl.tensor,
    logsumexps: tl.tensor,
    first_part: int,
    rows: int,
    heads: tl.constexpr,
    key_heads: tl.constexpr,
    size: tl.constexpr,
    width: tl.constexpr,
    members: tl.constexpr,
    height: tl.constexpr,
    block: tl.constexpr,
) -> None:
    """Each program handles one split of one tile's keys, for all its rows and the query heads of one key head."""
    tile, key_head, split = tiles + tl.program_id(0) * (_HEADER + members), tl.program_id(1), tl.program_id(2)
    slots, start, end = page_table + tl.load(tile).to(tl.int64) * positions, tl.load(tile + 1), tl.load(tile + 2)
    share = tl.cdiv(tl.cdiv(end - start, tl.num_programs(2)), block) * block
    start += split * share
    end = tl.minimum(end, start + share)

    group: tl.constexpr = heads // key_heads
    member, head = tl.arange(0, height) // group, key_head * group + tl.arange(0, height) % group
    row = tl.load(tile + _HEADER + member, mask=member < members, other=-1)
    queries = load_head(query, row, row >= 0, head, heads, size, width)
    key, value = _cached(addresses, 2 * layer, query), _cached(addresses, 2 * layer + 1, query)
    peak, total = tl.full([height], NOTHING_SEEN, tl.float32), tl.zeros([height], tl.float32)
    summed = tl.zeros([height, width], tl.float32)
    for first in range(start, end, block):
        present = first + tl.arange(0, block) < end
        read = tl.load(slots + first + tl.arange(0, block), mask=present, other=0)
        keys = load_head(key, read, present, key_head, key_heads, size, width)
        values = load_head(value, read, present, key_head, key_heads, size, width)
        scores = tl.where(present[None, :], dot(queries, tl.trans(keys)) * log2_scale(size), -float("inf"))
        peak, total, summed = accumulate(scores, values, peak, total, summed)
    # The largest weight is 1, so only an empty split has a smaller total. Its log-sum-exp then stays at the floor.
    total = tl.where(total < 1, 1.0, total)
    part_row = (first_part + split) * rows + row
    store_head(parts, part_row, row >= 0, head, summed / total[:, None], heads, size, width)
    tl.store(logsumexps + part_row * heads + head, peak + tl.log2(total), mask=row >= 0)


@kernel("splits", "rows")
def merge_kernel(
    parts: tl.tensor,
    logsumexps: tl.tensor,
    own: tl.tensor,
    output: tl.tensor,
    splits: int,
    rows: int,
    heads: tl.constexpr,
    size: tl.constexpr,
    width: tl.constexpr,
    most_parts: tl.constexpr,
) -> None:
    row, head = tl.program_id(0), tl.program_id(1)
    part, channels = tl.arange(0, most_parts), tl.arange(0, width)
    written = part < tl.where(tl.load(own + row * (_HEADER + 1) + 1) > 0, 2 * splits, splits)
    logs = tl.load(logsumexps + (part * rows + row) * heads + head, mask=written, other=-float("inf"))
    weights = tl.exp2(logs - tl.max(logs, 0))
    outputs = load_head(parts, part * rows + row, written, head, heads, size, width)
    merged = tl.sum(outputs * weights[:, None], 0) / tl.sum(weights, 0)
    tl.store(output + (row * heads + head) * size + channels, merged.to(output.dtype.element_ty), mask=channels < size)
