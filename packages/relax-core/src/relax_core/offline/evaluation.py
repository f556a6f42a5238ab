"""The driver's side of an offline run's held-out loss."""

from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from relax_core.metrics import Metrics, prefixed
from relax_core.offline.actor import OfflineActor
from relax_core.offline.losses import held_out_means
from relax_core.offline.rollout import HELD_OUT_STEP, OfflineRollout
from relax_core.roles.role import Stage
from relax_core.seams.bus import SampleBus


@dataclass(frozen=True)
class HeldOutLoss:
    """Held-out rows take the way of a step's, through the `stages` that the loss reads, with no update at its end."""

    rollout: OfflineRollout
    stages: Sequence[Stage]
    actor: OfflineActor
    bus: SampleBus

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
                sums.update(await self.actor.score_held_out())
            metrics |= prefixed(f"eval/{name}", held_out_means(sums))
        await self.bus.clear(HELD_OUT_STEP)
        return metrics
