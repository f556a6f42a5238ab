"""Seeded sampling inside an SGLang server. Logits, temperature and log-probs stay SGLang's own.

SGLang's samplers respect a seed only with slower, batch-invariant GPU kernels, and they apply top-p to the whole
distribution instead of to what top-k leaves.
"""

import random
from importlib import import_module
from typing import Any

import torch
from torch import Tensor

# Probabilities are summed as integers. A float sum may differ between tensor-parallel ranks, which must agree.
_UNIT = 2.0**44


def install() -> None:
    """Replace the `pytorch` sampling backend, the one that SGLang allows on every device."""
    sampler: Any = import_module("sglang.srt.layers.sampler")
    batch_info = import_module("sglang.srt.sampling.sampling_batch_info").SamplingBatchInfo
    original_from_batch = batch_info.from_schedule_batch
    original_sample = sampler.Sampler._sample_from_probs

    def in_use() -> bool:
        return bool(sampler.get_exec().kernel.sampling_backend == "pytorch")

    def with_seeds(batch: Any, vocab_size: int) -> Any:
        info = original_from_batch(batch, vocab_size)
        if in_use():
            # Another client's request has no seed. Its id is used instead, which is the same on every rank.
            asked = [(request.sampling_params.sampling_seed, request.rid) for request in batch.reqs]
            seeds = [random.Random(rid).getrandbits(63) if seed is None else seed for seed, rid in asked]
            host = torch.tensor(seeds, dtype=torch.int64, pin_memory=info.top_ks.is_cuda)
            info.sampling_seed = host.to(info.top_ks.device, non_blocking=True)
        return info

    def sample(self: Any, probs: Tensor, info: Any, positions: Tensor, unfiltered: bool) -> Any:
        if not in_use() or info.sampling_seed is None:
            return original_sample(self, probs, info, positions, unfiltered)
        draws = uniform(info.sampling_seed, positions)
        if unfiltered:
            kept, tokens = probs, pick(probs, draws)
        else:
            kept = truncated(probs, info.top_ks, info.top_ps, min(info.max_top_k or probs.shape[1], probs.shape[1]))
            tokens = torch.where(info.top_ks == 1, probs.argmax(-1), pick(kept, draws))
        if (masked := info.sampling_mask_batch_indices) is None:
            return tokens.int(), None
        return tokens.int(), sampler._SamplingMaskCapture(kept.index_select(0, masked), None, None, masked)

    batch_info.from_schedule_batch = staticmethod(with_seeds)
    sampler.Sampler._sample_from_probs = sample


def uniform(seeds: Tensor, positions: Tensor) -> Tensor:
    """A number in [0, 1) for each seed and position, by SplitMix64 (Steele et al., 2014). All are [rows]."""
    state = _mix(seeds) + (positions.long() + 1) * _signed(0x9E3779B97F4A7C15)
    return _shift_right(_mix(state), 16).double() / 2**48


def truncated(probs: Tensor, top_ks: Tensor, top_ps: Tensor, width: int) -> Tensor:
    """Zero what top-k drops, and then top-p, in [rows, vocabulary]. Ties stay. `width` is the largest top-k."""
    best = probs.topk(width).values if width < probs.shape[1] else probs.sort(descending=True).values
    cumulative = _cumulative(best)
    last = top_ks.long().clamp(max=width)[:, None] - 1
    nucleus = (cumulative.gather(1, last) * top_ps.double()[:, None]).ceil().long()
    last = torch.minimum(last, torch.searchsorted(cumulative, nucleus))
    return probs.masked_fill(probs < best.gather(1, last), 0)


def pick(probs: Tensor, draws: Tensor) -> Tensor:
    """Invert each row's cumulative distribution at its draw, in the vocabulary's order whatever the batch holds."""
    cumulative = _cumulative(probs)
    targets = (cumulative[:, -1:] * draws[:, None]).long()
    # Only logits that are not finite need the clamp. Their log-probs then report them.
    return torch.searchsorted(cumulative, targets, right=True)[:, 0].clamp_(max=probs.shape[1] - 1)


def _cumulative(probs: Tensor) -> Tensor:
    return (probs.float() * _UNIT).long().cumsum_(-1)


def _mix(bits: Tensor) -> Tensor:
    bits = (bits ^ _shift_right(bits, 30)) * _signed(0xBF58476D1CE4E5B9)
    bits = (bits ^ _shift_right(bits, 27)) * _signed(0x94D049BB133111EB)
    return bits ^ _shift_right(bits, 31)


def _shift_right(bits: Tensor, count: int) -> Tensor:
    """A logical shift, as if the bits were unsigned."""
    return (bits >> count) & ((1 << (64 - count)) - 1)


def _signed(value: int) -> int:
    return value - 2**64
