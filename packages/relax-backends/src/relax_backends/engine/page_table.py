"""The running jobs' cache slots, kept on the device so that a step sends only the new ones."""

from array import array
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch

from relax_backends.engine.scheduler import Job
from relax_backends.model.tree_attention import to_device


@dataclass
class _Entry:
    row: int
    slots: "array[int]"
    sent: int = 0


class PageTable:
    def __init__(self, rows: int, width: int, device: torch.device) -> None:
        self.slots = torch.zeros((rows, width), dtype=torch.int32, device=device)
        self._entries: dict[Job, _Entry] = {}

    def rows_of(self, jobs: Sequence[Job]) -> list[int]:
        """Bring the jobs' rows up to date. Any other job loses its row."""
        # A pre-empted job returns with a new array of slots, so its row must be sent again.
        kept = {job: entry for job in jobs if (entry := self._entries.get(job)) and entry.slots is job.slots}
        free_rows = set(range(len(self.slots))) - {entry.row for entry in kept.values()}
        self._entries = {job: kept.get(job) or _Entry(free_rows.pop(), job.slots) for job in jobs}
        cells: list[int] = []
        slots: list[int] = []
        for entry in self._entries.values():
            first = entry.row * self.slots.shape[1]
            cells += range(first + entry.sent, first + len(entry.slots))
            slots += entry.slots[entry.sent :]
            entry.sent = len(entry.slots)
        changes = to_device(np.array([cells, slots], dtype=np.int64), self.slots.device)
        self.slots.view(-1).index_copy_(0, changes[0], changes[1].int())
        return [entry.row for entry in self._entries.values()]
