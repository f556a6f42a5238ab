"""FlashAttention (Dao et al., 2022) over a prefix tree. It skips blocks that no query sees, and copies no keys.

Keys have up to two parts, a prefix's and the tree's. `block_lists` describes the tables.
"""

from triton import language as tl

from relax_backends.kernels.cuda.launch import LOG2_E, kernel
from relax_backends.kernels.cuda.softmax import accumulate, begin, dot, load_head, product_gradient, scaled, store_head

_LOG2_E = tl.constexpr(LOG2_E)


@kernel("prefix_length")
def forward_kernel(
    query: tl.tensor,
    key: tl.tensor,
    value: tl.tensor,
    prefix_key: tl.tensor,
    prefix_value: tl.tensor,
    prefix_length: int,
    rows: int,
    nodes: tl.tensor,
    lowest: tl.tensor,
    ends: tl.tensor,
    listed: tl.tensor,
    offsets: tl.tensor,
    slots: tl.tensor,
    sinks: tl.tensor,
    output: tl.tensor,
    logsumexp: tl.tensor,
    heads: tl.constexpr,
    key_heads: tl.constexpr,
    size: tl.constexpr,
    width: tl.constexpr,
    value_size: tl.constexpr,
    value_width: tl.constexpr,
    scale: tl.constexpr,
    softcap: tl.constexpr,
    query_block: tl.constexpr,
    key_block: tl.constexpr,
) -> None:
    """Each program handles one head and one block of queries. The last blocks see the most keys, so they go first."""
    head, index = tl.program_id(0), tl.num_programs(1) - 1 - tl.program_id(1)
    key_head, within = head // (heads // key_heads), tl.arange(0, key_block)
    own, everyone = index * query_block + tl.arange(0, query_block), tl.full([query_block], 1, tl.int1)
    every_key = tl.full([key_block], 1, tl.int1)
    queries = load_head(query, own, everyone, head, heads, size, width)
    node, floor = tl.load(nodes + own)[:, None], tl.load(lowest + own)[:, None]
    peak, total = begin(sinks, head + tl.zeros([query_block], tl.int32))
    summed = tl.zeros([query_block, value_width], tl.float32)
    if slots is None:
        for start in range(tl.min(floor), 0, key_block):
            seen = start + within
            keys = load_head(prefix_key, prefix_length + seen, seen < 0, key_head, key_heads, size, width)
            values = load_head(
                prefix_value, prefix_length + seen, seen < 0, key_head, key_heads, value_size, value_width
            )
            visible = (floor <= seen[None, :]) & (seen[None, :] < 0)
            scores = tl.where(visible, scaled(dot(queries, tl.trans(keys)), scale, softcap), -float("inf"))
            peak, total, summed = accumulate(scores, values, peak, total, summed)
    for masked in tl.static_range(2):
        for entry in range(tl.load(offsets + 2 * index + masked), tl.load(offsets + 2 * index + masked + 1)):
            seen = tl.load(listed + entry) * key_block + within
            read = seen
            if slots is not None:
                read = tl.load(slots + seen)
            keys = load_head(key, read, every_key, key_head, key_heads, size, width)
            values = load_head(value, read, every_key, key_head, key_heads, value_size, value_width)
            scores = scaled(dot(queries, tl.trans(keys)), scale, softcap)
            if masked:
                visible = (floor <= seen[None, :]) & (seen[None, :] <= node) & (node < tl.load(ends + seen)[None, :])
                scores = tl.where(visible, scores, -float("inf"))
            peak, total, summed = accumulate(scores, values, peak, total, summed)
    store_head(output, own, everyone, head, summed / total[:, None], heads, value_size, value_width)
    tl.store(logsumexp + head * rows + own, peak + tl.log2(total))


@kernel("prefix_length")
def query_gradient_kernel(
    query: tl.tensor,
    key: tl.tensor,
    value: tl.tensor,
    prefix_key: tl.tensor,
    prefix_value: tl.tensor,
    prefix_length: int,
    rows: int,
    nodes: tl.tensor,
    lowest: tl.tensor,
    ends: tl.tensor,
    listed: tl.tensor,
    offsets: tl.tensor,
    output: tl.tensor,
    logsumexp: tl.tensor,
    grad_output: tl.tensor,
    delta: tl.tensor,
    grad_query: tl.tensor,
    heads: tl.constexpr,
    key_heads: tl.constexpr,
    size: tl.constexpr,
    width: tl.constexpr,
    value_size: tl.constexpr,
    value_width: tl.constexpr,
    scale: tl.constexpr,
    softcap: tl.constexpr,
    query_block: tl.constexpr,
    key_block: tl.constexpr,
) -> None:
    """Walks the blocks as `forward_kernel` does. It also writes `delta`: each output times its gradient."""
    head, index = tl.program_id(0), tl.num_programs(1) - 1 - tl.program_id(1)
    key_head, within = head // (heads // key_heads), tl.arange(0, key_block)
    own, everyone = index * query_block + tl.arange(0, query_block), tl.full([query_block], 1, tl.int1)
    every_key = tl.full([key_block], 1, tl.int1)
    queries = load_head(query, own, everyone, head, heads, size, width)
    node, floor = tl.load(nodes + own)[:, None], tl.load(lowest + own)[:, None]
    grads = load_head(grad_output, own, everyone, head, heads, value_size, value_width)
    deltas = tl.sum(load_head(output, own, everyone, head, heads, value_size, value_width).to(tl.float32) * grads, 1)
    tl.store(delta + head * rows + own, deltas)
    normalizer = tl.load(logsumexp + head * rows + own)[:, None]
    summed = tl.zeros([query_block, width], tl.float32)
    for start in range(tl.min(floor), 0, key_block):
        seen = start + within
        keys = load_head(prefix_key, prefix_length + seen, seen < 0, key_head, key_heads, size, width)
        values = load_head(prefix_value, prefix_length + seen, seen < 0, key_head, key_heads, value_size, value_width)
        scores = scaled(dot(queries, tl.trans(keys)), scale, softcap)
        weights = tl.where((floor <= seen[None, :]) & (seen[None, :] < 0), tl.exp2(scores - normalizer), 0)
        summed += dot(
            product_gradient(weights * (dot(grads, tl.trans(values)) - deltas[:, None]), scores, softcap), keys
        )
    for masked in tl.static_range(2):
        for entry in range(tl.load(offsets + 2 * index + masked), tl.load(offsets + 2 * index + masked + 1)):
            seen = tl.load(listed + entry) * key_block + within
            keys = load_head(key, seen, every_key, key_head, key_heads, size, width)
            values = load_head(value, seen, every_key, key_head, key_heads, value_size, value_width)
            scores = scaled(dot(queries, tl.trans(keys)), scale, softcap)
            weights = tl.exp2(scores - normalizer)
            if masked:
                visible = (floor <= seen[None, :]) & (seen[None, :] <= node) & (node < tl.load(ends + seen)[None, :])
                weights = tl.where(visible, weights, 0)
            grad_scores = weights * (dot(grads, tl.trans(values)) - deltas[:, None])
            summed += dot(product_gradient(grad_scores, scores, softcap), keys)
    store_head(grad_query, own, everyone, head, summed * (scale / _LOG2_E), heads, size, width)


@kernel("key_count", "is_prefix")
def key_gradient_kernel(
    query: tl.tensor,
    key: tl.tensor,
    value: tl.tensor,
    nodes: tl.tensor,
    lowest: tl.tensor,
    ends: tl.tensor,
    listed: tl.tensor,
    pieces: tl.tensor,
    logsumexp: tl.tensor,
    grad_output: tl.tensor,
    delta: tl.tensor,
    grad_key: tl.tensor,
    grad_value: tl.tensor,
    rows: int,
    key_count: int,
    is_prefix: int,
    heads: tl.constexpr,
    key_heads: tl.constexpr,
    size: tl.constexpr,
    width: tl.constexpr,
    value_size: tl.constexpr,
    value_width: tl.constexpr,
    scale: tl.constexpr,
    softcap: tl.constexpr,
    query_block: tl.constexpr,
    key_block: tl.constexpr,
) -> None:
    """Each program handles one key head and one of the `Pieces`."""
    key_head, piece = tl.program_id(0), tl.num_programs(1) - 1 - tl.program_id(1)
    own = tl.load(pieces + 4 * piece) * key_block + tl.arange(0, key_block)
    present, everyone = own < key_count, tl.full([query_block], 1, tl.int1)
    keys = load_head(key, own, present, key_head, key_heads, size, width)
    values = load_head(value, own, present, key_head, key_heads, value_size, value_width)
    seen = (own - is_prefix * key_count)[:, None]
    end = tl.where(present, tl.load(ends + own, mask=present & (is_prefix == 0), other=rows), 0)[:, None]
    key_sum, value_sum = tl.zeros([key_block, width], tl.float32), tl.zeros([key_block, value_width], tl.float32)
    for masked in tl.static_range(2):
        first, last = tl.load(pieces + 4 * piece + 1 + masked), tl.load(pieces + 4 * piece + 2 + masked)
        # One loop over the blocks and the group's heads, so that the next turn's loads always overlap this one.
        for turn in range(first * (heads // key_heads), last * (heads // key_heads)):
            head = key_head * (heads // key_heads) + turn % (heads // key_heads)
            seeing = tl.load(listed + turn // (heads // key_heads)) * query_block + tl.arange(0, query_block)
            queries = load_head(query, seeing, everyone, head, heads, size, width)
            grads = load_head(grad_output, seeing, everyone, head, heads, value_size, value_width)
            scores = scaled(dot(keys, tl.trans(queries)), scale, softcap)
            weights = tl.exp2(scores - tl.load(logsumexp + head * rows + seeing)[None, :])
            if masked:
                node = tl.load(nodes + seeing)[None, :]
                visible = (tl.load(lowest + seeing)[None, :] <= seen) & (seen <= node) & (node < end)
                weights = tl.where(visible, weights, 0)
            value_sum += dot(weights, grads)
            grad_scores = weights * (dot(values, tl.trans(grads)) - tl.load(delta + head * rows + seeing)[None, :])
            key_sum += dot(product_gradient(grad_scores, scores, softcap), queries)
    written = piece * key_block + tl.arange(0, key_block)
    store_head(grad_key, written, present, key_head, key_sum * (scale / _LOG2_E), key_heads, size, width)
    store_head(grad_value, written, present, key_head, value_sum, key_heads, value_size, value_width)


@kernel("count")
def sum_pieces_kernel(
    gradient: tl.tensor, further: tl.tensor, count: int, elements: tl.constexpr, block: tl.constexpr
) -> None:
    """Adds a key block's further pieces to its first. A piece has `elements` values."""
    if tl.program_id(0) < count:
        entry, within = further + 3 * tl.program_id(0), tl.program_id(1) * block + tl.arange(0, block)
        first, present = gradient + tl.load(entry).to(tl.int64) * elements + within, within < elements
        summed = tl.load(first, mask=present).to(tl.float32)
        for piece in range(tl.load(entry + 1).to(tl.int64), tl.load(entry + 2)):
            summed += tl.load(gradient + piece * elements + within, mask=present).to(tl.float32)
        tl.store(first, summed.to(gradient.dtype.element_ty), mask=present)
