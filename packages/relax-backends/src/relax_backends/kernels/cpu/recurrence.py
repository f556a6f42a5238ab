"""The causal convolution and the gated delta rule, a token at a time. A head's state stays in the CPU's cache."""

from typing import Any

import numpy as np
from numba import prange

from relax_backends.kernels.cpu.arithmetic import address, exp, sigmoid
from relax_backends.kernels.cpu.jit import Array, Arrays, f32, helper, kernel, subroutine
from relax_backends.kernels.cpu.rank_one import sweep
from relax_backends.kernels.cpu.vectors import dot, floats_at, multiply_add


@helper
def _copy(source: int, target: int, count: int) -> None:
    for index in range(count):
        floats_at(target)[index] = floats_at(source)[index]


@helper
def _add_product(total: int, left: int, right: int, count: int) -> None:
    sums, first, second = floats_at(total), floats_at(left), floats_at(right)
    for index in range(count):
        sums[index] = multiply_add(first[index], second[index], sums[index])


@subroutine
def _filter(inputs: Array, taps: Array, weight: Array, bias: Array, output: int) -> None:
    _copy(address(bias, 0), output, len(bias))
    for tap in range(len(taps)):
        _add_product(output, address(inputs, taps[tap]), address(weight, tap), len(bias))


@subroutine
def _silu(values: int, count: int) -> None:
    cells = floats_at(values)
    for index in range(count):
        cells[index] *= sigmoid(cells[index])


@kernel
def convolve(inputs: Array, taps: Array, weight: Array, bias: Array, has_silu: bool, output: Array) -> None:
    """`weight` is [taps, channels]."""
    for row in prange(len(taps)):
        _filter(inputs, taps[row], weight, bias, address(output, row))
        _silu(address(output, row), len(bias) if has_silu else 0)


@kernel
def silu_gradient(grad: Array, filtered: Array) -> None:
    """Overwrites `filtered` with its gradient."""
    for row in prange(len(grad)):
        for column in range(grad.shape[1]):
            value, share = filtered[row, column], sigmoid(filtered[row, column])
            filtered[row, column] = grad[row, column] * share * (f32(1) + value * (f32(1) - share))


@kernel
def convolve_backward(
    grad: Array, inputs: Array, taps: Array, weight: Array, grad_inputs: Array, grad_weight: Array
) -> None:
    """Adds to the gradients. Each job has its own channels, since several rows read one input."""
    for job in prange(-(-grad.shape[1] // 256)):
        skipped, count = np.int64(job) * 1024, min(256, grad.shape[1] - np.int64(job) * 256)
        for row in range(len(taps)):
            own = address(grad, row) + skipped
            for tap in range(len(weight)):
                read = taps[row, tap]
                _add_product(address(grad_inputs, read) + skipped, own, address(weight, tap) + skipped, count)
                _add_product(address(grad_weight, tap) + skipped, own, address(inputs, read) + skipped, count)


@kernel
def convolve_step(
    inputs: Array, weight: Array, bias: Array, has_silu: bool, states: Array, offset: int, rows: Array, output: Array
) -> None:
    (width, channels), last = weight.shape, len(weight) - 1
    for row in prange(len(rows)):
        own, history = address(output, row), address(states, rows[row]) + 4 * offset
        _copy(address(bias, 0), own, channels)
        for tap in range(width - 1 if rows[row] >= 0 else 0):
            earlier = history + 4 * tap * channels
            _add_product(own, earlier, address(weight, tap), channels)
            _copy(earlier + 4 * channels if tap + 1 < last else address(inputs, row), earlier, channels)
        _add_product(own, address(inputs, row), address(weight, last), channels)
        _silu(own, channels if has_silu else 0)


@subroutine
def _sweep(state: int, shape: tuple[int, int], decay: Any, left: int, right: int, reader: int, result: Array) -> None:
    sweep(state, shape, decay, left, right, reader, address(result, 0))


@subroutine
def _add_dots(state: int, vector: int, factor: Any, shape: tuple[int, int], total: Array) -> None:
    """`total += factor * state @ vector`."""
    for row in range(shape[0]):
        total[row] += factor * dot(state + 4 * row * shape[1], vector, shape[1])


@subroutine
def _aligned(rows: int, columns: int) -> Array:
    """numba aligns to 32 bytes, so each of the widest vectors might span two cache lines."""
    room = np.empty(rows * columns + 16, np.float32)
    skipped = -address(room, 0) % 64 // 4
    return room[skipped : skipped + rows * columns].reshape(rows, columns)


@helper
def _head(states: Array, row: int, head: int) -> Any:
    return address(states, row) + head * states.strides[1]


@helper
def _decay(log_decay: Any) -> Any:
    """A tiny one counts as 0, since it would fill a state with denormal numbers, which are slow."""
    return exp(log_decay) if not log_decay < f32(-30) else f32(0)


@subroutine
def _advance(inputs: Any, row: int, head: int, state: int, error: Array, update: Array, output: Array) -> None:
    query, key, value, log_decay, rate = inputs
    shape, key_head = (key.shape[2], value.shape[2]), head // (value.shape[1] // key.shape[1])
    decay = _decay(log_decay[row, head])
    _sweep(state, shape, decay, np.int64(0), np.int64(0), _head(key, row, key_head), error)
    for column in range(shape[1]):
        error[column] = value[row, head, column] - decay * error[column]
        update[column] = rate[row, head] * error[column]
    _sweep(state, shape, decay, _head(key, row, key_head), address(update, 0), _head(query, row, key_head), output)


@kernel
def delta_rule_step(inputs: Arrays, states: Array, offset: int, rows: Array, output: Array) -> None:
    for head in prange(output.shape[1]):
        _step_head(inputs, states, offset, rows, output, np.int64(head))


@subroutine
def _step_head(inputs: Arrays, states: Array, offset: int, rows: Array, output: Array, head: int) -> None:
    cells = inputs[1].shape[2] * output.shape[2]
    blank, scratch = np.empty(cells, np.float32), np.empty((2, output.shape[2]), np.float32)
    for row in range(len(rows)):
        for index in range(cells if rows[row] < 0 else 0):
            blank[index] = 0
        state = address(blank, 0) if rows[row] < 0 else address(states, rows[row]) + 4 * (offset + head * cells)
        _advance(inputs, row, head, state, scratch[0], scratch[1], output[row, head])
    blank[0] = 0  # numba frees an array after the last line that names it.


@kernel
def delta_rule(inputs: Arrays, initial: Array, chunks: Array, kept: Array, outputs: Arrays) -> None:
    """States are [count, heads, cells].

    `outputs` are the rule's own, each value less what the state predicted of it, and the kept states.
    """
    for head in prange(initial.shape[1]):
        _forward_head(inputs, initial, chunks, kept, outputs, np.int64(head))


@subroutine
def _forward_head(inputs: Arrays, initial: Array, chunks: Array, kept: Array, outputs: Arrays, head: int) -> None:
    (first, _, cells), (output, errors, finals) = initial.shape, outputs
    states, update = _aligned(first + len(chunks), cells), np.empty(output.shape[2], np.float32)
    for index in range(first):
        _copy(_head(initial, index, head), address(states, index), cells)
    for index in range(len(chunks)):
        state = address(states, first + index)
        _copy(address(states, chunks[index, 2]), state, cells)
        for row in range(chunks[index, 0], chunks[index, 1]):
            _advance(inputs, row, head, state, errors[row, head], update, output[row, head])
    for index in range(len(kept)):
        _copy(address(states, kept[index]), _head(finals, index, head), cells)
    states[0, 0] = 0


@kernel
def delta_rule_backward(
    inputs: Arrays, initial: Array, chunks: Array, kept: Array, grads: Arrays, grad_finals: Array, grad_initial: Array
) -> None:
    """`inputs` have the errors in place of the values. `grads` are the output's gradient, and then theirs.

    Those of the queries and keys start at zero, and have a head for each of the values'.
    """
    for head in prange(initial.shape[1]):
        _backward_head(inputs, initial, chunks, kept, grads, grad_finals, grad_initial, np.int64(head))


@subroutine
def _backward_head(
    inputs: Arrays,
    initial: Array,
    chunks: Array,
    kept: Array,
    grads: Arrays,
    grad_finals: Array,
    grad_initial: Array,
    head: int,
) -> None:
    """No state is kept for each token. The states' gradients need no states, so a walk up the tree finds them first.

    A walk down it then computes the states again.
    """
    first, _, cells = initial.shape
    # A chunk's row holds the gradient of its last state, and after the walk up, that of its first.
    by_state, states = _aligned(first + len(chunks), cells), _aligned(first + len(chunks), cells)
    by_state.fill(0)
    for index in range(len(kept)):
        for cell in range(cells):
            by_state[kept[index], cell] += grad_finals[index, head, cell]
    for index in range(len(chunks) - 1, -1, -1):
        _walk_up(inputs, grads, chunks[index], head, address(by_state, first + index))
        for cell in range(cells):
            by_state[chunks[index, 2], cell] += by_state[first + index, cell]
    for index in range(first):
        _copy(address(by_state, index), _head(grad_initial, index, head), cells)
        _copy(_head(initial, index, head), address(states, index), cells)
    for index in range(len(chunks)):
        state = address(states, first + index)
        _copy(address(states, chunks[index, 2]), state, cells)
        _walk_down(inputs, grads, chunks[index], head, state, dot(state, address(by_state, first + index), cells))
    states[0, 0] = by_state[0, 0]


@subroutine
def _walk_up(inputs: Any, grads: Any, chunk: Array, head: int, grad_state: int) -> None:
    query, key, errors, log_decay, rate = inputs
    grad_output, _, grad_key, grad_value, grad_log_decay, grad_rate = grads
    shape, key_head = (key.shape[2], errors.shape[2]), head // (errors.shape[1] // key.shape[1])
    grad_update = np.empty(shape[1], np.float32)
    for row in range(chunk[1] - 1, chunk[0] - 1, -1):
        own_key, error, decay = _head(key, row, key_head), _head(errors, row, head), _decay(log_decay[row, head])
        own_query, own_grad = _head(query, row, key_head), _head(grad_output, row, head)
        _sweep(grad_state, shape, f32(1), own_query, own_grad, own_key, grad_update)
        _add_dots(grad_state, error, rate[row, head], shape, grad_key[row, head])
        grad_rate[row, head] = dot(address(grad_update, 0), error, shape[1])
        for column in range(shape[1]):
            grad_value[row, head, column] = rate[row, head] * grad_update[column]
            grad_update[column] = -decay * grad_value[row, head, column]
        _sweep(grad_state, shape, decay, own_key, address(grad_update, 0), own_key, grad_update)
        grad_log_decay[row, head] = dot(own_key, _head(grad_key, row, head), shape[0])


@subroutine
def _walk_down(inputs: Any, grads: Any, chunk: Array, head: int, state: int, grad_decay: Any) -> None:
    """A log-decay's gradient is the state times its gradient, whose change over a row follows from the others."""
    query, key, errors, log_decay, rate = inputs
    grad_output, grad_query, grad_key, grad_value, grad_log_decay, _ = grads
    shape, key_head = (key.shape[2], errors.shape[2]), head // (errors.shape[1] // key.shape[1])
    update = np.empty(shape[1], np.float32)
    for row in range(chunk[0], chunk[1]):
        own_key, decay = _head(key, row, key_head), _decay(log_decay[row, head])
        _add_dots(state, _head(grad_value, row, head), -decay, shape, grad_key[row, head])
        for column in range(shape[1]):
            update[column] = rate[row, head] * errors[row, head, column]
        _sweep(state, shape, decay, own_key, address(update, 0), own_key, update)
        _add_dots(state, _head(grad_output, row, head), f32(1), shape, grad_query[row, head])
        # The walk up left here the key times its gradient through the write.
        change = f32(2) * grad_log_decay[row, head] - dot(own_key, _head(grad_key, row, head), shape[0])
        grad_log_decay[row, head] = grad_decay if decay else f32(0)
        grad_decay += change - dot(_head(query, row, key_head), _head(grad_query, row, head), shape[0])
