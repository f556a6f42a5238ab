"""The driver's reading of a step's groups, which goes on while the trainer works on earlier ones."""

import asyncio
from collections.abc import Sequence

from relax_core.job_config import JobConfig
from relax_core.sample import Group
from relax_core.sample_parts import WHOLE, Part
from relax_core.seams.bus import SampleBus, SampleField

_GROUPS_AT_A_TIME = 128
"""Unpacking them holds up the driver's event loop."""


class Arrivals:
    """The groups that have all that the Actor reads. As `summaries`, they lack tokens, log-probs and media."""

    def __init__(self, step: int, config: JobConfig, bus: SampleBus, *, summaries: bool) -> None:
        self.summaries = summaries
        self._unseen: list[Group] = []
        self._changed = asyncio.Event()
        self.task = asyncio.create_task(self._read(step, config, bus))
        self.task.add_done_callback(lambda _: self._changed.set())

    async def more(self) -> list[Group]:
        """Wait for groups that no call has returned yet. Empty once the step is whole."""
        while not (self._unseen or self.task.done()):
            self._changed.clear()
            await self._changed.wait()
        if self.task.done():
            self.task.result()
        groups, self._unseen = self._unseen, []
        return groups

    async def _read(self, step: int, config: JobConfig, bus: SampleBus) -> None:
        fields: Sequence[SampleField] = config.written_fields
        parts: Sequence[Part] = WHOLE
        if self.summaries:
            fields, parts = [] if config.is_offline else ["advantages"], ["text"]
        after = config.actor_fields
        while groups := await bus.get(step, "controller", fields, parts=parts, after=after, limit=_GROUPS_AT_A_TIME):
            self._unseen += groups
            self._changed.set()
