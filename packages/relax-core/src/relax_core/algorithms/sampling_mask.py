"""Log-probs over the tokens that the sampler could draw: "Keep Sampling Mask" in DeepSeek-V3.2 (arXiv 2512.02556)."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING

import numpy as np

from relax_core.sample import Sample
from relax_core.token_sets import SamplingMask, TokenSets

if TYPE_CHECKING:
    from torch import Tensor


def sampler_sets(samples: Sequence[Sample]) -> TokenSets | None:
    """The sampling masks of the trained tokens, if the samples have any."""
    if all(sample.sampling_mask is None for sample in samples):
        return None
    masks = [
        SamplingMask.empty(s.response_length) if s.sampling_mask is None else s.sampling_mask.at(s.loss_mask)
        for s in samples
    ]
    sizes = np.concatenate([mask.sizes for mask in masks])
    return TokenSets(np.arange(len(sizes)).repeat(sizes), np.concatenate([m.tokens for m in masks], dtype=np.int64))


def set_log_mass(sets: TokenSets, set_log_probs: Tensor, tokens: int) -> Tensor:
    """[tokens]: the log of each set's probability, or 0 where there is none. `set_log_probs` is [entries]."""
    import torch

    rows = torch.from_numpy(sets.rows).to(set_log_probs.device, non_blocking=True)
    zeros = set_log_probs.new_zeros(tokens)
    largest = zeros.scatter_reduce(0, rows, set_log_probs.detach(), "amax", include_self=False)
    sums = zeros.index_add(0, rows, (set_log_probs - largest.index_select(0, rows)).exp())
    return largest + torch.where(sums == 0, 1, sums).log()
