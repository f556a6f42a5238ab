"""Seeded sampling with temperature, top-k and top-p."""

import hashlib
from collections.abc import Sequence

import torch
from torch import Tensor

from relax_backends.engine.scheduler import Job
from relax_core import RunError


def sample(logits: Tensor, jobs: Sequence[Job]) -> list[tuple[int, float]]:
    """Each job's next token and its log-prob, from [jobs, vocabulary]."""
    rows_by_params: dict[tuple[float, float, int], list[int]] = {}
    for row, job in enumerate(jobs):
        params = job.request.sampling
        rows_by_params.setdefault((params.temperature, params.top_p, params.top_k), []).append(row)
    chosen: dict[int, tuple[int, float]] = {}
    for (temperature, top_p, top_k), rows in rows_by_params.items():
        selected = (logits if len(rows_by_params) == 1 else logits[rows]).float()
        log_probs = (selected if temperature in (0, 1) else selected / temperature).log_softmax(-1)
        if temperature == 0:
            tokens = selected.argmax(-1, keepdim=True)
        else:
            draws = torch.tensor([[_draw(jobs[row])] for row in rows], device=logits.device)
            tokens = _pick(log_probs.exp(), draws, top_p, top_k)
        # This is a decode step's only device sync. float64 holds every token id exactly.
        result = torch.cat([tokens.double(), log_probs.gather(1, tokens).double()], dim=1).cpu()
        if result.isnan().any():
            raise RunError("The model's logits are not finite. Resume with a lower --lr, or with --dtype float32.")
        chosen |= {row: (int(token), log_prob) for row, (token, log_prob) in zip(rows, result.tolist(), strict=True)}
    return [chosen[row] for row in range(len(jobs))]


def _draw(job: Job) -> float:
    """A number in (0, 1] that depends on seed and position alone, and so not on batching or pre-emption."""
    digest = hashlib.blake2b(f"{job.request.seed}/{len(job.tokens)}".encode(), digest_size=4).digest()
    return (int.from_bytes(digest) + 1) / 2**32


def _pick(probs: Tensor, draws: Tensor, top_p: float, top_k: int) -> Tensor:
    """Invert each row's cumulative distribution at its draw. Top-p applies to what top-k leaves."""
    order = None
    if 0 < top_k < probs.shape[1]:
        probs, order = probs.topk(top_k)
    elif top_p < 1:
        probs, order = probs.sort(descending=True)
    cumulative = probs.cumsum(-1)
    last = probs.shape[1] - 1
    mass = cumulative[:, -1:]
    if top_p < 1:
        mass = cumulative.gather(1, torch.searchsorted(cumulative, top_p * mass).clamp_(max=last))
    picked = torch.searchsorted(cumulative, draws * mass).clamp_(max=last)
    return picked if order is None else order.gather(1, picked)
