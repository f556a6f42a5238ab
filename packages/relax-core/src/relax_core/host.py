"""The roles of one process, behind the one object that a runtime calls."""

from collections.abc import Sequence
from contextlib import AsyncExitStack
from dataclasses import dataclass, replace
from typing import Any, cast

from relax_core.metrics import Metrics
from relax_core.proxy import Call
from relax_core.roles.role import Role, RoleContext
from relax_core.sample import Group
from relax_core.seams.bus import SampleBus


class Host:
    """`method` calls the role that owns the process, and `name.method` calls another role in it.

    The trainer's rank 0 runs all of `roles`, and its other ranks only those whose model is sharded over the ranks.
    """

    def __init__(self, owner: str, roles: Sequence[Role[Any]], context: RoleContext, rank: int) -> None:
        self._owner, self._models, self._rank, bus = owner, context.models, rank, context.bus
        context = replace(context, rank=rank)
        if rank and owner == "actor":
            roles = [role for role in roles if context.models.is_sharded(role.name)]
            context = replace(context, bus=cast(SampleBus, _FollowersBus(bus, rank)))
        self.parts: dict[str, object] = {role.name: role.build(context) for role in roles}
        self.parts["bus"] = bus

    def __getattr__(self, call: str) -> Call:
        name, _, method = call.rpartition(".")
        if self._rank and not hasattr(self.parts.get(name or self._owner), method):
            return _left_to_rank_0
        return cast(Call, getattr(self.parts[name or self._owner], method))

    async def heartbeat(self) -> dict[str, Any]:
        self._models.check()
        heartbeat = getattr(self.parts[self._owner], "heartbeat", None)
        return await heartbeat() if heartbeat else {}

    async def close(self) -> None:
        async with AsyncExitStack() as closing:
            for part in (self._models, *self.parts.values()):
                if close := getattr(part, "close", None):
                    closing.push_async_callback(close)


async def _left_to_rank_0(*_: object) -> Metrics:
    return {}


@dataclass(frozen=True)
class _FollowersBus:
    """For a stage that runs on all the trainer's ranks with all the samples, on those after the first.

    Each reads every group with a cursor of its own, and leaves the writing to rank 0.
    """

    bus: SampleBus
    rank: int

    def __getattr__(self, method: str) -> Any:
        return getattr(self.bus, method)

    async def get(self, step: int, reader: str, *args: Any, **options: Any) -> list[Group]:
        return await self.bus.get(step, f"{reader}-{self.rank}", *args, **options)

    async def write(self, *_: object) -> None:
        pass
