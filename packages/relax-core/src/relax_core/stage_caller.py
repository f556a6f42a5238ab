"""A stage as the driver calls it, in however many processes it runs."""

from dataclasses import dataclass
from typing import cast

from relax_core.dealing import deal
from relax_core.job_config import JobConfig
from relax_core.lockstep import Lockstep
from relax_core.metrics import Metrics, weighted_mean
from relax_core.roles.log_probs import LogProbRole
from relax_core.roles.role import Stage, StageRole
from relax_core.sample import Group
from relax_core.seams.bus import SampleBus, read_step
from relax_core.service import Service


@dataclass(frozen=True)
class StageCaller:
    role: StageRole[Stage]
    service: Service
    bus: SampleBus
    config: JobConfig
    lockstep: Lockstep | None = None
    """Given for a stage that takes its turn in the trainer's processes."""

    async def process(self, step: int, /) -> Metrics:
        role, service = self.role, self.service
        stage = cast(LogProbRole, role.client(service))
        if not self.lockstep:
            return weighted_mean(await role.call_all(service, "process", step))
        if not (role.splits and role.has_model and len(service.members) > 1 and (ranks := await stage.ranks())):
            return weighted_mean([await self.lockstep.call(stage.process(step))])
        groups = await read_step(self.bus, step, role.name, role.reads(self.config), parts=())
        # A field is written for a whole group, so none is split. Those that may cost nothing are dealt apart.
        sampler, deals = self.config.bus_sampler, []
        for is_idle in (False, True):
            samples = [sample for group in groups if _has_no_advantage(group) == is_idle for sample in group.samples]
            deals.append(deal(groups, samples, samples, ranks, "group" if sampler == "rank-aware" else sampler))
        await stage.fetch(step, deals)
        await self.lockstep.uninterrupted(stage.score(step))
        return weighted_mean(await role.call_all(service, "write", step))


def _has_no_advantage(group: Group) -> bool:
    return all(sample.advantages is not None and not sample.advantages.any() for sample in group.samples)
