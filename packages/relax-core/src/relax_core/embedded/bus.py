"""The sample bus in memory."""

import asyncio
from collections import defaultdict
from collections.abc import Collection, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from relax_core.sample import Group
from relax_core.sample_parts import WHOLE, Part, with_parts
from relax_core.seams.bus import FieldValue, SampleField, check_aligned


@dataclass
class _Partition:
    groups: dict[int, Group] = field(default_factory=dict)
    written: dict[int, dict[SampleField, Sequence[FieldValue]]] = field(default_factory=lambda: defaultdict(dict))
    seen: dict[str, set[int]] = field(default_factory=lambda: defaultdict(set))
    sealed: bool = False
    changed: asyncio.Event = field(default_factory=asyncio.Event)

    def read(self, group_id: int, fields: Collection[SampleField], parts: Collection[Part]) -> Group:
        # As across processes, a role gets only what it names, and a field set on its copy reaches no other role.
        group = with_parts(self.groups[group_id], parts)
        for name in fields:
            for sample, value in zip(group.samples, self.written[group_id][name], strict=True):
                setattr(sample, name, value)
        return group


class MemoryBus:
    def __init__(self) -> None:
        self._partitions: dict[int, _Partition] = defaultdict(_Partition)

    async def put(self, step: int, *groups: Group) -> None:
        partition = self._partitions[step]
        for group in groups:
            if partition.sealed or group.id in partition.groups:
                raise ValueError(f"Step {step} is sealed or already holds group {group.id}")
        partition.groups |= {group.id: replace(with_parts(group, WHOLE), row=group.id) for group in groups}
        partition.changed.set()

    async def seal(self, step: int) -> None:
        self._partitions[step].sealed = True
        self._partitions[step].changed.set()

    async def write(self, step: int, group_id: int, field: SampleField, values: Sequence[FieldValue]) -> None:
        partition = self._partitions[step]
        check_aligned(partition.groups[group_id], field, values)
        partition.written[group_id][field] = list(values)
        partition.changed.set()

    async def write_back(self, step: int, groups: Sequence[Group], *fields: SampleField) -> None:
        for group in groups:
            for name in fields:
                await self.write(step, group.id, name, [getattr(sample, name) for sample in group.samples])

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
        while True:
            partition = self._partitions[step]
            unseen = sorted(partition.groups.keys() - partition.seen[reader])
            ready = [each for each in unseen if partition.written[each].keys() >= {*fields, *after}][:limit]
            if ready or (partition.sealed and not unseen):
                partition.seen[reader].update(ready)
                if ready:  # Another process under this name may be waiting for a group that is now gone.
                    partition.changed.set()
                return [partition.read(group_id, fields, parts) for group_id in ready]
            partition.changed.clear()
            await partition.changed.wait()

    async def read(
        self, step: int, rows: Sequence[Any], fields: Collection[SampleField] = (), *, parts: Collection[Part] = WHOLE
    ) -> list[Group]:
        return [self._partitions[step].read(row, fields, parts) for row in rows]

    async def count(self, step: int) -> int:
        return len(self._partitions[step].groups) if step in self._partitions else 0

    async def clear(self, step: int) -> None:
        if partition := self._partitions.pop(step, None):
            # Waiting readers move on to the step's next partition.
            partition.changed.set()
