"""The driver's side of a step's training: it reads summaries, and tells each rank which samples to read.

A rank reads in one call and computes in another. So a call that waits for the bus can be cancelled, and leaves no
rank alone in a collective.
"""

from dataclasses import dataclass, field

from relax_core.algorithms.objective import StepLoss
from relax_core.algorithms.update_loss import offline_batches, update_batches, update_loss
from relax_core.arrivals import Arrivals
from relax_core.dealing import Deal, deal, to_every_rank
from relax_core.job_config import JobConfig
from relax_core.lockstep import Lockstep
from relax_core.metrics import Metrics, last_branches, prefixed, previewed
from relax_core.roles.actor import Actor, Normalisers
from relax_core.sample import Group, Sample, oldest_version
from relax_core.seams.bus import SampleBus

_FIXED_ROUNDS = 4


@dataclass
class Feed:
    """One attempt at a step: `stream` if the trainer may start early, then `fetch_the_rest`, then `train`."""

    step: int
    config: JobConfig
    bus: SampleBus
    actor: Actor
    lockstep: Lockstep
    ranks: int | None
    """The trainer's data-parallel ranks. None if it takes each update whole."""
    arrivals: Arrivals
    groups: list[Group] = field(default_factory=list)

    def __post_init__(self) -> None:
        self._dealt: set[Sample] = set()
        self._updates: list[Normalisers] = []
        self._metrics: Metrics = {}

    async def stream(self) -> None:
        """Have the trainer accumulate the gradient of groups as they arrive. The last round is left for `train`."""
        config = self.config
        if not self.ranks or not self._learns:
            return
        # Sums depend on their order, so a run that must resume exactly has the same rounds whatever the timing.
        is_exact = not config.max_staleness
        in_order = is_exact or config.bus_sampler == "sequential"
        fewest = max(self.ranks, -(-config.rollout_batch_size // _FIXED_ROUNDS)) if is_exact else self.ranks
        waiting: dict[int, Group] = {}
        taken = 0
        while arrived := await self._read_more():
            waiting |= {group.order: group for group in arrived}
            while len(ready := _from(waiting, taken) if in_order else list(waiting.values())) >= fewest:
                ready = ready[:fewest] if is_exact else ready
                if (taken := taken + len(ready)) >= config.rollout_batch_size:
                    return
                await self._accumulate([waiting.pop(group.order) for group in ready])

    async def fetch_the_rest(self) -> None:
        """Afterwards each rank holds its share of every update, so that no update waits for the bus."""
        while await self._read_more():
            pass
        self.groups.sort(key=lambda group: group.id)
        config, groups, begins = self.config, self.groups, not self._dealt
        batches = list((offline_batches if config.is_offline else update_batches)(groups, config))
        deals = list(map(self._plan_update, batches)) if self._learns else []
        self._metrics["updates"] = len(deals)
        if not config.is_offline:
            staleness = self.step - 1 - oldest_version([s for batch in batches for s in batch], self.step - 1)
            assert 0 <= staleness <= config.max_staleness, f"step {self.step} has tokens of staleness {staleness}"
            self._metrics["staleness"] = staleness
            if self._learns:
                self._metrics["samples_forwarded"] = len(self._dealt)
            elif batches:
                deals = [to_every_rank(groups, batches[0][:1], self.ranks or 1)]
        await self.actor.fetch(self.step, deals, begins)
        if self.arrivals.summaries:
            await self._read_files()

    async def train(self) -> Metrics:
        return prefixed("train", self._metrics) | await self.actor.process(self.step, self._updates)

    @property
    def _learns(self) -> bool:
        return self.config.is_offline or self.step > self.config.num_critic_only_steps

    async def _read_more(self) -> list[Group]:
        arrived = await self.arrivals.more()
        self.groups += arrived
        return arrived

    async def _read_files(self) -> None:
        """Of the groups whose media the report previews."""
        wanted = {sample.group_id for sample in previewed(last_branches(self.groups))}
        groups = [g for g in self.groups if g.id in wanted and any(sample.media for sample in g.samples)]
        found = await self.bus.read(self.step, [group.row for group in groups], parts=["files"])
        for group, with_files in zip(groups, found, strict=True):
            for sample, other in zip(group.samples, with_files.samples, strict=True):
                sample.media = other.media

    async def _accumulate(self, groups: list[Group]) -> None:
        config = self.config
        samples = [sample for group in groups for sample in group.samples if sample.trainable]
        if not (computed := samples and StepLoss(samples, config, config.rollout_temperature).with_gradient):
            return
        begins = not self._dealt
        await self.actor.fetch(self.step, [self._deal(groups, samples, computed)], begins)
        await self.lockstep.uninterrupted(self.actor.accumulate(self.step))

    def _plan_update(self, samples: list[Sample]) -> Deal:
        loss = update_loss(samples, self.config)
        self._updates.append(Normalisers(loss.count, loss.diagnostic_count))
        ids = {sample.group_id for sample in samples}
        groups = [group for group in self.groups if group.id in ids]
        computed = loss.forwarded if isinstance(loss, StepLoss) else samples
        if not self.ranks:
            self._dealt.update(computed)
            return to_every_rank(groups, samples, 1)
        return self._deal(groups, samples, [sample for sample in computed if sample not in self._dealt])

    def _deal(self, groups: list[Group], samples: list[Sample], computed: list[Sample]) -> Deal:
        assert self.ranks
        self._dealt.update(computed)
        return deal(groups, samples, computed, self.ranks, self.config.bus_sampler)


def _from(groups: dict[int, Group], first: int) -> list[Group]:
    """Those that follow each other from the `order` given."""
    found: list[Group] = []
    while (order := first + len(found)) in groups:
        found.append(groups[order])
    return found
