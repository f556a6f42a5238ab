"""The sample bus in memory."""

import asyncio
from collections import defaultdict
from collections.abc import Collection, Sequence
from copy import copy
from dataclasses import dataclass, field

from relax_core.sample import Group
from relax_core.seams.bus import FieldValue, SampleField


@dataclass
class _Partition:
    groups: dict[int, Group] = field(default_factory=dict)
    written: dict[int, set[SampleField]] = field(default_factory=lambda: defaultdict(set))
    seen: dict[str, set[int]] = field(default_factory=lambda: defaultdict(set))
    sealed: bool = False
    changed: asyncio.Event = field(default_factory=asyncio.Event)


class MemoryBus:
    def __init__(self) -> None:
        self._partitions: dict[int, _Partition] = defaultdict(_Partition)

    async def put(self, step: int, group: Group) -> None:
        partition = self._partitions[step]
        if partition.sealed or group.id in partition.groups:
            raise ValueError(f"Step {step} is sealed or already holds group {group.id}")
        partition.groups[group.id] = _detached(group)
        partition.changed.set()

    async def seal(self, step: int) -> None:
        self._partitions[step].sealed = True
        self._partitions[step].changed.set()

    async def write(self, step: int, group_id: int, field: SampleField, values: Sequence[FieldValue]) -> None:
        partition = self._partitions[step]
        samples = partition.groups[group_id].samples
        if [len(value) for value in values] != [len(sample.tokens) for sample in samples]:
            raise ValueError(f"{field} of group {group_id} needs one array a sample, as long as its tokens")
        for sample, value in zip(samples, values, strict=True):
            setattr(sample, field, value)
        partition.written[group_id].add(field)
        partition.changed.set()

    async def get(self, step: int, reader: str, fields: Collection[SampleField] = ()) -> list[Group]:
        while True:
            partition = self._partitions[step]
            unseen = sorted(partition.groups.keys() - partition.seen[reader])
            ready = [group_id for group_id in unseen if partition.written[group_id].issuperset(fields)]
            if ready or (partition.sealed and not unseen):
                partition.seen[reader].update(ready)
                return [_detached(partition.groups[group_id]) for group_id in ready]
            partition.changed.clear()
            await partition.changed.wait()

    async def count(self, step: int) -> int:
        return len(self._partitions[step].groups) if step in self._partitions else 0

    async def clear(self, step: int) -> None:
        if partition := self._partitions.pop(step, None):
            # Waiting readers move on to the step's next partition.
            partition.changed.set()


def _detached(group: Group) -> Group:
    # As across processes, a field set on one role's copy reaches no other role.
    return Group(group.id, [copy(sample) for sample in group.samples])
