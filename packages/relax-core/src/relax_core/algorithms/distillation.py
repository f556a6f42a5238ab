"""Top-k distillation: a divergence over the teacher's likeliest tokens, and one bucket for all the others."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import TYPE_CHECKING

import numpy as np

from relax_core.algorithms.config import Divergence
from relax_core.errors import RunError
from relax_core.sample import Sample
from relax_core.token_sets import TokenSets, TopLogProbs

if TYPE_CHECKING:
    from torch import Tensor

# The last bucket is 1 minus a sum in float32, and below this it is rounding noise. Both models' buckets get it added.
_REST_FLOOR = 1e-5


def teacher_sets(samples: Sequence[Sample]) -> TokenSets:
    tokens = np.concatenate([top.tokens for top in _tops(samples)], dtype=np.int64)
    return TokenSets(np.arange(len(tokens)).repeat(tokens.shape[1]), tokens.ravel())


def teacher_divergence(samples: Sequence[Sample], set_log_probs: Tensor, kind: Divergence) -> Tensor:
    """[tokens], from the policy's log-probs of the `teacher_sets` (Agarwal et al., 2024, on coarser distributions)."""
    import torch

    teacher = torch.from_numpy(np.concatenate([top.log_probs for top in _tops(samples)]))
    teacher, student = teacher.to(set_log_probs, non_blocking=True), set_log_probs.view(teacher.shape)
    # A token that one model cannot give, as when the other's vocabulary has more padding, goes in the last bucket.
    lacking = student.isneginf() | teacher.isneginf()
    student, teacher = (_with_rest(each.masked_fill(lacking, -1e4)) for each in (student, teacher))
    if kind == "jsd":
        mixture = student.logaddexp(teacher) - math.log(2)
        return (_kl(student, mixture) + _kl(teacher, mixture)) / 2
    return _kl(student, teacher) if kind == "reverse_kl" else _kl(teacher, student)


def _tops(samples: Sequence[Sample]) -> list[TopLogProbs]:
    tops = [s.teacher_top_log_probs.at(s.loss_mask) for s in samples if s.teacher_top_log_probs is not None]
    if len(tops) < len(samples):
        raise RunError("opd_log_prob_top_k needs each sample's teacher_top_log_probs.")
    return tops


def _with_rest(log_probs: Tensor) -> Tensor:
    import torch

    rest = 1 - log_probs.exp().sum(1, keepdim=True)
    # Rounding can make it negative. Only its value is corrected, as the other buckets' gradients rely on its own.
    rest = rest - rest.detach().clamp(max=0) + _REST_FLOOR
    return torch.cat([log_probs, rest.log()], dim=1)


def _kl(log_p: Tensor, log_q: Tensor) -> Tensor:
    return (log_p.exp() * (log_p - log_q)).sum(1)
