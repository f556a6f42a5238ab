"""The parts of the objective that read more than the sampled token's log-prob. One pass of the head serves both."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Self

import numpy as np

from relax_core.algorithms.config import AlgorithmConfig
from relax_core.algorithms.distillation import teacher_divergence, teacher_sets
from relax_core.algorithms.interface import LossInputs
from relax_core.algorithms.sampling_mask import sampler_sets, set_log_mass
from relax_core.errors import RunError
from relax_core.sample import Sample
from relax_core.token_sets import TokenSets

if TYPE_CHECKING:
    from torch import Tensor


def wanted_sets(samples: Sequence[Sample], config: AlgorithmConfig) -> TokenSets | None:
    """The sampler's sets, and then the teacher's."""
    masks = sampler_sets(samples)
    if not config.opd_log_prob_top_k:
        return masks
    top = teacher_sets(samples)
    return top if masks is None else TokenSets(*map(np.concatenate, zip(masks, top, strict=True)))


@dataclass(frozen=True)
class SetTerms:
    """Each is [tokens], with a gradient, or None where its feature is off."""

    log_mass: Tensor | None
    """The log of the policy's probability of the sampling mask."""
    divergence: Tensor | None

    @classmethod
    def of(cls, samples: Sequence[Sample], set_log_probs: Tensor | None, config: AlgorithmConfig) -> Self:
        masks, k = sampler_sets(samples), config.opd_log_prob_top_k
        if masks is None and not k:
            return cls(None, None)
        if set_log_probs is None:
            setting = "opd_log_prob_top_k" if k else "keep_sampling_mask"
            raise RunError(f"{setting} needs a trainer that scores the loss's token_sets, and passes it the result.")
        split, tokens = 0 if masks is None else len(masks.rows), sum(sample.response_length for sample in samples)
        return cls(
            None if masks is None else set_log_mass(masks, set_log_probs[:split], tokens),
            teacher_divergence(samples, set_log_probs[split:], config.opd_kl_type) if k else None,
        )

    def renormalised(self, log_probs: Tensor) -> Tensor:
        return log_probs if self.log_mass is None else log_probs - self.log_mass

    def with_reference(self, inputs: LossInputs) -> LossInputs:
        """Shift the reference as the policy was, so that their difference is still over the whole vocabulary."""
        if self.log_mass is None or inputs.ref_log_probs is None:
            return inputs
        return replace(inputs, ref_log_probs=inputs.ref_log_probs - self.log_mass.detach())

    def for_kl(self, inputs: LossInputs) -> LossInputs:
        """The same values, with the gradient of the whole vocabulary's log-probs.

        Within a mask of one token the log-prob is constant, so a KL term could not pull a collapsed policy back.
        """
        if self.log_mass is None:
            return inputs
        return replace(inputs, log_probs=inputs.log_probs + (self.log_mass - self.log_mass.detach()))
