"""The online softmax that the attention kernels share. Scores are in units of log 2."""

from triton import language as tl

from relax_backends.kernels.cuda.launch import LOG2_E, kernel

NOTHING_SEEN = tl.constexpr(-1e30)
"""The running maximum at the start. It is finite, so that a block with no visible key gives zeros and not NaN."""
_LOG2_E = tl.constexpr(LOG2_E)


@kernel()
def begin(sinks: tl.tensor, head: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """The running maximum and sum of weights at the start, for the queries of the heads `head`."""
    peak = tl.full(head.shape, NOTHING_SEEN, tl.float32)
    if sinks is not None:
        peak = tl.load(sinks + head).to(tl.float32) * _LOG2_E
    return peak, tl.full(head.shape, 1, tl.float32)


@kernel()
def scaled(products: tl.tensor, scale: tl.constexpr, softcap: tl.constexpr) -> tl.tensor:
    scores = products * scale
    if softcap > 0:
        scores = softcap * (2 * tl.sigmoid(scores * (2 / softcap)) - 1)
    return scores


@kernel()
def product_gradient(grad: tl.tensor, scores: tl.tensor, softcap: tl.constexpr) -> tl.tensor:
    """The gradient of `scaled`, but for the factor of the scale."""
    if softcap > 0:
        grad *= 1 - (scores / softcap) * (scores / softcap)
    return grad


@kernel()
def load_channels(
    states: tl.tensor, starts: tl.tensor, present: tl.tensor, size: tl.constexpr, width: tl.constexpr
) -> tl.tensor:
    """[rows, width], with `size` channels from each of `starts`. What is not `present` is zero."""
    channels = tl.arange(0, width)[None, :]
    return tl.load(states + starts[:, None] + channels, mask=present[:, None] & (channels < size), other=0.0)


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
    """`load_channels` for one head of [tokens, heads, size]."""
    return load_channels(states, (rows.to(tl.int64) * heads + head) * size, present, size, width)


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
