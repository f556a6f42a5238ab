"""The Actor role: train on a step's samples and publish the weights."""

from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from statistics import fmean

from relax_core.algorithms.config import AlgorithmConfig
from relax_core.algorithms.objective import StepLoss
from relax_core.config import RolloutConfig
from relax_core.device import on_device
from relax_core.metrics import Metrics, prefixed
from relax_core.roles.plan import needed_fields
from relax_core.sample import Group, Sample, oldest_version, trainable_trajectories
from relax_core.seams.bus import SampleBus, read_step
from relax_core.seams.trainer import Trainer
from relax_core.seams.weights import NamedTensors, WeightSync


class Actor:
    def __init__(
        self,
        config: AlgorithmConfig,
        batches: RolloutConfig,
        *,
        trainer: Trainer,
        bus: SampleBus,
        sync: WeightSync,
        weights: Callable[[], NamedTensors] | None = None,
    ) -> None:
        """`weights` streams what the engines get, where that is not `trainer.weights`."""
        self._weights = weights or trainer.weights
        self._config = config
        self._batches = batches
        self._trainer = trainer
        self._bus = bus
        self._sync = sync

    async def process(self, step: int) -> Metrics:
        groups = await read_step(self._bus, step, "actor", needed_fields(self._config, self._batches))
        trainable = [sample for group in groups for sample in group.samples if sample.trainable]
        staleness = step - 1 - oldest_version(trainable, step - 1)
        assert 0 <= staleness <= self._batches.max_staleness, f"step {step} has tokens of staleness {staleness}"
        if step <= self._config.num_critic_only_steps:
            return prefixed("train", {"updates": 0, "staleness": staleness} | await self._measure_gap(trainable))
        updates, forwarded = [], 0
        for samples in update_batches(groups, self._batches):
            loss = StepLoss(samples, self._config, self._batches.rollout_temperature)
            updates.append(await on_device(self._trainer.step, loss.forwarded, loss))
            forwarded += len(loss.forwarded)
        metrics: Metrics = {"updates": len(updates), "samples_forwarded": forwarded, "staleness": staleness}
        if updates:
            metrics |= mean_figures(updates)
            # Only the first update runs on the weights that the engine had.
            metrics["logprob_gap"] = updates[0]["logprob_gap"]
        return prefixed("train", metrics)

    async def publish(self, version: int) -> None:
        await self._sync.publish(version, self._weights)

    async def save(self, directory: Path) -> None:
        await on_device(self._trainer.save, directory)

    async def load(self, directory: Path) -> None:
        await on_device(self._trainer.load, directory)

    async def _measure_gap(self, samples: list[Sample]) -> Metrics:
        if not samples:
            return {}
        (log_probs,) = await on_device(self._trainer.log_probs, samples[:1], self._batches.rollout_temperature)
        return {"logprob_gap": float(abs(log_probs - samples[0].rollout_log_probs)[samples[0].loss_mask].mean())}


def update_batches(groups: Sequence[Group], config: RolloutConfig) -> Iterator[list[Sample]]:
    """The trainable samples of each optimizer step in turn. A trajectory's branches stay together."""
    ordered, size = trainable_trajectories(groups), config.global_batch_size or config.samples_per_step
    for start in range(0, len(ordered), size):
        yield [sample for branches in ordered[start : start + size] for sample in branches]


def mean_figures(updates: Sequence[Metrics]) -> Metrics:
    return {name: fmean(update[name] for update in updates) for name in updates[0]} if updates else {}
