"""The Critic role: value each sampled token, and learn from the returns that follow from those values."""

import logging
from pathlib import Path

import numpy as np

from relax_core.algorithms.objective import ValueLoss
from relax_core.algorithms.update_loss import update_batches
from relax_core.device import on_device
from relax_core.metrics import Metrics, prefixed
from relax_core.roles.actor import mean_metrics
from relax_core.roles.role import RoleContext
from relax_core.roles.saver import Saver
from relax_core.sample import Sample, sampled_values
from relax_core.sample_parts import Part
from relax_core.seams.bus import read_step

logger = logging.getLogger(__name__)

_FOLDER = "critic"
_PARTS: tuple[Part, ...] = ("tokens", "media")


class Critic(Saver):
    """`process` comes before the Advantages role, and `learn` beside the Actor's update."""

    def __init__(self, context: RoleContext) -> None:
        self._config, self._bus, self._trainer = context.config, context.bus, context.models.critic()
        super().__init__(context.models, [self._trainer], _FOLDER)

    async def process(self, step: int) -> Metrics:
        groups = await read_step(self._bus, step, "critic", parts=_PARTS)
        samples = [sample for group in groups for sample in group.samples if sample.trainable]
        found = dict(zip(samples, await on_device(self._trainer.values, samples), strict=True))
        for sample in (sample for group in groups for sample in group.samples):
            sample.values = found.get(sample, np.zeros_like(sample.rollout_log_probs))
        await self._bus.write_back(step, groups, "values")
        return {}

    async def learn(self, step: int) -> Metrics:
        groups = await read_step(self._bus, step, "critic_learning", ["values", "returns"], parts=_PARTS)
        if not (batches := list(update_batches(groups, self._config))):
            return {}
        updates = [await on_device(self._trainer.step, batch, ValueLoss(batch, self._config)) for batch in batches]
        return prefixed("critic", mean_metrics(updates) | _fit([sample for batch in batches for sample in batch]))

    async def load(self, directory: Path) -> None:
        if (directory / _FOLDER).exists():
            await on_device(self._trainer.load, directory / _FOLDER)
        else:
            logger.warning("The checkpoint was trained without a critic, so this one begins untrained.")


def _fit(samples: list[Sample]) -> Metrics:
    """How well the values, from before the critic saw these samples, predicted the returns."""
    values, returns = sampled_values(samples, "values"), sampled_values(samples, "returns")
    metrics = {"value": float(values.mean())}
    if returns.std() > 1e-6:
        metrics["explained_variance"] = float(1 - (returns - values).var() / returns.var())
    return metrics
