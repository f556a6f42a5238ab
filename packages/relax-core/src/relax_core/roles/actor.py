"""The Actor role: train on a step's samples and publish the weights."""

from collections.abc import Iterator, Sequence
from pathlib import Path
from statistics import fmean

from relax_core.algorithms.objective import StepLoss
from relax_core.config import RolloutConfig
from relax_core.device import on_device
from relax_core.errors import RunError
from relax_core.metrics import Metrics, prefixed
from relax_core.roles.role import RoleContext
from relax_core.sample import Group, Sample, oldest_version, trainable_trajectories
from relax_core.seams.bus import read_step


class Actor:
    def __init__(self, context: RoleContext) -> None:
        self._config, self._models, self._bus = context.config, context.models, context.bus
        self._trainer = self._models.trainer()
        self._reference = self._models.moving_reference() if self._config.moves_reference else None
        self._version = 0
        self._models.sleep()  # A run begins with the engines' turn.

    async def process(self, step: int) -> Metrics:
        groups = await read_step(self._bus, step, "actor", self._config.loss_fields)
        trainable = [sample for group in groups for sample in group.samples if sample.trainable]
        staleness = step - 1 - oldest_version(trainable, step - 1)
        assert 0 <= staleness <= self._config.max_staleness, f"step {step} has tokens of staleness {staleness}"
        if step <= self._config.num_critic_only_steps:
            return prefixed("train", {"updates": 0, "staleness": staleness} | await self._measure_gap(trainable))
        updates, forwarded = [], 0
        for samples in update_batches(groups, self._config):
            loss = StepLoss(samples, self._config, self._config.rollout_temperature)
            updates.append(await on_device(self._trainer.step, loss.forwarded, loss))
            forwarded += len(loss.forwarded)
        metrics: Metrics = {"updates": len(updates), "samples_forwarded": forwarded, "staleness": staleness}
        if updates:
            metrics |= mean_metrics(updates)
            # Only the first update runs on the weights that the engine had.
            metrics["logprob_gap"] = updates[0]["logprob_gap"]
        return prefixed("train", metrics)

    async def publish(self, version: int) -> None:
        self._version = version
        try:
            await self._models.publish(version)
        finally:
            await on_device(self._models.sleep)

    async def wake(self) -> None:
        await on_device(self._models.wake)

    async def heartbeat(self) -> dict[str, int]:
        return {"version": self._version}

    async def save(self, directory: Path) -> None:
        await on_device(self._trainer.save, directory)
        if self._reference:
            await on_device(self._reference.save, directory)

    async def load(self, directory: Path) -> None:
        await on_device(self._trainer.load, directory)
        if self._reference:
            await on_device(self._reference.load, directory)

    async def _measure_gap(self, samples: list[Sample]) -> Metrics:
        if not samples:
            return {}
        (log_probs,) = await on_device(self._trainer.log_probs, samples[:1], self._config.rollout_temperature)
        return {"logprob_gap": float(abs(log_probs - samples[0].sampler_log_probs)[samples[0].loss_mask].mean())}


class SavedActor:
    """Takes the Actor's place in a job that only evaluates: it publishes a checkpoint without loading a trainer."""

    def __init__(self, context: RoleContext) -> None:
        self._models = context.models
        self._checkpoint: Path | None = None

    async def load(self, directory: Path) -> None:
        self._checkpoint = directory

    async def publish(self, version: int) -> None:
        if self._checkpoint:
            await self._models.publish(version, self._checkpoint)

    async def wake(self) -> None:
        pass

    async def process(self, step: int) -> Metrics:
        raise RunError("A job that only evaluates has no trainer.")

    async def save(self, directory: Path) -> None:
        raise RunError("A job that only evaluates has nothing to save.")


def update_batches(groups: Sequence[Group], config: RolloutConfig) -> Iterator[list[Sample]]:
    """The trainable samples of each optimizer step in turn. A trajectory's branches stay together."""
    ordered, size = trainable_trajectories(groups), config.global_batch_size or config.samples_per_step
    for start in range(0, len(ordered), size):
        yield [sample for branches in ordered[start : start + size] for sample in branches]


def mean_metrics(updates: Sequence[Metrics]) -> Metrics:
    names = dict.fromkeys(name for update in updates for name in update)
    return {name: fmean(update[name] for update in updates if name in update) for name in names}
