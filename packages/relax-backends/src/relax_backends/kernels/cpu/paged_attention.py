"""Attention for decoding, which reads the KV cache in place, and a prompt once for all the rows that share it."""

from collections.abc import Callable
from functools import cache

import numpy as np
from numba import prange

from relax_backends.kernels.cpu.jit import Array, exp, f32, helper, kernel, maximum
from relax_backends.kernels.tables import TILE_HEADER

_BLOCK = 32
"""How many keys are read at once, for all of a tile's queries. They fit in the first-level cache."""


@helper
def _attend_to_block(
    query: Array, keys: Array, values: Array, slots: Array, head: int, size: int, weights: Array, state: Array
) -> None:
    """One step of the online softmax. `state` holds the weighted sum, then the maximum and the sum of weights."""
    for index in range(len(slots)):
        slot, product = np.uint32(slots[index]), f32(0)
        for channel in range(size):
            product += query[channel] * keys[slot, head, channel]
        weights[index] = product * f32(size**-0.5)
    top = max(state[size], maximum(weights[: len(slots)]))
    rescale, total = exp(state[size] - top), f32(0)
    for index in range(len(slots)):
        weights[index] = exp(weights[index] - top)
        total += weights[index]
    state[size], state[size + 1] = top, state[size + 1] * rescale + total
    for channel in range(size):
        state[channel] *= rescale
    # Four keys at a time, so that the sums are read and written a quarter as often.
    whole = len(slots) // 4 * 4
    for index in range(0, whole, 4):
        a, b, c, d = (
            values[slots[index], head],
            values[slots[index + 1], head],
            values[slots[index + 2], head],
            values[slots[index + 3], head],
        )
        on_a, on_b, on_c, on_d = weights[index], weights[index + 1], weights[index + 2], weights[index + 3]
        for channel in range(size):
            state[channel] += on_a * a[channel] + on_b * b[channel] + on_c * c[channel] + on_d * d[channel]
    for index in range(whole, len(slots)):
        a, on_a = values[slots[index], head], weights[index]
        for channel in range(size):
            state[channel] += on_a * a[channel]


@cache
def attend_to_tiles(size: int) -> Callable[..., None]:
    """A kernel that adds the tiles' keys to the softmax `states` of their rows. The head size is compiled in."""

    def attend(query: Array, keys: Array, values: Array, page_table: Array, tiles: Array, states: Array) -> None:
        key_heads = keys.shape[1]
        group = query.shape[1] // key_heads
        for job in prange(len(tiles) * key_heads):
            # Neighbouring jobs are different tiles, so that each thread gets long and short ones alike.
            tile, key_head = tiles[np.int64(job) % len(tiles)], np.int64(job) // len(tiles)
            weights = np.empty(_BLOCK, np.float32)
            for start in range(tile[1], tile[2], _BLOCK):
                slots = page_table[tile[0], start : min(start + _BLOCK, tile[2])]
                for row in tile[TILE_HEADER:]:
                    if row >= 0:
                        for head in range(key_head * group, (key_head + 1) * group):
                            _attend_to_block(
                                query[row, head], keys, values, slots, key_head, size, weights, states[row, head]
                            )

    return kernel(attend)
