"""The roles of one process, behind the one object that a runtime calls."""

from collections.abc import Collection, Mapping, Sequence
from contextlib import AsyncExitStack
from dataclasses import replace
from typing import Any, cast

from relax_core.components import ModelLoader
from relax_core.metrics import Metrics
from relax_core.proxy import Call
from relax_core.roles.role import Role, RoleContext
from relax_core.sample import Floats, Group
from relax_core.seams.bus import SampleBus, SampleField


class Host:
    """`method` calls the role that owns the process, and `name.method` calls another role in it."""

    def __init__(self, owner: str, roles: Mapping[str, object], models: ModelLoader) -> None:
        self._owner, self._roles, self._models = owner, roles, models

    def __getattr__(self, call: str) -> Call:
        name, _, method = call.rpartition(".")
        if name and name not in self._roles:
            return _left_to_rank_0
        return cast(Call, getattr(self._roles[name or self._owner], method))

    async def heartbeat(self) -> dict[str, Any]:
        self._models.check()
        heartbeat = getattr(self._roles[self._owner], "heartbeat", None)
        return await heartbeat() if heartbeat else {}

    async def close(self) -> None:
        async with AsyncExitStack() as closing:
            for part in (self._models, *self._roles.values()):
                if close := getattr(part, "close", None):
                    closing.push_async_callback(close)


def build_roles(roles: Sequence[Role[Any]], context: RoleContext, rank: int = 0) -> dict[str, object]:
    """Rank 0 runs every role. The other ranks run only those whose model is sharded over the ranks."""
    if rank:
        roles = [role for role in roles if context.models.is_sharded(role.name)]
        context = replace(context, bus=cast(SampleBus, _ReadOnlyBus(context.bus, rank)))
    return {role.name: role.build(context) for role in roles}


async def _left_to_rank_0(*_: object) -> Metrics:
    return {}


class _ReadOnlyBus:
    """A rank other than 0 reads every group with cursors of its own, and leaves the writing to rank 0."""

    def __init__(self, bus: SampleBus, rank: int) -> None:
        self._bus, self._rank = bus, rank

    async def get(self, step: int, reader: str, fields: Collection[SampleField] = ()) -> list[Group]:
        return await self._bus.get(step, f"{reader}-{self._rank}", fields)

    async def write(self, step: int, group_id: int, field: SampleField, values: Sequence[Floats]) -> None:
        pass
