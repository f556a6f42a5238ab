"""The loss of one update, whole or as parts that are normalised only when it is applied."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

from relax_core.algorithms.objective import StepLoss
from relax_core.config import RolloutConfig
from relax_core.offline.losses import DpoLoss, SftLoss, offline_loss
from relax_core.sample import Group, Sample, trainable_trajectories

if TYPE_CHECKING:
    from torch import Tensor

    from relax_core.job_config import JobConfig
    from relax_core.token_sets import TokenSets

UpdateLoss = StepLoss | SftLoss | DpoLoss


def update_loss(samples: Sequence[Sample], config: JobConfig) -> UpdateLoss:
    """Building it needs only the samples' outlines and advantages."""
    return (
        offline_loss(samples, config) if config.is_offline else StepLoss(samples, config, config.rollout_temperature)
    )


def update_batches(groups: Sequence[Group], config: RolloutConfig) -> Iterator[list[Sample]]:
    """The trainable samples of each optimizer step in turn. A trajectory's branches stay together."""
    ordered, size = trainable_trajectories(groups), config.global_batch_size or config.samples_per_step
    for start in range(0, len(ordered), size):
        yield [sample for branches in ordered[start : start + size] for sample in branches]


def offline_batches(groups: Sequence[Group], config: RolloutConfig) -> Iterator[list[Sample]]:
    size = config.global_batch_size or len(groups)
    for start in range(0, len(groups), size):
        yield [sample for group in groups[start : start + size] for sample in group.samples]


@dataclass(frozen=True)
class SummedLoss:
    """Implements `Loss` as sums where `mean` has means, so it does not depend on which other groups that was given."""

    mean: UpdateLoss | None
    """None on a rank that has no samples."""
    temperature: float
    scale: float = 1.0
    """Of the loss alone."""

    def token_sets(self, samples: Sequence[Sample]) -> TokenSets | None:
        return self.mean.token_sets(samples) if isinstance(self.mean, StepLoss) else None

    def __call__(
        self, samples: Sequence[Sample], log_probs: Tensor, entropy: Tensor, *set_log_probs: Tensor
    ) -> tuple[Tensor, dict[str, Tensor]]:
        assert self.mean is not None
        loss, diagnostics = self.mean(samples, log_probs, entropy, *set_log_probs)
        count = self.mean.diagnostic_count
        return loss * (self.scale * self.mean.count), {name: value * count for name, value in diagnostics.items()}
