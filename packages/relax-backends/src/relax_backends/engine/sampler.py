"""Seeded sampling with temperature, top-k and top-p. Nothing here waits for the device, so a graph can capture it."""

import hashlib
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from relax_backends.engine.scheduler import Job
from relax_backends.kernels.reference import Kernels
from relax_core import Floats, RunError


def sampling_settings(jobs: Sequence[Job], vocabulary: int, columns: int) -> Floats:
    """[4, columns]: each job's temperature, draw, top-p and top-k. Columns beyond the jobs are greedy."""
    settings = [
        (params.temperature, _draw(job), params.top_p, params.top_k if 0 < params.top_k < vocabulary else vocabulary)
        for job in jobs
        for params in [job.request.sampling]
    ]
    settings += [(0, 1, 1, vocabulary)] * (columns - len(jobs))
    return np.ascontiguousarray(np.array(settings, dtype=np.float32).T)


def ranked_tokens(settings: Floats, vocabulary: int) -> int:
    """How many of the likeliest tokens must be put in order, which is 0 without top-k and top-p. It has few values."""
    temperatures, _, top_p, top_k = settings
    filtered = top_k[(temperatures > 0) & ((top_p < 1) | (top_k < vocabulary))]
    return min(vocabulary, max(64, 1 << (int(filtered.max()) - 1).bit_length())) if len(filtered) else 0


def sample(kernels: Kernels, logits: Tensor, rows: Tensor, settings: Tensor, ranked: int) -> Tensor:
    """[2, columns]: a token from each of these `rows` of the logits, and its log-prob before top-k and top-p."""
    temperatures, draws, top_p, top_k = settings
    drawn = kernels.draw(logits, rows, temperatures, draws)
    if not ranked:
        return drawn
    log_probs = (logits[rows].float() / torch.where(temperatures == 0, 1, temperatures)[:, None]).log_softmax(-1)
    log_probs, order = log_probs.topk(ranked) if ranked < logits.shape[1] else log_probs.sort(descending=True)
    # Invert the cumulative distribution at the draw. Top-p applies to what top-k leaves.
    cumulative, last = log_probs.exp().cumsum(-1), top_k.long().clamp(max=ranked)[:, None] - 1
    last = torch.searchsorted(cumulative, top_p[:, None] * cumulative.gather(1, last)).minimum(last)
    picked = torch.searchsorted(cumulative, draws[:, None] * cumulative.gather(1, last)).minimum(last)
    filtered = torch.stack([order.gather(1, picked)[:, 0].float(), log_probs.gather(1, picked)[:, 0]])
    return torch.where((temperatures > 0) & ((top_p < 1) | (top_k < logits.shape[1])), filtered, drawn)


def read_tokens(drawn: Tensor, count: int) -> list[tuple[int, float]]:
    """The first `count` results of `sample`. This is a step's only wait for the device."""
    tokens, log_probs = drawn.cpu().numpy()[:, :count]
    if np.isnan(log_probs).any():
        raise RunError("The model's logits are not finite. Resume with a lower --lr, or with --dtype float32.")
    return list(zip(tokens.astype(np.int64).tolist(), log_probs.tolist(), strict=True))


def sample_for(kernels: Kernels, logits: Tensor, rows: Sequence[int], jobs: Sequence[Job]) -> list[tuple[int, float]]:
    """Each job's next token and its log-prob, from its row of the logits."""
    columns, vocabulary = -(-len(jobs) // 4) * 4, logits.shape[1]  # Each row of settings is aligned to 16 bytes.
    settings = sampling_settings(jobs, vocabulary, columns)
    padded = torch.tensor([*rows, *[0] * (columns - len(jobs))]).to(logits.device)
    drawn = sample(
        kernels, logits, padded, torch.from_numpy(settings).to(logits.device), ranked_tokens(settings, vocabulary)
    )
    return read_tokens(drawn, len(jobs))


def _draw(job: Job) -> float:
    """A number in (0, 1] that depends on seed and position alone, and so not on batching or pre-emption."""
    digest = hashlib.blake2b(f"{job.request.seed}/{len(job.tokens)}".encode(), digest_size=4).digest()
    return (int.from_bytes(digest) + 1) / 2**32
