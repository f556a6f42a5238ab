"""What a pass asks of the LM head, and how the answers get back to the samples."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np
import torch
from torch import Tensor

from relax_core import Floats, Loss, Sample, TokenSets, TopLogProbs, sampler_sets, set_log_mass

Scores = tuple[Tensor, ...]
"""The trained tokens' log-probs and entropies, both [tokens], and then the answer to an `Extra`, if there is one."""
Extra = TokenSets | int | None
"""Token sets, whose answer is [entries] log-probs. Or a k, whose answer is as from `likeliest`, with no gradient."""


@dataclass(frozen=True)
class Scoring:
    temperature: float
    token_sets: Callable[[Sequence[Sample]], TokenSets | None] | None = None
    top_k: int = 0

    @classmethod
    def for_loss(cls, loss: Loss) -> Self:
        return cls(loss.temperature, getattr(loss, "token_sets", None))

    @classmethod
    def for_log_probs(cls, temperature: float, *, is_policy: bool) -> Self:
        return cls(temperature, sampler_sets if is_policy else None)

    def extra(self, samples: Sequence[Sample]) -> Extra:
        if not samples:
            return None
        return self.token_sets(samples) if self.token_sets else self.top_k or None

    def result(self, samples: Sequence[Sample], scores: Scores) -> Tensor:
        """Of a pass that does not train: [tokens] log-probs, or [tokens, 1 + 2 k] with the likeliest after them."""
        log_probs, _, *answer = scores
        if isinstance(sets := self.extra(samples), TokenSets):
            return log_probs - set_log_mass(sets, answer[0], len(log_probs))
        return torch.cat([log_probs[:, None], answer[0].flatten(1)], dim=1) if answer else log_probs

    def by_sample(
        self, samples: Sequence[Sample], batches: Sequence[tuple[list[Sample], Tensor]]
    ) -> dict[Sample, Floats]:
        """Each distinct sample's rows of the micro-batches' `result`s. A sample that is in none gets zeros."""
        columns = (1 + 2 * self.top_k,) if self.top_k else ()
        found = {sample: np.zeros((sample.response_length, *columns), dtype=np.float32) for sample in samples}
        for batch, result in batches:
            parts = result.cpu().split([sample.response_length for sample in batch])
            found.update(zip(batch, (part.numpy() for part in parts), strict=True))
        return found


def aligned(samples: Sequence[Sample], results: Sequence[Floats]) -> list[Floats]:
    """Put each sample's log-probs at its trained tokens' positions. Other positions get zeros."""
    arrays = [np.zeros(len(sample.tokens), dtype=np.float32) for sample in samples]
    for sample, array, result in zip(samples, arrays, results, strict=True):
        array[sample.loss_mask] = result
    return arrays


def aligned_with_top(samples: Sequence[Sample], results: Sequence[Floats]) -> tuple[list[Floats], list[TopLogProbs]]:
    tops = [
        TopLogProbs(sample.loss_mask.copy(), tokens.astype(np.int32), log_probs.copy())
        for sample, result in zip(samples, results, strict=True)
        for log_probs, tokens in [np.split(result[:, 1:], 2, axis=1)]
    ]
    return aligned(samples, [result[:, 0] for result in results]), tops
