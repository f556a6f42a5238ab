"""The Actor role: train on a step's samples and publish the weights."""

from collections import Counter
from collections.abc import Callable, Sequence
from pathlib import Path
from statistics import fmean
from time import perf_counter
from typing import Any, NamedTuple, cast

from relax_core.algorithms.objective import StepLoss
from relax_core.algorithms.update_loss import SummedLoss, update_loss
from relax_core.dealing import Deal, Hand
from relax_core.device import on_device
from relax_core.errors import RunError
from relax_core.metrics import Metrics, prefixed
from relax_core.roles.role import RoleContext
from relax_core.roles.saver import Saver
from relax_core.roles.shares import ShareReader, trainers_share
from relax_core.sample import Sample
from relax_core.sample_parts import WHOLE
from relax_core.seams.trainer import Loss, StreamingTrainer


class Normalisers(NamedTuple):
    """What a whole update's loss and diagnostics are means of."""

    loss: int
    diagnostics: int


class Actor(Saver):
    """`relax_core.feed.Feed` calls it: `fetch` and `accumulate` for each early round, then `fetch` and `process`."""

    def __init__(self, context: RoleContext) -> None:
        self._config, self._models = config, _ = context.config, context.models
        self._trainer = cast(StreamingTrainer, self._models.trainer())
        self._reference = self._models.moving_reference() if config.moves_reference else None
        self._share = trainers_share(context)
        # A user's loss or trainer may read anything of a sample.
        is_ours = self._share and config.has_built_in_algorithm
        parts = ("tokens", "sampling", "media") if is_ours else WHOLE
        self._reader = ShareReader(context.bus, self._share, config.actor_fields, parts)
        self._hands: list[Hand] = []
        self._sums: Counter[str] = Counter()
        self._busy_seconds = 0.0
        super().__init__(self._models, [self._trainer, *filter(None, [self._reference])])
        self._version = 0
        self._models.sleep()  # A run begins with the engines' turn.

    async def ranks(self) -> int | None:
        """How many shares a step is dealt into. None if every rank takes all of it."""
        return self._share.count if self._share else None

    async def fetch(self, step: int, deals: Sequence[Deal], begins: bool) -> None:
        """Read this rank's samples. If this `begins` the step, discard what an earlier attempt at it accumulated."""
        if begins:
            self._busy_seconds = 0.0
            if self._sums:
                await on_device(self._trainer.discard)
                self._sums.clear()
        self._hands = await self._reader.read(step, deals)

    async def accumulate(self, step: int) -> None:
        (hand,), self._hands = self._hands, []
        self._sums.update(await self._timed(self._trainer.accumulate, hand.own, self._summed_loss(hand)))

    async def process(self, step: int, normalisers: Sequence[Normalisers]) -> Metrics:
        """Apply an update for each deal that was fetched. With no `normalisers`, only measure the log-probs' gap."""
        hands, self._hands = self._hands, []
        if not normalisers:
            return prefixed("train", await self._measure_gap(hands[0].own)) if hands else {}
        updates = [await self._update(hand, own) for hand, own in zip(hands, normalisers, strict=True)]
        # Only the first update runs on the weights that the engine had.
        gap = {name: value for name, value in updates[0].items() if name == "logprob_gap"}
        return prefixed("train", mean_metrics(updates) | gap) | {"perf/trainer_busy_seconds": self._busy_seconds}

    async def publish(self, version: int) -> None:
        self._version = version
        try:
            await self._models.publish(version)
        finally:
            await self.sleep()

    async def sleep(self) -> None:
        await on_device(self._models.sleep)

    async def wake(self) -> None:
        await on_device(self._models.wake)

    async def heartbeat(self) -> dict[str, int]:
        return {"version": self._version}

    async def load(self, directory: Path) -> None:
        await on_device(self._trainer.load, directory)
        if self._reference:
            await on_device(self._reference.load, directory)

    async def _update(self, hand: Hand, normalisers: Normalisers) -> Metrics:
        if not self._share:
            loss = update_loss(hand.samples, self._config)
            return await self._timed(
                self._trainer.step, loss.forwarded if isinstance(loss, StepLoss) else hand.own, loss
            )
        # With no earlier round the loss can be scaled, which saves a pass over the gradient.
        scale = 1 / max(1, normalisers.loss)
        of_loss, scale = (1.0, scale) if self._sums else (scale, 1.0)
        last = await self._timed(self._trainer.apply, hand.own, self._summed_loss(hand, of_loss), scale)
        optimizer = {name: last.pop(name) for name in ("grad_norm", "lr")}
        sums, self._sums = self._sums, Counter()
        sums.update(last)
        loss_metric = {"loss": scale * sums.pop("loss")}
        return loss_metric | {name: total / normalisers.diagnostics for name, total in sums.items()} | optimizer

    def _summed_loss(self, hand: Hand, scale: float = 1.0) -> Loss:
        loss = update_loss(hand.samples, self._config) if hand.own else None
        return SummedLoss(loss, 1.0 if self._config.is_offline else self._config.rollout_temperature, scale)

    async def _timed(self, work: Callable[..., Metrics], *args: Any) -> Metrics:
        def timed() -> Metrics:
            began = perf_counter()
            result = work(*args)
            self._busy_seconds += perf_counter() - began
            return result

        return await on_device(timed)

    async def _measure_gap(self, samples: list[Sample]) -> Metrics:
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

    sleep = wake

    async def ranks(self) -> int | None:
        return None

    async def fetch(self, step: int, deals: Sequence[Deal], begins: bool) -> None:
        raise RunError("A job that only evaluates has no trainer.")

    async def save(self, directory: Path) -> None:
        raise RunError("A job that only evaluates has nothing to save.")


def mean_metrics(updates: Sequence[Metrics]) -> Metrics:
    names = dict.fromkeys(name for update in updates for name in update)
    return {name: fmean(update[name] for update in updates if name in update) for name in names}
