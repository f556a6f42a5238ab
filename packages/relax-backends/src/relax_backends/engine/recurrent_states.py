"""Which row of the state cache holds each job's recurrent state.

Jobs with the same tokens share a row, which is copied when they diverge. A prefix that is in the KV cache has no
state of its own, so it is computed again once, and its state is then kept as a snapshot for the jobs that follow.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from itertools import count

import numpy as np

from relax_backends.engine.prefill_pass import Span
from relax_backends.engine.scheduler import Job
from relax_backends.kernels.tables import StateCache
from relax_backends.model.policy import Policy
from relax_backends.model.prefix_tree import shared_length
from relax_core import Integers

SNAPSHOTS = 4
"""They take the first rows."""
SPARE_ROWS = SNAPSHOTS + 1
"""An unfinished prefill may go on from a snapshot, while its own last state still has a row."""
_SHORT_PREFIX = 32
"""Up to this many cached tokens are computed again with a job's new ones, and get no snapshot."""


@dataclass(frozen=True, eq=False)
class _Snapshot:
    keys: Integers
    row: int


_START = _Snapshot(np.empty(0, dtype=np.int64), -1)


class RecurrentStates:
    def __init__(self, policy: Policy, max_jobs: int, max_prefill_tokens: int) -> None:
        self.cache = StateCache(policy.spec.layout.recurrent, policy.spec.device)
        self._backbone, self._max_jobs, self._max_prefill_tokens = policy.backbone, max_jobs, max_prefill_tokens
        self._rows: dict[Job, int] = {}
        self._version = self._backbone.version
        self._snapshots: list[_Snapshot] = []
        """The least recently used comes first."""
        self._unfinished: dict[Job, _Snapshot] = {}
        """The job whose prefill goes on in the next step, if there is one."""

    def allocate(self) -> None:
        self.cache.allocate(SPARE_ROWS + self._max_jobs)
        self._forget()

    def free(self) -> None:
        self.cache.allocate(0)

    def keep(self, decode: Sequence[Job], prefill: Sequence[Job]) -> None:
        """Begin a step with these jobs, and free the rows of all others."""
        if self._version != self._backbone.version:
            self._forget()
        self._unfinished = {job: state for job, state in self._unfinished.items() if job in prefill}
        self._rows = {job: self._rows[job] for job in decode} if self.cache.width else {}

    def fork(self, jobs: Sequence[Job], leader_of_job: Sequence[int], leaders: Sequence[Job]) -> list[int]:
        """A row for each of the `leaders` to update in place, which the jobs with the same tokens then share."""
        if not (self.cache.width and jobs):
            return [-1] * len(leaders)
        rows: dict[int, None] = {}
        free = self._free_rows([self._rows[job] for job in leaders] + self._unfinished_rows())
        for job in leaders:
            row = self._rows[job]
            rows[self._copy(row, next(free)) if row in rows else row] = None
        listed = list(rows)
        self._rows = {job: listed[leader] for job, leader in zip(jobs, leader_of_job, strict=True)}
        return listed

    def plan(self, spans: Sequence[Span], prefill: Callable[[Span], object]) -> None:
        """Move each span's start back to a known state, and give it its rows. `prefill` computes a missing state."""
        if not self.cache.width:
            return
        sources = {_START: -1} | {snapshot: snapshot.row for snapshot in self._unfinished.values()}
        # Each layer reads its states before it writes any, so a row may be both a source and a target.
        free_sources = self._free_rows([*self._rows.values(), *self._unfinished_rows()])
        free_targets, targets = self._free_rows(list(self._rows.values())), dict[int, int]()
        new_slots = {span.job.slots[span.job.cached] for span in spans if span.job.cached < len(span.keys)}
        for span in spans:
            # Tokens that an earlier span of this step adds are not in the KV cache yet.
            stored = next(
                (at for at, slot in enumerate(span.job.slots[: span.start]) if slot in new_slots), span.start
            )
            found = self._catch_up(span, stored, prefill)
            if found not in sources:  # A later span may replace the snapshot.
                sources[found] = self._copy(found.row, next(free_sources))
            if (last_slot := span.job.slots[-1]) not in targets:
                targets[last_slot] = next(free_targets)
            span.start, span.source, span.target = len(found.keys), sources[found], targets[last_slot]
        self._rows |= {span.job: span.target for span in spans}
        last = spans[-1]
        self._unfinished = {} if last.job.is_prefilled else {last.job: _Snapshot(last.keys, last.target)}

    def _catch_up(self, span: Span, stored: int, prefill: Callable[[Span], object]) -> _Snapshot:
        """The state after nearly all of the span's first `stored` tokens."""
        known = [_START, *self._snapshots, *self._unfinished.values()]
        usable = [own for own in known if shared_length(own.keys, span.keys[:stored]) == len(own.keys)]
        found = max(usable, key=lambda own: len(own.keys))
        if found in self._snapshots:
            self._snapshots.remove(found)
            self._snapshots.append(found)
        if stored - len(found.keys) <= _SHORT_PREFIX:
            return found
        if len(self._snapshots) == SNAPSHOTS:
            del self._snapshots[0]
        row = min(set(range(SNAPSHOTS)).difference(own.row for own in self._snapshots))
        while (start := len(found.keys)) < stored:
            keys = span.keys[: min(stored, start + self._max_prefill_tokens)]
            prefill(Span(span.job, keys, start, found.row, row))
            found = _Snapshot(keys, row)
        self._snapshots.append(found)
        return found

    def _forget(self) -> None:
        self._version, self._snapshots, self._unfinished = self._backbone.version, [], {}

    def _unfinished_rows(self) -> list[int]:
        return [snapshot.row for snapshot in self._unfinished.values()]

    def _free_rows(self, used: Sequence[int]) -> Iterator[int]:
        taken = set(used)
        return (row for row in count(SNAPSHOTS) if row not in taken)

    def _copy(self, source: int, target: int) -> int:
        self.cache.rows[target].copy_(self.cache.rows[source])
        return target
