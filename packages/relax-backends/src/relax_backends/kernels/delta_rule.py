"""The gated delta rule in chunks (Yang et al., 2024), over a tree.

Within a chunk it is a few matmuls, which run for all chunks at once. Only the scan of the states is sequential.
"""

from collections.abc import Callable, Sequence
from functools import partial

import torch
from torch import Tensor
from torch.nn import functional
from torch.utils.checkpoint import checkpoint

from relax_backends.kernels.chains import Chains, Chunks

Scan = Callable[[Tensor, Tensor, Tensor, Tensor, Tensor, Tensor], tuple[Tensor, Tensor]]

LONGEST_CHUNK = 64
WORKSPACE_BYTES = 2**31
"""Heads take turns if their temporary tensors would be larger than this."""


def workspace_bytes(chunks: int, chunk_size: int, size: int, value_size: int, itemsize: int) -> int:
    """What one head takes in the backward pass."""
    per_row = (7 * size + 7 * value_size) * itemsize + 28 * chunk_size
    return chunks * (chunk_size * per_row + (12 + 2 * itemsize) * size * value_size)


def chunked_delta_rule(scan: Scan, inputs: Sequence[Tensor], initial: Tensor, chains: Chains) -> tuple[Tensor, Tensor]:
    """`Kernels.delta_rule`. It keeps only its inputs for the backward pass."""
    chunks = chains.chunks(LONGEST_CHUNK if chains.mean_length > LONGEST_CHUNK / 2 else LONGEST_CHUNK // 4)
    (_, key_heads, size), (_, heads, value_size) = inputs[1].shape, inputs[2].shape
    needed = heads * workspace_bytes(len(chunks.rows), chunks.rows.shape[1], size, value_size, inputs[2].itemsize)
    divisors = [count for count in range(1, key_heads + 1) if key_heads % count == 0]
    turns = next((count for count in divisors if needed <= count * WORKSPACE_BYTES), key_heads)
    run: Callable[..., tuple[Tensor, Tensor]] = partial(_some_heads, scan, chunks)
    if torch.is_grad_enabled():
        run = partial(checkpoint, run, use_reentrant=False, preserve_rng_state=False)
    results = [run(*parts) for parts in zip(*(part.chunk(turns, dim=1) for part in (*inputs, initial)), strict=True)]
    return torch.cat([output for output, _ in results], dim=1), torch.cat([kept for _, kept in results], dim=1)


def _some_heads(scan: Scan, chunks: Chunks, *inputs: Tensor) -> tuple[Tensor, Tensor]:
    def by_chunk(rows: Tensor) -> Tensor:
        """[chunks, heads, chunk size, ...]. The zeros that fill a chunk leave its state as it is."""
        filled = functional.pad(rows, (0, 0) * (rows.ndim - 1) + (0, 1)).index_select(0, chunks.rows.flatten())
        return filled.view(*chunks.rows.shape, *rows.shape[1:]).transpose(1, 2).contiguous()

    (query, key, value, log_decay, rate), initial = map(by_chunk, inputs[:5]), inputs[5]
    dtype, (_, heads, size, _) = value.dtype, value.shape
    query, key = (part.repeat_interleave(heads // key.shape[1], dim=1) for part in (query, key))
    total, rate = log_decay.cumsum(-1)[..., None], rate[..., None]
    identity = torch.eye(size, device=value.device)
    # Entry (i, j) is what is left at row i of what row j wrote.
    fading = (total - total.mT).masked_fill(identity.cumsum(0) == 0, -torch.inf).exp()
    # A row's update depends on the earlier updates in its chunk, so together they solve a triangular system.
    overlaps = (key @ key.mT) * fading * rate
    mixing = torch.linalg.solve_triangular(overlaps, identity.expand_as(overlaps), upper=False, unitriangular=True)
    mixing = mixing * rate.mT
    fresh, reading = mixing.to(dtype) @ value, (mixing * total.exp().mT).to(dtype) @ key
    writing = key * (total[:, :, -1:] - total).exp().to(dtype)
    states, updates = scan(fresh, reading, writing, total[:, :, -1, 0].exp(), initial, chunks.table)
    before = states.to(dtype).index_select(0, chunks.table[:, 2])
    output = (query * total.exp().to(dtype)) @ before + ((query @ key.mT) * fading).to(dtype) @ updates
    return output.transpose(1, 2).flatten(0, 1).index_select(0, chunks.places), states.index_select(0, chunks.kept)


def scan(
    fresh: Tensor, reading: Tensor, writing: Tensor, decays: Tensor, initial: Tensor, table: Tensor
) -> tuple[Tensor, Tensor]:
    """Every float32 state, numbered as in `Chunks`, and each chunk's updates."""
    states, updates = list(initial), []
    parts = (part.float() for part in (fresh, reading, writing, decays[..., None, None]))
    for source, own, reads, writes, decay in zip(table[:, 2].tolist(), *parts, strict=True):
        updates.append(own - reads @ states[source])
        states.append(decay * states[source] + writes.mT @ updates[-1])
    return torch.stack(states), torch.stack(updates).to(fresh.dtype)
