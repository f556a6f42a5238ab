"""The causal convolution of recurrent layers, with its activation, in one pass over memory."""

import torch
from torch import Tensor
from triton import language as tl

from relax_backends.kernels.cuda.launch import blocks, kernel
from relax_backends.kernels.cuda.paged_attention import cached
from relax_backends.kernels.tables import StateCache

_ROWS, _CHANNELS = 32, 128


def convolve(inputs: Tensor, taps: Tensor, weight: Tensor, bias: Tensor | None, has_silu: bool) -> Tensor:
    output, grid = (
        inputs.new_empty((len(taps), len(weight))),
        (blocks(len(taps), _ROWS), blocks(len(weight), _CHANNELS)),
    )
    convolve_kernel[grid](
        inputs, taps, weight, bias, output, None, None, len(taps), *weight.shape, has_silu, _ROWS, _CHANNELS
    )
    return output


def convolve_backward(
    grad: Tensor, inputs: Tensor, taps: Tensor, weight: Tensor, bias: Tensor | None, has_silu: bool
) -> tuple[Tensor, Tensor, Tensor]:
    (channels, width), grid = weight.shape, (blocks(len(taps), _ROWS), blocks(len(weight), _CHANNELS))
    grad_inputs = torch.zeros_like(inputs, dtype=torch.float32)
    by_block = grad_inputs.new_empty((grid[0], width + 1, channels))
    convolve_kernel[grid](
        inputs, taps, weight, bias, grad, grad_inputs, by_block, len(taps), channels, width, has_silu, _ROWS, _CHANNELS
    )
    sums = by_block.sum(0).to(weight.dtype)
    return grad_inputs.to(inputs.dtype), sums[:width].T.contiguous(), sums[width]


def convolve_step(
    inputs: Tensor, weight: Tensor, bias: Tensor | None, has_silu: bool, cache: StateCache, layer: int, rows: Tensor
) -> Tensor:
    output, states = torch.empty_like(inputs), (cache.address, cache.width, cache.offsets[layer], rows)
    convolve_step_kernel[len(rows), blocks(len(weight), 512)](
        inputs, weight, bias, *states, output, *weight.shape, has_silu, 512
    )
    return output


@kernel("rows")
def convolve_kernel(
    inputs: tl.tensor,
    taps: tl.tensor,
    weight: tl.tensor,
    bias: tl.tensor,
    output: tl.tensor,
    grad_inputs: tl.tensor,
    by_block: tl.tensor,
    rows: int,
    channels: tl.constexpr,
    width: tl.constexpr,
    has_silu: tl.constexpr,
    row_block: tl.constexpr,
    block: tl.constexpr,
) -> None:
    """With `grad_inputs` it is the backward pass, and `output` holds the output's gradient.

    Each block of rows then writes its share of the weight's gradient, and after it the bias's, to `by_block`.
    """
    row = tl.program_id(0).to(tl.int64) * row_block + tl.arange(0, row_block)[:, None]
    channel = tl.program_id(1) * block + tl.arange(0, block)[None, :]
    present, filtered = (row < rows) & (channel < channels), tl.zeros([row_block, block], tl.float32)
    if bias is not None:
        filtered += tl.load(bias + channel, mask=channel < channels, other=0.0)
    for tap in tl.static_range(width):
        read = tl.load(taps + row * width + tap, mask=row < rows, other=0) * channels + channel
        factors = tl.load(weight + channel * width + tap, mask=channel < channels, other=0.0).to(tl.float32)
        filtered += tl.load(inputs + read, mask=present, other=0.0) * factors
    if grad_inputs is None:
        if has_silu:
            filtered *= tl.sigmoid(filtered)
        tl.store(output + row * channels + channel, filtered.to(output.dtype.element_ty), mask=present)
    else:
        grads = tl.load(output + row * channels + channel, mask=present, other=0.0).to(tl.float32)
        if has_silu:
            grads *= tl.sigmoid(filtered) * (1 + filtered * (1 - tl.sigmoid(filtered)))
        shares = by_block + tl.program_id(0).to(tl.int64) * (width + 1) * channels + channel
        tl.store(shares + width * channels, tl.sum(grads, 0)[None, :], mask=channel < channels)
        for tap in tl.static_range(width):
            read = tl.load(taps + row * width + tap, mask=row < rows, other=0) * channels + channel
            factors = tl.load(weight + channel * width + tap, mask=channel < channels, other=0.0).to(tl.float32)
            share = tl.sum(grads * tl.load(inputs + read, mask=present, other=0.0), 0)
            tl.store(shares + tap * channels, share[None, :], mask=channel < channels)
            tl.atomic_add(grad_inputs + read, grads * factors, mask=present, sem="relaxed")


@kernel()
def convolve_step_kernel(
    inputs: tl.tensor,
    weight: tl.tensor,
    bias: tl.tensor,
    address: tl.tensor,
    stride: tl.constexpr,
    offset: int,
    rows: tl.tensor,
    output: tl.tensor,
    channels: tl.constexpr,
    width: tl.constexpr,
    has_silu: tl.constexpr,
    block: tl.constexpr,
) -> None:
    row, channel = tl.program_id(0), tl.program_id(1) * block + tl.arange(0, block)
    history = cached(address, 0, tl.float32) + tl.load(rows + row) * stride + offset + channel
    present = channel < channels
    stored, filtered = present & (tl.load(rows + row) >= 0), tl.zeros([block], tl.float32)
    if bias is not None:
        filtered += tl.load(bias + channel, mask=present, other=0.0)
    for tap in tl.static_range(width):
        if tap < width - 1:
            values = tl.load(history + tap * channels, mask=stored, other=0.0)
        else:
            values = tl.load(inputs + row * channels + channel, mask=present, other=0.0).to(tl.float32)
        filtered += values * tl.load(weight + channel * width + tap, mask=present, other=0.0)
        if tap > 0:
            tl.debug_barrier()  # Another thread may still have to read what this overwrites.
            tl.store(history + (tap - 1) * channels, values, mask=stored)
    if has_silu:
        filtered *= tl.sigmoid(filtered)
    tl.store(output + row * channels + channel, filtered.to(output.dtype.element_ty), mask=present)
