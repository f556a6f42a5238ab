"""FlashAttention (Dao, 2023) over a prefix tree, with no masks in memory.

Scores are [keys, queries], so that the softmax runs down the columns, on whole vectors. A key is read from `prefix`
or from `own`: `sources` has its row in `own`, or -1 minus its row in `prefix`.
"""

import numpy as np
from numba import prange

from relax_backends.kernels.cpu.arithmetic import exp
from relax_backends.kernels.cpu.jit import Array, f32, kernel, macro, subroutine
from relax_backends.kernels.cpu.matmul import multiply_block, round_up
from relax_backends.kernels.cpu.micro_kernel import COLUMNS, ROWS
from relax_backends.kernels.cpu.vectors import LANES, floats_at

_QUERIES, _KEYS = 64, 48
_NOTHING_SEEN = f32(-1e30)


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
def _seen_by(nodes: Array, ends: Array) -> Array:
    """The first node's ancestors, and all the nodes from it to the last."""
    seen, count = np.empty(nodes[-1] + 1, np.int64), 0
    for node in range(len(seen)):
        seen[count] = node
        count += ends[node] > nodes[0]
    return seen[:count]


@macro
def _score(keys: Array, queries: Array, seen: Array, nodes: Array, ends: Array, scores: Array, scratch: Array) -> None:
    _product(keys[: len(seen)], queries, scores, False, scratch)
    for row in range(len(seen)):
        node, end = seen[row], ends[seen[row]]
        if node > nodes[0] or end <= nodes[-1]:
            for column in range(len(nodes)):
                visible = (node <= nodes[column]) & (nodes[column] < end)
                scores[row, column] = scores[row, column] if visible else f32(-np.inf)


@kernel
def attend(
    query: Array,
    key: Array,
    value: Array,
    prefix_key: Array,
    prefix_value: Array,
    nodes: Array,
    ends: Array,
    sources: Array,
    output: Array,
    logsumexp: Array,
) -> None:
    """`nodes` are the queries' own, ascending. `logsumexp` is [heads, queries]."""
    blocks = -(-len(query) // _QUERIES)
    for job in prange(blocks * query.shape[1]):
        start, head = np.int64(job) % blocks * _QUERIES, np.int64(job) // blocks
        _attend_block(
            query, key, value, prefix_key, prefix_value, nodes, ends, sources, output, logsumexp, start, head
        )


@subroutine
def _attend_block(
    query: Array,
    key: Array,
    value: Array,
    prefix_key: Array,
    prefix_value: Array,
    nodes: Array,
    ends: Array,
    sources: Array,
    output: Array,
    logsumexp: Array,
    start: int,
    head: int,
) -> None:
    size, key_head, own = query.shape[2], head // (query.shape[1] // key.shape[1]), nodes[start : start + _QUERIES]
    queries, listed = _load_queries(query, start, head, size**-0.5)[1], _seen_by(own, ends)
    keys, values = np.empty((_KEYS, size), np.float32), np.empty((_KEYS, size), np.float32)
    scores, scratch = np.empty((_KEYS, _QUERIES), np.float32), np.empty(ROWS * COLUMNS, np.float32)
    summed, totals = np.zeros((size, _QUERIES), np.float32), np.zeros(_QUERIES, np.float32)
    peaks, rescale = np.full(_QUERIES, _NOTHING_SEEN), np.empty(_QUERIES, np.float32)
    for first in range(0, len(listed), _KEYS):
        seen = listed[first : first + _KEYS]
        _load_keys(key, prefix_key, sources, seen, key_head, keys)
        _load_keys(value, prefix_value, sources, seen, key_head, values)
        _score(keys, queries, seen, own, ends, scores, scratch)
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
    query: Array,
    key: Array,
    value: Array,
    prefix_key: Array,
    prefix_value: Array,
    nodes: Array,
    ends: Array,
    sources: Array,
    output: Array,
    logsumexp: Array,
    grad_output: Array,
    grad_query: Array,
    grad_states: Array,
) -> None:
    """`grad_states` is [query heads, 2, nodes, head size] of zeros. Each head adds to its own keys and values."""
    for job in prange(query.shape[1]):
        head, size = np.int64(job), query.shape[2]
        key_head, scale = head // (query.shape[1] // key.shape[1]), f32(size**-0.5)
        keys, values = np.empty((_KEYS, size), np.float32), np.empty((_KEYS, size), np.float32)
        weights, grad_scores = np.empty((_KEYS, _QUERIES), np.float32), np.empty((_KEYS, _QUERIES), np.float32)
        scratch, grad_queries = np.empty(ROWS * COLUMNS, np.float32), np.empty((size, _QUERIES), np.float32)
        deltas, normalizers = np.empty(_QUERIES, np.float32), np.empty(_QUERIES, np.float32)
        for start in range(0, len(query), _QUERIES):
            own = nodes[start : start + _QUERIES]
            query_rows, queries = _load_queries(query, start, head, scale)
            grad_rows, grads = _load_queries(grad_output, start, head, f32(1))
            for row in range(_QUERIES):
                delta = f32(0)
                for channel in range(size if row < len(own) else 0):
                    delta += grad_rows[row, channel] * output[start + row, head, channel]
                deltas[row], normalizers[row] = delta, logsumexp[head, start + row] if row < len(own) else f32(0)
            listed = _seen_by(own, ends)
            for first in range(0, len(listed), _KEYS):
                seen = listed[first : first + _KEYS]
                count = len(seen)
                _load_keys(key, prefix_key, sources, seen, key_head, keys)
                _load_keys(value, prefix_value, sources, seen, key_head, values)
                _score(keys, queries, seen, own, ends, weights, scratch)
                _product(values[:count], grads, grad_scores, False, scratch)
                for row in range(count):
                    for column in range(_QUERIES):
                        weights[row, column] = weight = exp(weights[row, column] - normalizers[column])
                        grad_scores[row, column] = weight * (grad_scores[row, column] - deltas[column])
                _product(keys[:count].T, grad_scores, grad_queries, first > 0, scratch)
                # The block's keys and values are no longer needed, so their gradients take their place.
                _product(grad_scores[:count], query_rows, keys, False, scratch)
                _product(weights[:count], grad_rows, values, False, scratch)
                for row in range(count):
                    for channel in range(size):
                        grad_states[head, 0, seen[row], channel] += keys[row, channel]
                        grad_states[head, 1, seen[row], channel] += values[row, channel]
            for row in range(len(own)):
                for channel in range(size):
                    grad_query[start + row, head, channel] = grad_queries[channel, row] * scale
