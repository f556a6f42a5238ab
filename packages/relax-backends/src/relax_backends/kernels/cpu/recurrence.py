"""The causal convolution and the gated delta rule, a token at a time. A head's state stays in the CPU's cache."""

from typing import Any

import numpy as np
from numba import prange

from relax_backends.kernels.cpu.arithmetic import address, exp, sigmoid
from relax_backends.kernels.cpu.jit import Array, Arrays, f32, helper, kernel, subroutine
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
def _read(state: int, factors: int, shape: tuple[int, int], result: Array) -> None:
    """`result = factors @ state`."""
    (size, columns), weights = shape, floats_at(factors)
    for column in range(columns):
        result[column] = 0
    for row in range(0, size - size % 4, 4):
        a, b = floats_at(state + 4 * row * columns), floats_at(state + 4 * (row + 1) * columns)
        c, d = floats_at(state + 4 * (row + 2) * columns), floats_at(state + 4 * (row + 3) * columns)
        on_a, on_b, on_c, on_d = weights[row], weights[row + 1], weights[row + 2], weights[row + 3]
        for column in range(columns):
            added = multiply_add(on_b, b[column], multiply_add(on_a, a[column], result[column]))
            result[column] = multiply_add(on_d, d[column], multiply_add(on_c, c[column], added))
    for row in range(size - size % 4, size):
        for column in range(columns):
            result[column] = multiply_add(weights[row], floats_at(state)[row * columns + column], result[column])


@subroutine
def _write(state: int, decay: Any, left: int, right: int, shape: tuple[int, int]) -> None:
    """`state = decay * state + outer(left, right)`."""
    (size, columns), values = shape, floats_at(right)
    for row in range(size):
        cells, factor = floats_at(state + 4 * row * columns), floats_at(left)[row]
        for column in range(columns):
            cells[column] = multiply_add(factor, values[column], decay * cells[column])


@subroutine
def _add_dots(state: int, vector: int, factor: Any, shape: tuple[int, int], total: Array) -> Any:
    """`total += factor * state @ vector`."""
    for row in range(shape[0]):
        total[row] += factor * dot(state + 4 * row * shape[1], vector, shape[1])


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
    _read(state, _head(key, row, key_head), shape, error)
    for column in range(shape[1]):
        error[column] = value[row, head, column] - decay * error[column]
        update[column] = rate[row, head] * error[column]
    _write(state, decay, _head(key, row, key_head), address(update, 0), shape)
    _read(state, _head(query, row, key_head), shape, output)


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
    states, update = np.empty((first + len(chunks), cells), np.float32), np.empty(output.shape[2], np.float32)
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
    by_state = np.zeros((first + len(chunks), cells), np.float32)
    states = np.empty_like(by_state)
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
        _write(grad_state, f32(1), _head(query, row, key_head), _head(grad_output, row, head), shape)
        _read(grad_state, own_key, shape, grad_update)
        _add_dots(grad_state, error, rate[row, head], shape, grad_key[row, head])
        grad_rate[row, head] = dot(address(grad_update, 0), error, shape[1])
        for column in range(shape[1]):
            grad_value[row, head, column] = rate[row, head] * grad_update[column]
            grad_update[column] = -decay * grad_value[row, head, column]
        _write(grad_state, decay, own_key, address(grad_update, 0), shape)
        grad_log_decay[row, head] = dot(own_key, _head(grad_key, row, head), shape[0])
    grad_update[0] = 0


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
        _write(state, decay, own_key, address(update, 0), shape)
        _add_dots(state, _head(grad_output, row, head), f32(1), shape, grad_query[row, head])
        # The walk up left here the key times its gradient through the write.
        change = f32(2) * grad_log_decay[row, head] - dot(own_key, _head(grad_key, row, head), shape[0])
        grad_log_decay[row, head] = grad_decay if decay else f32(0)
        grad_decay += change - dot(_head(query, row, key_head), _head(grad_query, row, head), shape[0])
    update[0] = 0
