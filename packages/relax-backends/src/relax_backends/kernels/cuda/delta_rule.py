"""The gated delta rule's sequential parts: a decode step, and the scan over a tree's chunks.

A state's columns do not affect each other, so each program keeps a block of them in its registers.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from triton import language as tl

from relax_backends.kernels.cuda.launch import MIN_DOT_SIZE, blocks, kernel, power_of_two
from relax_backends.kernels.cuda.paged_attention import cached
from relax_backends.kernels.cuda.softmax import dot, load_channels
from relax_backends.kernels.delta_rule import LONGEST_CHUNK
from relax_backends.kernels.tables import StateCache

_COLUMNS = 32


def delta_rule_step(inputs: Sequence[Tensor], cache: StateCache, layer: int, rows: Tensor) -> Tensor:
    (_, key_heads, size), (_, heads, value_size) = inputs[1].shape, inputs[2].shape
    output, states = torch.empty_like(inputs[2]), (cache.address, cache.width, cache.offsets[layer], rows)
    delta_step_kernel[len(rows), heads, blocks(value_size, _COLUMNS)](
        *inputs, *states, output, heads, key_heads, size, power_of_two(size), value_size, _COLUMNS
    )
    return output


def scan(*inputs: Tensor) -> tuple[Tensor, Tensor]:
    apply: Any = _Scan.apply
    states, updates = apply(*inputs)
    return states, updates


class _Scan(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, *inputs: Tensor) -> tuple[Tensor, Tensor]:
        fresh, reading, writing, decays, initial, table = inputs
        states, updates = initial.new_empty((len(initial) + len(table), *initial.shape[1:])), torch.empty_like(fresh)
        states[: len(initial)] = initial
        _launch(fresh, reading, writing, decays.contiguous(), table, states, updates, is_backward=False)
        ctx.save_for_backward(reading, writing, decays, table, states, updates)
        return states, updates

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor | None, ...]:
        reading, writing, decays, table, states, updates = ctx.saved_tensors
        first, grad_fresh = len(states) - len(table), torch.empty_like(updates)
        grads = gradients[0].clone(memory_format=torch.contiguous_format)
        _launch(
            gradients[1].contiguous(),
            reading,
            writing,
            decays.contiguous(),
            table,
            grads,
            grad_fresh,
            is_backward=True,
        )
        before, after = states.index_select(0, table[:, 2]), grads[first:]
        grad_reading, grad_writing = -grad_fresh @ before.to(updates.dtype).mT, updates @ after.to(updates.dtype).mT
        return grad_fresh, grad_reading, grad_writing, before.mul_(after).sum((2, 3)), grads[:first], None


def _launch(*tensors: Tensor, is_backward: bool) -> None:
    (chunks, heads, length, value_size), size = tensors[0].shape, tensors[1].shape[3]
    # With more stages, a state could be fetched before an earlier turn of the loop has written it.
    scan_kernel[heads, blocks(value_size, _COLUMNS)](
        *(*tensors, chunks, len(tensors[5]) - chunks, heads, length),
        *(LONGEST_CHUNK, size, power_of_two(size, MIN_DOT_SIZE), value_size, _COLUMNS, is_backward),
        num_stages=1,
    )


@kernel("chunks", "first", "heads", "length")
def scan_kernel(
    fresh: tl.tensor,
    reading: tl.tensor,
    writing: tl.tensor,
    decays: tl.tensor,
    table: tl.tensor,
    states: tl.tensor,
    updates: tl.tensor,
    chunks: int,
    first: int,
    heads: tl.tensor,
    length: int,
    height: tl.constexpr,
    size: tl.constexpr,
    width: tl.constexpr,
    value_size: tl.constexpr,
    block: tl.constexpr,
    is_backward: tl.constexpr,
) -> None:
    """The backward pass has the same form, with gradients for `fresh`, `states` and `updates`.

    It walks up the tree, and adds each chunk's gradient to that of the state which it started from.
    """
    head, column = tl.program_id(0).to(tl.int64), tl.program_id(1) * block + tl.arange(0, block)[None, :]
    channel, in_chunk = tl.arange(0, width)[:, None], tl.arange(0, height) < length
    cells, present = states + (head * size + channel) * value_size + column, (channel < size) & (column < value_size)
    stride, filled = heads.to(tl.int64) * size * value_size, in_chunk[:, None] & (column < value_size)
    for turn in range(chunks):
        chunk = chunks - 1 - turn if is_backward else turn
        before, after = cells + tl.load(table + 3 * chunk + 2) * stride, cells + (first + chunk) * stride
        rows = (chunk * heads + head) * length + tl.arange(0, height)
        reads = load_channels(reading, rows * size, in_chunk, size, width)
        writes = load_channels(writing, rows * size, in_chunk, size, width)
        own, decay = rows[:, None] * value_size + column, tl.load(decays + chunk * heads + head)
        update = tl.load(fresh + own, mask=filled, other=0.0).to(tl.float32)
        if is_backward:
            state = tl.load(after, mask=present, other=0.0)
            update = (update + dot(writes, state.to(writes.dtype))).to(writes.dtype)
            state = tl.load(before, mask=present, other=0.0) + decay * state - dot(tl.trans(reads), update)
            tl.debug_barrier()
            tl.store(before, state, mask=present)
        else:
            state = tl.load(before, mask=present, other=0.0)
            update = (update - dot(reads, state.to(reads.dtype))).to(reads.dtype)
            tl.store(after, decay * state + dot(tl.trans(writes), update), mask=present)
        tl.store(updates + own, update, mask=filled)
        tl.debug_barrier()  # Other threads read this state in a later turn.


@kernel()
def delta_step_kernel(
    query: tl.tensor,
    key: tl.tensor,
    value: tl.tensor,
    log_decay: tl.tensor,
    rate: tl.tensor,
    address: tl.tensor,
    stride: tl.constexpr,
    offset: int,
    rows: tl.tensor,
    output: tl.tensor,
    heads: tl.constexpr,
    key_heads: tl.constexpr,
    size: tl.constexpr,
    width: tl.constexpr,
    value_size: tl.constexpr,
    block: tl.constexpr,
) -> None:
    row, head, column = tl.program_id(0), tl.program_id(1), tl.program_id(2) * block + tl.arange(0, block)
    channel, own, state_row = tl.arange(0, width)[:, None], row * heads + head, tl.load(rows + row)
    cells = cached(address, 0, tl.float32) + state_row * stride + offset
    cells += (head * size + channel) * value_size + column[None, :]
    stored = (channel < size) & (column[None, :] < value_size) & (state_row >= 0)
    read = (row * key_heads + head // (heads // key_heads)) * size + channel
    keys = tl.load(key + read, mask=channel < size, other=0.0).to(tl.float32)
    state = tl.load(cells, mask=stored, other=0.0) * tl.exp(tl.load(log_decay + own))
    error = tl.load(value + own * value_size + column, mask=column < value_size, other=0.0) - tl.sum(keys * state, 0)
    state += keys * (tl.load(rate + own) * error)[None, :]
    tl.store(cells, state, mask=stored)
    result = tl.sum(tl.load(query + read, mask=channel < size, other=0.0) * state, 0)
    tl.store(output + own * value_size + column, result.to(output.dtype.element_ty), mask=column < value_size)
