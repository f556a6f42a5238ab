"""Seeded sampling with temperature, top-k and top-p. Nothing here waits for the device, so a graph can capture it."""

import hashlib
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from relax_backends.engine.scheduler import Job
from relax_backends.kernels.reference import Kernels
from relax_core import Floats, RunError


class Ranking(NamedTuple):
    """The shape of the sampler's work, and so part of a graph's key. It has few values."""

    ranked: int
    """How many of the likeliest tokens must be put in order, which is 0 without top-k and top-p."""
    returned: int
    """How many of those go back to the host, for sampling masks."""


def sampling_settings(jobs: Sequence[Job], vocabulary: int, columns: int) -> Floats:
    """[4, columns]: each job's temperature, draw, top-p and top-k. Columns beyond the jobs are greedy."""
    settings = [
        (
            params.temperature,
            uniform_draw(job),
            params.top_p,
            params.top_k if 0 < params.top_k < vocabulary else vocabulary,
        )
        for job in jobs
        for params in [job.request.sampling]
    ]
    settings += [(0, 1, 1, vocabulary)] * (columns - len(jobs))
    return np.ascontiguousarray(np.array(settings, dtype=np.float32).T)


def ranking_for(jobs: Sequence[Job], settings: Floats, vocabulary: int) -> Ranking:
    def rounded(top_k: float) -> int:
        return min(vocabulary, max(64, 1 << (int(top_k) - 1).bit_length())) if top_k else 0

    temperatures, _, top_p, top_k = settings
    if not (ranked := rounded(top_k[(temperatures > 0) & ((top_p < 1) | (top_k < vocabulary))].max(initial=0))):
        return Ranking(0, 0)
    masked = max((job.request.sampling.top_k for job in jobs if job.request.return_sampling_mask), default=0)
    return Ranking(ranked, min(ranked, rounded(masked)))


def sample(kernels: Kernels, logits: Tensor, rows: Tensor, settings: Tensor, ranking: Ranking) -> Tensor:
    """[2, columns]: a token from each of these `rows` of the logits, and its log-prob before top-k and top-p.

    For sampling masks more rows follow: the set's size, the log of its probability, and the likeliest tokens in order.
    """
    (temperatures, draws, top_p, top_k), (ranked, returned) = settings, ranking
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
    is_filtered = (temperatures > 0) & ((top_p < 1) | (top_k < logits.shape[1]))
    drawn = torch.where(is_filtered, filtered, drawn)
    if not returned:
        return drawn
    masks = torch.cat([last + 1.0, cumulative.gather(1, last).log(), order[:, :returned].float()], dim=1)
    return torch.cat([drawn, masks.T * is_filtered])


def read_tokens(drawn: Tensor, jobs: Sequence[Job]) -> list[tuple[int, float]]:
    """The jobs' results of `sample`, whose sampling masks it gives them. This is a step's only wait for the device."""
    results = drawn.cpu().numpy()[:, : len(jobs)]
    tokens, log_probs = results[:2]
    if np.isnan(log_probs).any():
        raise RunError("The model's logits are not finite. Resume with a lower --lr, or with --dtype float32.")
    for column, job in enumerate(jobs):
        if job.request.return_sampling_mask:
            size, log_mass = results[2:4, column] if len(results) > 2 else (0, 0)
            job.sampling_masks.append((results[4 : 4 + int(size), column].astype(np.int32), float(log_mass)))
    return list(zip(tokens.astype(np.int64).tolist(), log_probs.tolist(), strict=True))


def sample_for(kernels: Kernels, logits: Tensor, rows: Sequence[int], jobs: Sequence[Job]) -> list[tuple[int, float]]:
    """Each job's next token and its log-prob, from its row of the logits."""
    columns, vocabulary = -(-len(jobs) // 4) * 4, logits.shape[1]  # Each row of settings is aligned to 16 bytes.
    settings = sampling_settings(jobs, vocabulary, columns)
    padded = torch.tensor([*rows, *[0] * (columns - len(jobs))]).to(logits.device)
    ranking = ranking_for(jobs, settings, vocabulary)
    return read_tokens(sample(kernels, logits, padded, torch.from_numpy(settings).to(logits.device), ranking), jobs)


def uniform_draw(job: Job, ahead: int = 0) -> float:
    """A number in (0, 1] that depends on seed and position alone, and so not on batching or pre-emption."""
    digest = hashlib.blake2b(f"{job.request.seed}/{len(job.tokens) + ahead}".encode(), digest_size=4).digest()
    return (int.from_bytes(digest) + 1) / 2**32
