"""Attention for decoding, which reads the KV cache in place. No shape or grid depends on a sequence's length.

Each range of keys is split among several programs, as in Flash-Decoding, and a prompt that rows share is read once
for them all, as in cascade attention. A last kernel merges the parts.
"""

import torch
from torch import Tensor
from triton import language as tl

from relax_backends.kernels.cuda.launch import MIN_DOT_SIZE, head_constants, kernel, power_of_two
from relax_backends.kernels.cuda.softmax import (
    NOTHING_SEEN,
    accumulate,
    begin,
    dot,
    load_channels,
    load_head,
    scaled,
    store_head,
)
from relax_backends.kernels.cuda.tilings import tiling
from relax_backends.kernels.shapes import AttentionShape
from relax_backends.kernels.tables import TILE_HEADER, DecodeTables, KvCache

# Several waves of programs keep a large GPU busy when the sequences' lengths are uneven.
_WANTED_PROGRAMS = 4096
_MOST_SPLITS = 16
_PROGRAMS_THAT_FILL, _LONGEST_UNSPLIT = 128, 1024
"""With so many programs before any split, a split must have more keys to be worth its share of the merge."""
_MOST_SUMS = 64 * 128
"""How many running sums a program keeps in registers."""
_HEADER = tl.constexpr(TILE_HEADER)


def store(key: Tensor, value: Tensor, cache: KvCache, layer: int, slots: Tensor) -> None:
    elements = key[0].numel()
    store_kernel[(len(key),)](key, value, cache.addresses, layer, slots, elements, power_of_two(elements))


def decode_attention(
    shape: AttentionShape, query: Tensor, cache: KvCache, layer: int, tables: DecodeTables, sinks: Tensor | None = None
) -> Tensor:
    rows, heads, size, group = len(query), shape.heads, shape.value_size, shape.heads // shape.key_heads
    splits = max(1, min(_MOST_SPLITS, _WANTED_PROGRAMS // (rows * shape.key_heads)))
    # A latent key is its value and then its rotary part, and the two are read apart.
    constants = head_constants(shape) | {"width": power_of_two(shape.size - size, MIN_DOT_SIZE)}
    tallest, chosen = max(MIN_DOT_SIZE, _MOST_SUMS // constants["value_width"]), tiling("decode", size, query)
    least = min(_LONGEST_UNSPLIT, chosen.key_block * max(1, rows * shape.key_heads // _PROGRAMS_THAT_FILL))
    parts = query.new_empty((2 * splits, rows, heads, size), dtype=torch.float32)
    logsumexps = query.new_empty((2 * splits, rows, heads), dtype=torch.float32)
    for first_part, tiles in ((0, tables.own), (splits, tables.shared[:0] if shape.window else tables.shared)):
        members = tiles.shape[1] - TILE_HEADER
        span = max(count for count in range(1, group + 1) if group % count == 0 and count * members <= tallest)
        if len(tiles):
            tile_kernel[len(tiles), heads // span, splits](
                *(query, cache.addresses, layer, tables.page_table, tables.page_table.shape[1], tiles),
                *(parts, logsumexps, first_part, rows, shape.window, least),
                **constants,
                members=members,
                span=span,
                height=power_of_two(members * span, MIN_DOT_SIZE),
                block=chosen.key_block,
                num_warps=chosen.num_warps,
                num_stages=chosen.num_stages,
            )
    output = query.new_empty((rows, heads, size))
    merge_kernel[rows, heads](
        *(parts, logsumexps, tables.own, sinks, output, splits, rows, shape.window, least),
        *(heads, size, constants["value_width"], chosen.key_block, power_of_two(2 * splits)),
        num_warps=1 if splits <= 4 else 4,
    )
    return output


@kernel()
def cached(addresses: tl.tensor, index: tl.tensor, dtype: tl.constexpr) -> tl.tensor:
    """A pointer to a tensor of a cache. The alignment must be stated, or the loads would not be vectorised."""
    return tl.multiple_of(tl.load(addresses + index).to(tl.pointer_type(dtype)), 16)


@kernel()
def _share(length: tl.tensor, splits: tl.tensor, least: tl.tensor, block: tl.constexpr) -> tl.tensor:
    """How many keys each split reads. A short range leaves its last splits with none."""
    return tl.maximum(tl.cdiv(tl.cdiv(length, splits), block) * block, least)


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
    tl.store(
        cached(addresses, 2 * layer, key.dtype.element_ty) + target, tl.load(key + source, mask=present), mask=present
    )
    tl.store(
        cached(addresses, 2 * layer + 1, value.dtype.element_ty) + target,
        tl.load(value + source, mask=present),
        mask=present,
    )


@kernel("layer", "positions", "first_part", "rows", "window", "least")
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
    window: int,
    least: int,
    heads: tl.constexpr,
    key_heads: tl.constexpr,
    size: tl.constexpr,
    width: tl.constexpr,
    value_size: tl.constexpr,
    value_width: tl.constexpr,
    scale: tl.constexpr,
    softcap: tl.constexpr,
    members: tl.constexpr,
    span: tl.constexpr,
    height: tl.constexpr,
    block: tl.constexpr,
) -> None:
    """Each program handles one split of one tile's keys, for all its rows and `span` query heads of one key head."""
    tile, split = tiles + tl.program_id(0) * (_HEADER + members), tl.program_id(2)
    slots, end = page_table + tl.load(tile).to(tl.int64) * positions, tl.load(tile + 2)
    start = tl.where(window > 0, tl.maximum(end - window, 0), tl.load(tile + 1))
    share = _share(end - start, tl.num_programs(2), least, block)
    start += split * share
    end = tl.minimum(end, start + share)
    if start >= end:
        return

    key_head = tl.program_id(1) * span // (heads // key_heads)
    member, head = tl.arange(0, height) // span, tl.program_id(1) * span + tl.arange(0, height) % span
    row = tl.load(tile + _HEADER + member, mask=member < members, other=-1)
    queries = load_channels(query, (row * heads + head) * size, row >= 0, value_size, value_width)
    if size > value_size:
        rotary = load_channels(query + value_size, (row * heads + head) * size, row >= 0, size - value_size, width)
    key, value = (
        cached(addresses, 2 * layer, query.dtype.element_ty),
        cached(addresses, 2 * layer + 1, query.dtype.element_ty),
    )
    peak, total = tl.full([height], NOTHING_SEEN, tl.float32), tl.zeros([height], tl.float32)
    summed = tl.zeros([height, value_width], tl.float32)
    for first in range(start, end, block):
        present = first + tl.arange(0, block) < end
        read = (
            tl.load(slots + first + tl.arange(0, block), mask=present, other=0).to(tl.int64) * key_heads + key_head
        ) * size
        values = load_channels(value, read, present, value_size, value_width)
        if size > value_size:
            keys = load_channels(key + value_size, read, present, size - value_size, width)
            products = dot(queries, tl.trans(values)) + dot(rotary, tl.trans(keys))
        else:
            products = dot(queries, tl.trans(load_channels(key, read, present, size, value_width)))
        scores = tl.where(present[None, :], scaled(products, scale, softcap), -float("inf"))
        peak, total, summed = accumulate(scores, values, peak, total, summed)
    part_row = (first_part + split) * rows + row
    store_head(parts, part_row, row >= 0, head, summed / total[:, None], heads, value_size, value_width)
    tl.store(logsumexps + part_row * heads + head, peak + tl.log2(total), mask=row >= 0)


@kernel("splits", "rows", "window", "least")
def merge_kernel(
    parts: tl.tensor,
    logsumexps: tl.tensor,
    own: tl.tensor,
    sinks: tl.tensor,
    output: tl.tensor,
    splits: int,
    rows: int,
    window: int,
    least: int,
    heads: tl.constexpr,
    size: tl.constexpr,
    width: tl.constexpr,
    block: tl.constexpr,
    most_parts: tl.constexpr,
) -> None:
    row, head = tl.program_id(0), tl.program_id(1)
    part, channels = tl.arange(0, most_parts), tl.arange(0, width)
    start, end = tl.load(own + row * (_HEADER + 1) + 1), tl.load(own + row * (_HEADER + 1) + 2)
    alone, shared = tl.where(window > 0, tl.minimum(end, window), end - start), tl.where(window > 0, 0, start)
    length = tl.where(part < splits, alone, shared)
    written = (part < 2 * splits) & (part % splits * _share(length, splits, least, block) < length)
    logs = tl.load(logsumexps + (part * rows + row) * heads + head, mask=written, other=-float("inf"))
    sink, _ = begin(sinks, head + tl.zeros([1], tl.int32))
    peak = tl.maximum(sink, tl.max(logs, 0))
    weights = tl.exp2(logs - peak)
    outputs = load_head(parts, part * rows + row, written, head, heads, size, width)
    merged = tl.sum(outputs * weights[:, None], 0) / (tl.sum(weights, 0) + tl.exp2(sink - peak))
    tl.store(output + (row * heads + head) * size + channels, merged.to(output.dtype.element_ty), mask=channels < size)
