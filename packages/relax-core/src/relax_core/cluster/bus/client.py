"""The sample bus as a role sees it. Samples go straight to the storage, and the controller gets only their keys."""

import asyncio
import uuid
from collections.abc import Collection, Sequence
from typing import TYPE_CHECKING, Any

from relax_core.cluster.bus.process import BUS
from relax_core.errors import ServiceLostError
from relax_core.sample import Group
from relax_core.sample_parts import OUTLINE, WHOLE, Part, pack, pack_field, unpack
from relax_core.seams.bus import FieldValue, SampleField, check_aligned
from relax_core.seams.runtime import Runtime

if TYPE_CHECKING:
    from relax_core.cluster.bus.connection import Connection


class TransferQueueBus:
    """A pickled copy is the same bus, in any process of the cluster. A call waits for ever if the bus is lost."""

    def __init__(self, runtime: Runtime) -> None:
        self._runtime = runtime
        self._connecting: asyncio.Task[Connection] | None = None
        self._attempts: dict[tuple[int, str], str] = {}
        """By step and reader, the name of a request whose groups may not have been returned."""

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self._runtime,)

    async def put(self, step: int, *groups: Group) -> None:
        if groups:
            queue = await self._connection()
            rows = await queue.create(step, [group.id for group in groups])
            await queue.store(step, rows, [pack(group) for group in groups])

    async def seal(self, step: int) -> None:
        await (await self._connection()).seal(step)

    async def write(self, step: int, group_id: int, field: SampleField, values: Sequence[FieldValue]) -> None:
        queue = await self._connection()
        (group,) = await self.read(step, [await queue.find(step, group_id)], parts=())
        check_aligned(group, field, values)
        await queue.store(step, [group.row], [{field: pack_field(values)}])

    async def write_back(self, step: int, groups: Sequence[Group], *fields: SampleField) -> None:
        columns = [{name: [getattr(sample, name) for sample in group.samples] for name in fields} for group in groups]
        for group, own in zip(groups, columns, strict=True):
            for name, values in own.items():
                check_aligned(group, name, values)
        if groups:
            packed = [{str(name): pack_field(values) for name, values in own.items()} for own in columns]
            await (await self._connection()).store(step, [group.row for group in groups], packed)

    async def get(
        self,
        step: int,
        reader: str,
        fields: Collection[SampleField] = (),
        *,
        parts: Collection[Part] = WHOLE,
        after: Collection[SampleField] = (),
        limit: int | None = None,
    ) -> list[Group]:
        attempt = self._attempts.pop((step, reader), None) or uuid.uuid4().hex
        try:
            columns = [OUTLINE, *WHOLE, *dict.fromkeys((*fields, *after))]
            rows = await (await self._connection()).take(step, reader, columns, attempt, limit)
            return await self.read(step, rows, fields, parts=parts)
        except asyncio.CancelledError:
            self._attempts[step, reader] = attempt
            raise

    async def read(
        self, step: int, rows: Sequence[Any], fields: Collection[SampleField] = (), *, parts: Collection[Part] = WHOLE
    ) -> list[Group]:
        if not rows:
            return []
        groups = list(map(unpack, await (await self._connection()).load(step, rows, [OUTLINE, *parts, *fields])))
        for group, row in zip(groups, rows, strict=True):
            group.row = row
        return groups

    async def count(self, step: int) -> int:
        return await (await self._connection()).count(step)

    async def clear(self, step: int) -> None:
        await (await self._connection()).clear(step)

    async def disconnect(self) -> None:
        """Forget the bus's processes. The next call finds those that are running then."""
        connecting, self._connecting = self._connecting, None
        if connecting and not connecting.cancel() and not connecting.cancelled() and not connecting.exception():
            connecting.result().close()

    async def _connection(self) -> "Connection":
        connecting = self._connecting
        if connecting is None or (connecting.done() and (connecting.cancelled() or connecting.exception())):
            connecting = self._connecting = asyncio.create_task(self._connect())
        if not connecting.done():
            await asyncio.wait([connecting])  # Others are waiting too, so our cancellation must not reach it.
        if connecting.cancelled():
            raise ServiceLostError("The sample bus was restarted", (BUS,))
        return connecting.result()

    async def _connect(self) -> "Connection":
        # The import takes seconds, in which heartbeats must go on.
        connect = await asyncio.to_thread(_connection_class)
        return await asyncio.to_thread(connect, await self._runtime.call(BUS, "endpoints"))


def _connection_class() -> type["Connection"]:
    from relax_core.cluster.bus.connection import Connection

    return Connection
