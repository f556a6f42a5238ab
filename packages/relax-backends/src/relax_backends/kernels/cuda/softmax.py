"""The online softmax that the attention kernels share. Scores are in units of log 2."""

from triton import language as tl

from relax_backends.kernels.cuda.launch import kernel

NOTHING_SEEN = tl.constexpr(-1e30)
"""The running maximum at the start. It is finite, so that a block with no visible key gives zeros and not NaN."""


@kernel()
def log2_scale(size: tl.constexpr) -> tl.tensor:
    return 1.4426950408889634 * size**-0.5


@kernel()
def load_head(
    states: tl.tensor,
    rows: tl.tensor,
    present: tl.tensor,
    head: tl.tensor,
    heads: tl.constexpr,
    size: tl.constexpr,
    width: tl.constexpr,
) -> tl.tensor:
    """[rows, width] of one head, from [tokens, heads, size]. What is not `present` is zero."""
    channels = tl.arange(0, width)[None, :]
    offsets = (rows.to(tl.int64) * heads + head)[:, None] * size + channels
    return tl.load(states + offsets, mask=present[:, None] & (channels < size), other=0.0)


@kernel()
def store_head(
    states: tl.tensor,
    rows: tl.tensor,
    present: tl.tensor,
    head: tl.tensor,
    values: tl.tensor,
    heads: tl.constexpr,
    size: tl.constexpr,
    width: tl.constexpr,
) -> None:
    channels = tl.arange(0, width)[None, :]
    offsets = (rows.to(tl.int64) * heads + head)[:, None] * size + channels
    tl.store(states + offsets, values.to(states.dtype.element_ty), mask=present[:, None] & (channels < size))


@kernel()
def dot(left: tl.tensor, right: tl.tensor) -> tl.tensor:
    # By default Triton would round float32 inputs to 10 bits.
    return tl.dot(left.to(right.dtype), right, input_precision="ieee")


@kernel()
def accumulate(
    scores: tl.tensor, values: tl.tensor, peak: tl.tensor, total: tl.tensor, output: tl.tensor
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """Add a block of [queries, keys] scores to each query's running maximum, sum of weights and weighted sum."""
    new_peak = tl.maximum(peak, tl.max(scores, 1))
    weights, rescale = tl.exp2(scores - new_peak[:, None]), tl.exp2(peak - new_peak)
    output = tl.dot(weights.to(values.dtype), values, output * rescale[:, None], input_precision="ieee")
    return new_peak, total * rescale + tl.sum(weights, 1), output
