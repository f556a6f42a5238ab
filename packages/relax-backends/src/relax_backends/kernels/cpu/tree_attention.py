"""FlashAttention (Dao, 2023) over a prefix tree, with no masks in memory.

Scores are [keys, queries], so that the softmax runs down the columns, on whole vectors. `states` are the queries,
the keys and values, and a prefix's keys and values. `tables` are the fields of a `TreeMask`, and then each node's
source: its row in the keys, or -1 minus its row in the prefix's. `scaling` is the scale and the soft cap.
"""

from typing import Any

import numpy as np
from numba import prange

from relax_backends.kernels.cpu.arithmetic import capped, exp
from relax_backends.kernels.cpu.jit import Array, Arrays, f32, kernel, macro, subroutine
from relax_backends.kernels.cpu.matmul import multiply_block, round_up
from relax_backends.kernels.cpu.micro_kernel import COLUMNS, ROWS
from relax_backends.kernels.cpu.vectors import LANES, floats_at

_QUERIES, _KEYS = 64, 48
NOTHING_SEEN = -1e30
"""The score of a sink that is not there."""


@macro
def _product(left: Array, right: Array, output: Array, adds: bool, scratch: Array) -> None:
    """`output = left @ right`, or `+=`, over as many terms as `left` has. `right`'s rows are whole vectors."""
    multiply_block(
        (np.int64(left.ctypes.data), left.strides[0], left.strides[1]),
        (np.int64(right.ctypes.data), right.strides[0], np.int64(4 * COLUMNS)),
        (np.int64(output.ctypes.data), output.strides[0], np.int64(4)),
        (left.shape[0], left.shape[1], output.shape[1]),
        np.bool_(adds),
        np.int64(scratch.ctypes.data),
    )


@subroutine
def _load_queries(states: Array, start: int, head: int, scale: float) -> tuple[Array, Array]:
    """A block of one head, padded with zeros, and its transpose."""
    size = states.shape[2]
    rows, columns = np.zeros((_QUERIES, round_up(size, LANES)), np.float32), np.zeros((size, _QUERIES), np.float32)
    for row in range(min(_QUERIES, len(states) - start)):
        for channel in range(size):
            rows[row, channel] = columns[channel, row] = states[start + row, head, channel] * f32(scale)
    return rows, columns


@subroutine
def _load_keys(own: Array, prefix: Array, sources: Array, seen: Array, head: int, block: Array) -> None:
    for row in range(len(seen)):
        source = sources[seen[row]]
        first, index = (own.ctypes.data, source) if source >= 0 else (prefix.ctypes.data, -1 - source)
        cells = floats_at(np.int64(first) + 4 * (index * own.shape[1] + head) * own.shape[2])
        for channel in range(block.shape[1]):
            block[row, channel] = cells[channel]


@subroutine
def _seen_by(nodes: Array, lowest: Array, ends: Array) -> Array:
    """The first node's ancestors, and all the nodes from it to the last, that are within any window."""
    seen, count = np.empty(nodes[-1] + 1, np.int64), 0
    for node in range(lowest.min(), len(seen)):
        seen[count] = node
        count += ends[node] > nodes[0]
    return seen[:count]


@subroutine
def _cap_and_mask(scores: Array, seen: Array, nodes: Array, lowest: Array, ends: Array, softcap: Any) -> None:
    for row in range(len(seen) if softcap else 0):
        for column in range(_QUERIES):
            scores[row, column] = capped(scores[row, column], softcap)
    floor = lowest.max()
    for row in range(len(seen)):
        node, end = seen[row], ends[seen[row]]
        if node > nodes[0] or end <= nodes[-1] or node < floor:
            for column in range(len(nodes)):
                visible = (lowest[column] <= node) & (node <= nodes[column]) & (nodes[column] < end)
                scores[row, column] = scores[row, column] if visible else f32(-np.inf)


@kernel
def attend(states: Arrays, tables: Arrays, scaling: Any, sinks: Array, output: Array, logsumexp: Array) -> None:
    """`logsumexp` is [heads, queries]."""
    blocks = -(-len(output) // _QUERIES)
    for job in prange(blocks * output.shape[1]):
        start, head = np.int64(job) % blocks * _QUERIES, np.int64(job) // blocks
        _attend_block(states, tables, scaling, sinks[head], output, logsumexp, start, head)


@subroutine
def _attend_block(
    states: Arrays, tables: Arrays, scaling: Any, sink: Any, output: Array, logsumexp: Array, start: int, head: int
) -> None:
    (query, key, value, prefix_key, prefix_value), (nodes, all_lowest, ends, sources) = states, tables
    size, key_head = value.shape[2], head // (query.shape[1] // key.shape[1])
    own, lowest = nodes[start : start + _QUERIES], all_lowest[start : start + _QUERIES]
    queries, listed = _load_queries(query, start, head, scaling[0])[1], _seen_by(own, lowest, ends)
    keys, values = np.empty((_KEYS, key.shape[2]), np.float32), np.empty((_KEYS, size), np.float32)
    scores, scratch = np.empty((_KEYS, _QUERIES), np.float32), np.empty(ROWS * COLUMNS, np.float32)
    summed, totals = np.zeros((size, _QUERIES), np.float32), np.full(_QUERIES, f32(1))
    peaks, rescale = np.full(_QUERIES, sink), np.empty(_QUERIES, np.float32)
    for first in range(0, len(listed), _KEYS):
        seen = listed[first : first + _KEYS]
        _load_keys(key, prefix_key, sources, seen, key_head, keys)
        _load_keys(value, prefix_value, sources, seen, key_head, values)
        _product(keys[: len(seen)], queries, scores, False, scratch)
        _cap_and_mask(scores, seen, own, lowest, ends, f32(scaling[1]))
        for column in range(_QUERIES):
            rescale[column] = peaks[column]
        for row in range(len(seen)):
            for column in range(_QUERIES):
                peaks[column] = scores[row, column] if scores[row, column] > peaks[column] else peaks[column]
        for column in range(_QUERIES):
            rescale[column] = exp(rescale[column] - peaks[column])
            totals[column] *= rescale[column]
        for row in range(len(seen)):
            for column in range(_QUERIES):
                scores[row, column] = weight = exp(scores[row, column] - peaks[column])
                totals[column] += weight
        for channel in range(size):
            for column in range(_QUERIES):
                summed[channel, column] *= rescale[column]
        _product(values[: len(seen)].T, scores, summed, True, scratch)
    for row in range(len(own)):
        logsumexp[head, start + row] = peaks[row] + np.log(totals[row])
        for channel in range(size):
            output[start + row, head, channel] = summed[channel, row] / totals[row]


@kernel
def attend_backward(
    states: Arrays, tables: Arrays, scaling: Any, output: Array, logsumexp: Array, grad_output: Array, grads: Arrays
) -> None:
    """`grads` are the queries', then the keys' and values' as [query heads, nodes, size] of zeros, and last each
    output times its gradient, as [heads, queries].
    """
    for job in prange(output.shape[1]):
        for start in range(0, len(output), _QUERIES):
            _block_backward(states, tables, scaling, output, logsumexp, grad_output, grads, start, np.int64(job))


@subroutine
def _block_backward(
    states: Arrays,
    tables: Arrays,
    scaling: Any,
    output: Array,
    logsumexp: Array,
    grad_output: Array,
    results: Any,
    start: int,
    head: int,
) -> None:
    (query, key, value, prefix_key, prefix_value), (nodes, all_lowest, ends, sources) = states, tables
    (grad_query, grad_key, grad_value, all_deltas), scale, softcap = results, f32(scaling[0]), f32(scaling[1])
    size, value_size, key_head = key.shape[2], value.shape[2], head // (query.shape[1] // key.shape[1])
    own, lowest = nodes[start : start + _QUERIES], all_lowest[start : start + _QUERIES]
    keys, values = np.empty((_KEYS, size), np.float32), np.empty((_KEYS, value_size), np.float32)
    weights, grad_scores = np.empty((_KEYS, _QUERIES), np.float32), np.empty((_KEYS, _QUERIES), np.float32)
    scratch, grad_queries = np.empty(ROWS * COLUMNS, np.float32), np.empty((size, _QUERIES), np.float32)
    deltas, normalizers = np.zeros(_QUERIES, np.float32), np.zeros(_QUERIES, np.float32)
    query_rows, queries = _load_queries(query, start, head, scaling[0])
    grad_rows, grads = _load_queries(grad_output, start, head, 1.0)
    for row in range(len(own)):
        delta = f32(0)
        for channel in range(value_size):
            delta += grad_rows[row, channel] * output[start + row, head, channel]
        all_deltas[head, start + row], deltas[row], normalizers[row] = delta, delta, logsumexp[head, start + row]
    listed = _seen_by(own, lowest, ends)
    for first in range(0, len(listed), _KEYS):
        seen = listed[first : first + _KEYS]
        count = len(seen)
        _load_keys(key, prefix_key, sources, seen, key_head, keys)
        _load_keys(value, prefix_value, sources, seen, key_head, values)
        _product(keys[:count], queries, weights, False, scratch)
        _cap_and_mask(weights, seen, own, lowest, ends, softcap)
        _product(values[:count], grads, grad_scores, False, scratch)
        inverse_cap = f32(1) / softcap if softcap else f32(0)
        for row in range(count):
            for column in range(_QUERIES):
                score = weights[row, column]
                tanh = score * inverse_cap if score > f32(-np.inf) else f32(0)
                weights[row, column] = weight = exp(score - normalizers[column])
                grad_scores[row, column] = (
                    weight * (grad_scores[row, column] - deltas[column]) * (f32(1) - tanh * tanh)
                )
        _product(keys[:count].T, grad_scores, grad_queries, first > 0, scratch)
        # The block's keys and values are no longer needed, so their gradients take their place.
        _product(grad_scores[:count], query_rows, keys, False, scratch)
        _product(weights[:count], grad_rows, values, False, scratch)
        for row in range(count):
            for channel in range(size):
                grad_key[head, seen[row], channel] += keys[row, channel]
            for channel in range(value_size):
                grad_value[head, seen[row], channel] += values[row, channel]
    for row in range(len(own)):
        for channel in range(size):
            grad_query[start + row, head, channel] = grad_queries[channel, row] * scale
