"""The actor through which roles reach TransferQueue.

It adds what TransferQueue lacks: sealing a step, validation, and blocking reads. Each operation is
atomic, so a role that dies leaves no half-written row and, with RayStore, takes no data with it.
"""

import asyncio
import itertools
from collections import defaultdict
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any, TypeVar

from ray.exceptions import RayActorError

from relax_core.cluster.outcome import Outcome
from relax_core.errors import RunError

Result = TypeVar("Result")

GROUP = "group"
"""The field that holds a group as it was put."""


@dataclass
class _Row:
    index: int
    lengths: list[int]
    fields: set[str]


@dataclass
class _Cursor:
    consumed: set[int] = field(default_factory=set)
    """The groups that TransferQueue's sampler has given out for this reader, which it does only once."""
    seen: set[int] = field(default_factory=set)
    """The consumed groups that were delivered, and not requeued by a cancelled read."""


@dataclass
class _Partition:
    serial: int = field(default_factory=itertools.count(1).__next__)
    """Distinguishes this partition from those of the same step before and after a clear."""
    rows: dict[int, _Row] = field(default_factory=dict)
    cursors: dict[str, _Cursor] = field(default_factory=lambda: defaultdict(_Cursor))
    sealed: bool = False

    def ready(self, reader: str, fields: list[str]) -> list[int] | None:
        """The groups to give `reader`: none once it has seen a sealed step, and None if it has to wait."""
        unseen = sorted(self.rows.keys() - self.cursors[reader].seen)
        ready = [group_id for group_id in unseen if self.rows[group_id].fields.issuperset(fields)]
        return ready if ready or (self.sealed and not unseen) else None


@dataclass(frozen=True)
class Delivery:
    serial: int
    rows: dict[int, dict[str, bytes]]


class Broker:
    def __init__(self) -> None:
        self._partitions: dict[int, _Partition] = defaultdict(_Partition)
        self._changed = asyncio.Condition()

    async def do(self, operation: str, *args: Any) -> Outcome:
        """Run one of the methods below while holding the lock."""
        async with self._changed:
            try:
                return Outcome.of_value(await getattr(self, f"_{operation}")(*args))
            except Exception as error:
                return Outcome.of_error(error)
            finally:
                self._changed.notify_all()

    async def wait(self, step: int, reader: str, fields: list[str], seconds: float) -> None:
        """Return when `take` has an answer, or after `seconds`. It changes nothing, so it is safe to cancel."""

        def answerable() -> bool:
            return step in self._partitions and self._partitions[step].ready(reader, fields) is not None

        with suppress(TimeoutError):
            async with asyncio.timeout(seconds), self._changed:
                await self._changed.wait_for(answerable)

    async def _open(self, storage: str, sampler: str, options: Mapping[str, Any]) -> None:
        from relax_core.cluster.store import Store  # It imports torch, which the driver does not need.

        try:
            self._store = await asyncio.to_thread(Store, storage, sampler, options)
        except Exception as error:
            raise RunError(
                f"The sample bus could not start TransferQueue's {storage}: {error}\n"
                "Check that storage's package, servers and options, or use SimpleStorage."
            ) from error

    async def _close(self) -> None:
        await asyncio.to_thread(self._store.close)

    async def _put(self, step: int, group_id: int, lengths: list[int], group: bytes) -> None:
        partition = self._partitions[step]
        if partition.sealed or group_id in partition.rows:
            raise ValueError(f"Step {step} is sealed or already holds group {group_id}")
        index = await self._in_store(self._store.put, step, group_id, GROUP, group)
        partition.rows[group_id] = _Row(index, lengths, {GROUP})

    async def _seal(self, step: int) -> None:
        self._partitions[step].sealed = True

    async def _write(self, step: int, group_id: int, name: str, lengths: list[int], values: bytes) -> None:
        row = self._partitions[step].rows[group_id]
        if lengths != row.lengths:
            raise ValueError(f"{name} of group {group_id} needs one array a sample, as long as its tokens")
        await self._in_store(self._store.put, step, group_id, name, values)
        row.fields.add(name)

    async def _take(self, step: int, reader: str, fields: list[str]) -> Delivery | None:
        partition = self._partitions.get(step)
        if partition is None or (ready := partition.ready(reader, fields)) is None:
            return None
        cursor = partition.cursors[reader]
        if fresh := len(set(ready) - cursor.consumed):
            indexes = set(await self._in_store(self._store.sample, step, reader, [GROUP, *fields], fresh))
            cursor.consumed.update(group_id for group_id, row in partition.rows.items() if row.index in indexes)
            if not cursor.consumed.issuperset(ready):
                raise RunError(f"TransferQueue's sampler withheld groups of step {step} from {reader}")
        # A group comes with every field it has, and one read gives only the fields that its rows share.
        by_fields: dict[frozenset[str], list[int]] = defaultdict(list)
        for group_id in ready:
            by_fields[frozenset(partition.rows[group_id].fields)].append(group_id)
        rows: dict[int, dict[str, bytes]] = {}
        for group_ids in by_fields.values():
            rows.update(zip(group_ids, await self._in_store(self._store.read, step, group_ids), strict=True))
        cursor.seen.update(ready)
        return Delivery(partition.serial, rows)

    async def _requeue(self, step: int, reader: str, serial: int, group_ids: list[int]) -> None:
        if (partition := self._partitions.get(step)) and partition.serial == serial:
            partition.cursors[reader].seen.difference_update(group_ids)

    async def _count(self, step: int) -> int:
        return len(self._partitions[step].rows) if step in self._partitions else 0

    async def _clear(self, step: int) -> None:
        if (partition := self._partitions.pop(step, None)) and partition.rows:
            await self._in_store(self._store.clear, step)

    async def _in_store(self, operation: Callable[..., Result], *args: Any) -> Result:
        work = asyncio.ensure_future(asyncio.to_thread(operation, *args))
        # TransferQueue would wait ten minutes for a storage unit that has died.
        while not (await asyncio.wait([work], timeout=1))[0]:
            await self._check_actors()
        try:
            return work.result()
        except Exception as error:
            await self._check_actors()
            raise RunError(f"The sample bus's storage failed: {error}") from error

    async def _check_actors(self) -> None:
        for name, actor in self._store.actors.items():
            try:
                await actor.__ray_ready__.remote()
            except RayActorError as error:
                raise actor_lost(name) from error


def actor_lost(actor: str) -> RunError:
    return RunError(
        f"The sample bus lost its actor {actor}, and the samples in it. "
        "Check whether its node ran out of memory, then resume with --load."
    )
