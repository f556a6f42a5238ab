"""The driver's side of an offline run's held-out loss."""

from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from relax_core.dealing import deal
from relax_core.job_config import JobConfig
from relax_core.lockstep import Lockstep
from relax_core.metrics import Metrics, prefixed
from relax_core.offline.losses import held_out_means
from relax_core.offline.rollout import HELD_OUT_STEP, OfflineRollout
from relax_core.roles.role import Stage
from relax_core.roles.table import ACTOR
from relax_core.seams.bus import SampleBus, read_step
from relax_core.service import Service


@dataclass(frozen=True)
class HeldOutLoss:
    """Held-out rows take the way of a step's, through the `stages` that the loss reads, with no update at its end."""

    rollout: OfflineRollout
    stages: Sequence[Stage]
    trainer: Service
    bus: SampleBus
    config: JobConfig
    lockstep: Lockstep

    async def measure(self, should_stop: Callable[[], bool]) -> Metrics | None:
        """None if the run is asked to stop. That is checked between batches, as a trainer's call cannot be dropped."""
        metrics: Metrics = {}
        for name, size in (await self.rollout.held_out_sizes()).items():
            sums: Counter[str] = Counter()
            start = 0
            while start < size:
                if should_stop():
                    return None
                await self.bus.clear(HELD_OUT_STEP)
                start = await self.rollout.put_held_out(name, start)
                for stage in self.stages:
                    await stage.process(HELD_OUT_STEP)
                for of_rank in await self._score():
                    sums.update(of_rank)
            metrics |= prefixed(f"eval/{name}", held_out_means(sums))
        await self.bus.clear(HELD_OUT_STEP)
        return metrics

    async def _score(self) -> list[Metrics]:
        actor = ACTOR.client(self.trainer)
        groups = await read_step(self.bus, HELD_OUT_STEP, "controller", self.config.actor_fields, parts=())
        samples, ranks = [sample for group in groups for sample in group.samples], await actor.ranks()
        await actor.fetch(HELD_OUT_STEP, [deal(groups, samples, samples, ranks or 1, self.config.bus_sampler)], False)
        sums = await self.lockstep.uninterrupted(ACTOR.call_all(self.trainer, "score_held_out"))
        return sums if ranks else sums[:1]
