"""The running jobs' cache slots, kept on the device."""

from collections.abc import Sequence

import numpy as np
import torch

from relax_backends.engine.scheduler import Job


class PageTable:
    """A job's row is written once, after its prefill. Each decode step then adds one slot to it."""

    def __init__(self, jobs: int, positions: int, device: torch.device) -> None:
        self.slots = torch.empty((jobs + 1, positions), dtype=torch.int32, device=device)
        self.spare_row = jobs
        """For the padding of a batch."""
        self.rows: dict[Job, int] = {}

    def keep(self, jobs: Sequence[Job]) -> None:
        """Free the rows of all the other jobs."""
        if len(jobs) != len(self.rows):
            self.rows = {job: self.rows[job] for job in jobs}

    def add(self, jobs: Sequence[Job]) -> None:
        free_rows = sorted(set(range(self.spare_row)).difference(self.rows.values()), reverse=True)
        for job in jobs:
            self.rows[job] = row = free_rows.pop()
            slots = torch.from_numpy(np.array(job.slots, dtype=np.int32))
            self.slots[row, : len(slots)].copy_(slots, non_blocking=True)
