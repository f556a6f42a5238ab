"""The roles of one process, behind the one object that a runtime calls."""

from collections.abc import Collection, Sequence
from contextlib import AsyncExitStack
from dataclasses import dataclass, replace
from typing import Any, cast

from relax_core.metrics import Metrics
from relax_core.proxy import Call
from relax_core.roles.role import Role, RoleContext
from relax_core.sample import Floats, Group
from relax_core.seams.bus import SampleBus, SampleField


class Host:
    """`method` calls the role that owns the process, and `name.method` calls another role in it.

    Rank 0 runs all of `roles`. The other ranks run only those whose model is sharded over the ranks.
    """

    def __init__(self, owner: str, roles: Sequence[Role[Any]], context: RoleContext, rank: int) -> None:
        self._owner, self._models = owner, context.models
        if rank:
            roles = [role for role in roles if context.models.is_sharded(role.name)]
            context = replace(context, bus=cast(SampleBus, _ReadOnlyBus(context.bus, rank)))
        self.parts: dict[str, object] = {role.name: role.build(context) for role in roles}

    def __getattr__(self, call: str) -> Call:
        name, _, method = call.rpartition(".")
        if name and name not in self.parts:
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
class _ReadOnlyBus:
    """A rank other than 0 reads every group with cursors of its own, and leaves the writing to rank 0."""

    bus: SampleBus
    rank: int

    async def get(self, step: int, reader: str, fields: Collection[SampleField] = ()) -> list[Group]:
        return await self.bus.get(step, f"{reader}-{self.rank}", fields)

    async def write(self, step: int, group_id: int, field: SampleField, values: Sequence[Floats]) -> None:
        pass
