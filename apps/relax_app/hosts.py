"""What each process of a run on Ray holds: roles, and what ties them to the weight sync and the health monitor."""

import asyncio
from collections.abc import Collection, Sequence
from pathlib import Path
from typing import Any, Protocol, runtime_checkable

from relax_backends import Policy
from relax_backends.probe import without_probe
from relax_backends.weight_sync import DcsSync
from relax_core import Group
from relax_core.device import on_device
from relax_core.metrics import Metrics
from relax_core.roles.actor import Actor
from relax_core.roles.critic import Critic
from relax_core.roles.log_probs import ActorFwd
from relax_core.sample import Floats
from relax_core.seams.bus import SampleBus, SampleField
from relax_core.seams.weights import NamedTensors


class Host:
    """A role as it is, and a heartbeat."""

    def __init__(self, role: object) -> None:
        self._role = role

    def __getattr__(self, method: str) -> Any:
        return getattr(self._role, method)

    async def heartbeat(self) -> dict[str, Any]:
        return {}


class RolloutHost(Host):
    def __init__(self, role: object, router: Any) -> None:
        super().__init__(role)
        self.route = router.route


@runtime_checkable
class Sleeper(Protocol):
    def sleep(self) -> None: ...

    def wake(self) -> None: ...


class TrainerHost:
    """One rank: the Actor, after the roles that share its process. Every rank gets every call."""

    def __init__(self, before: Sequence[Any], actor: Actor, sync: DcsSync, offloaded: Sequence[Sleeper]) -> None:
        self._roles, self._actor, self._sync, self._offloaded = [*before, actor], actor, sync, offloaded
        self._critics = [role for role in before if isinstance(role, Critic)]
        self._version = 0
        self._sleep()

    async def process(self, step: int) -> Metrics:
        await on_device(self._wake)
        metrics: Metrics = {}
        for work in [*(role.process for role in self._roles), *(critic.learn for critic in self._critics)]:
            metrics |= await work(step)
        return metrics

    async def publish(self, version: int) -> None:
        self._version = version
        await on_device(self._wake)
        try:
            await self._actor.publish(version)
        finally:
            await on_device(self._sleep)

    async def save(self, directory: Path) -> None:
        await self._actor.save(directory)
        for critic in self._critics:
            await critic.save(directory)

    async def load(self, directory: Path) -> None:
        await on_device(self._wake)
        await self._actor.load(directory)
        for critic in self._critics:
            await critic.load(directory)

    async def heartbeat(self) -> dict[str, Any]:
        return {"version": self._version}

    async def close(self) -> None:
        await self._sync.close()

    def _sleep(self) -> None:
        for model in self._offloaded:
            model.sleep()

    def _wake(self) -> None:
        for model in self._offloaded:
            model.wake()


class OldPolicyHost:
    """ActorFwd in a process of its own, whose weights follow the trainer's."""

    def __init__(self, role: ActorFwd, policy: Policy, sync: DcsSync) -> None:
        self._role, self._policy, self._sync = role, policy, sync
        self._version = 0
        self._changed = asyncio.Condition()

    async def update_weights(self, version: int, tensors: NamedTensors) -> None:
        async with self._changed:
            await on_device(self._policy.load_weights, without_probe(tensors))
            self._version = version
            self._changed.notify_all()

    async def process(self, step: int) -> Metrics:
        async with self._changed:
            await self._changed.wait_for(lambda: self._version == step - 1)
            return await self._role.process(step)

    async def heartbeat(self) -> dict[str, Any]:
        self._sync.check()
        return {"version": self._version}

    async def close(self) -> None:
        await self._sync.close()


class FollowerBus:
    """The bus for a rank other than the first. It reads every group with cursors of its own, and writes nothing."""

    def __init__(self, bus: SampleBus, rank: int) -> None:
        self._bus, self._rank = bus, rank

    def __getattr__(self, method: str) -> Any:
        return getattr(self._bus, method)

    async def get(self, step: int, reader: str, fields: Collection[SampleField] = ()) -> list[Group]:
        return await self._bus.get(step, f"{reader}-{self._rank}", fields)

    async def write(self, step: int, group_id: int, field: SampleField, values: Sequence[Floats]) -> None:
        pass
