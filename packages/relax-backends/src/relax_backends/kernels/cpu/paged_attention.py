"""Attention for decoding, which reads the KV cache in place, and a prompt once for all the rows that share it.

A row's softmax state for one head is the weighted sum of values, then the largest score and the sum of weights.
"""

from collections.abc import Callable
from functools import cache
from typing import Any

import numpy as np
from numba import prange

from relax_backends.kernels.cpu.arithmetic import address, capped, exp, maximum
from relax_backends.kernels.cpu.jit import Array, f32, helper, kernel
from relax_backends.kernels.cpu.vectors import dot, floats_at, multiply_add, prefetch
from relax_backends.kernels.tables import TILE_HEADER

_BLOCK = 32
"""How many keys are read at once, for all of a tile's queries. They fit in the first-level cache."""


@helper
def _address(states: Array, row: int, head: int) -> Any:
    return address(states, row) + head * states.strides[1]


@helper
def _fetch_ahead(first: int, offsets: Array, index: int, share: tuple[int, int], size: int) -> None:
    """Slots are scattered, so the CPU cannot foresee the next block's. Each head asks for a share of them."""
    for ahead in range(_BLOCK + index + share[0], _BLOCK + index + 4, share[1]):
        for line in range(0, 4 * size, 64):
            prefetch(first + offsets[ahead] + line)


@helper
def _attend_to_block(
    query: int, keys: int, values: int, offsets: Array, count: int, share: Any, shape: Any, weights: Array, state: Any
) -> None:
    """One step of the online softmax, over `count` keys and values that are `offsets` bytes past the first."""
    size, value_size, scale, softcap = shape
    for index in range(0, _BLOCK, 4):
        _fetch_ahead(keys, offsets, index, share, size)
        on_a, on_b = dot(query, keys + offsets[index], size), dot(query, keys + offsets[index + 1], size)
        on_c, on_d = dot(query, keys + offsets[index + 2], size), dot(query, keys + offsets[index + 3], size)
        weights[index], weights[index + 1], weights[index + 2], weights[index + 3] = on_a, on_b, on_c, on_d
    if softcap:
        for index in range(_BLOCK):
            weights[index] = capped(weights[index] * scale, softcap)
        scale = f32(1)
    for index in range(_BLOCK):
        weights[index] = weights[index] * scale if index < count else f32(-np.inf)
    top = max(state[value_size], maximum(weights))
    rescale, total = exp(state[value_size] - top), f32(0)
    for index in range(_BLOCK):
        weights[index] = exp(weights[index] - top)
    for index in range(0, _BLOCK, 4):
        total += (weights[index] + weights[index + 1]) + (weights[index + 2] + weights[index + 3])
    state[value_size], state[value_size + 1] = top, state[value_size + 1] * rescale + total
    for index in range(0, _BLOCK, 4):
        _fetch_ahead(values, offsets, index, share, value_size)
        a, b = floats_at(values + offsets[index]), floats_at(values + offsets[index + 1])
        c, d = floats_at(values + offsets[index + 2]), floats_at(values + offsets[index + 3])
        on_a, on_b, on_c, on_d = weights[index], weights[index + 1], weights[index + 2], weights[index + 3]
        for channel in range(value_size):
            added = multiply_add(on_c, c[channel], multiply_add(on_b, b[channel], on_a * a[channel]))
            state[channel] = multiply_add(state[channel], rescale, multiply_add(on_d, d[channel], added))
        rescale = f32(1)


@helper
def _attend_to_tile(
    query: Array,
    keys: Array,
    values: Array,
    slots: Array,
    rows: Array,
    heads: range,
    size: int,
    value_size: int,
    scaling: Any,
    states: Array,
) -> None:
    group, shape = query.shape[1] // keys.shape[1], (size, value_size, scaling[0], scaling[1])
    weights, offsets = np.empty(_BLOCK, np.float32), np.empty(2 * _BLOCK, np.int64)
    for start in range(0, len(slots), _BLOCK):
        # The last block is filled up with its last key.
        for index in range(2 * _BLOCK):
            offsets[index] = slots[min(start + index, len(slots) - 1)] * keys.strides[0]
        for head in heads:
            first_key, first_value = _address(keys, 0, head // group), _address(values, 0, head // group)
            for row in rows:
                if row >= 0:
                    own, state = _address(query, row, head), floats_at(_address(states, row, head))
                    count, share = len(slots) - start, (head % group if row == rows[0] else 4, group)
                    _attend_to_block(own, first_key, first_value, offsets, count, share, shape, weights, state)


@cache
def attend_to_tiles(size: int, value_size: int) -> Callable[..., None]:
    """A kernel that adds the tiles' keys to the `states` of their rows, with each tile's heads in `parts` jobs."""

    def attend(
        query: Array,
        keys: Array,
        values: Array,
        page_table: Array,
        tiles: Array,
        parts: int,
        window: int,
        scale: float,
        softcap: float,
        states: Array,
    ) -> None:
        share = query.shape[1] // parts
        # Neighbouring jobs are different tiles, so that each thread gets long and short ones alike.
        for job in prange(len(tiles) * parts):
            tile, first = tiles[np.int64(job) % len(tiles)], np.int64(job) // len(tiles) * share
            slots = page_table[tile[0], max(0, tile[2] - window) if window else tile[1] : tile[2]]
            rows, heads = tile[TILE_HEADER:], range(first, first + share)
            # numba would hoist a tuple of the sizes out of the loop, and they would no longer be constants.
            _attend_to_tile(
                query, keys, values, slots, rows, heads, size, value_size, (f32(scale), f32(softcap)), states
            )

    return kernel(attend)
