"""Decode steps of a few fixed shapes, which a GPU replays from CUDA graphs."""

from array import array
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial

import numpy as np
import torch
from torch import Tensor

from relax_backends.engine.kv_pool import KvPool
from relax_backends.engine.paged_attention import paged_attention
from relax_backends.engine.scheduler import Job
from relax_backends.model.policy import Policy
from relax_backends.model.tree_attention import to_device

_MIN_BATCH_SIZE = 8


@dataclass
class _Entry:
    row: int
    slots: "array[int]"
    sent: int = 0


class PageTable:
    """The running jobs' cache slots, kept on the device so that a step sends only the new ones."""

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


@dataclass(frozen=True)
class _Step:
    """The static input buffers of one batch size, and a function that decodes from their current contents."""

    inputs: Tensor
    """[4, rows]: tokens, slots to write, rows of the page table, and lengths."""
    positions: Tensor
    run: Callable[[], Tensor]


class GraphDecoder:
    """Pads each batch to a power of two with dummy rows, which write to the discard slot."""

    def __init__(self, policy: Policy, pool: KvPool, max_batch_size: int) -> None:
        self._policy, self._pool, self._device = policy, pool, policy.spec.device
        self._table = PageTable(max_batch_size, min(policy.spec.context_length, pool.discard_slot), self._device)
        # Expert routing depends on the tokens, so a CUDA graph cannot capture an MoE model.
        self._captures = self._device.type == "cuda" and not getattr(policy.spec.text_config, "num_experts", 0)
        self._weights = list(policy.module.parameters())
        self._addresses: list[int] = []
        self._steps: dict[int, _Step] = {}

    def hidden_states(self, jobs: Sequence[Job]) -> Tensor:
        """[jobs, hidden], valid until the next call."""
        if (addresses := [weight.data_ptr() for weight in self._weights]) != self._addresses:
            # Offloaded weights return at new addresses, which makes the captured graphs invalid.
            self._addresses, self._steps = addresses, {}
        discard = self._pool.discard_slot
        columns = [
            (job.tokens[-1], job.slots[-1] if job.cached < len(job.tokens) else discard, row, len(job.slots))
            for job, row in zip(jobs, self._table.rows_of(jobs), strict=True)
        ]
        job_positions = [len(job.tokens) - 1 + job.position_shift for job in jobs]
        rows = max(_MIN_BATCH_SIZE, 1 << (len(jobs) - 1).bit_length())
        padding = rows - len(jobs)
        inputs = torch.tensor(columns + [(0, discard, columns[0][2], 1)] * padding).T.contiguous()
        positions = torch.tensor(job_positions + [0] * padding, dtype=torch.float32)
        if rows not in self._steps:
            self._steps[rows] = self._prepare(inputs.to(self._device), positions.to(self._device))
        step = self._steps[rows]
        step.inputs.copy_(inputs, non_blocking=True)
        step.positions.copy_(positions, non_blocking=True)
        return step.run()[: len(jobs)]

    def _prepare(self, inputs: Tensor, positions: Tensor) -> _Step:
        run = partial(_decode, self._policy, self._pool, self._table.slots, inputs, positions)
        return _Step(inputs, positions, _captured(run) if self._captures else run)


def _decode(policy: Policy, pool: KvPool, table: Tensor, inputs: Tensor, positions: Tensor) -> Tensor:
    tokens, write_slots, table_rows, lengths = inputs

    def attend(layer: int, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        cache = pool.layer(layer)
        cache.index_copy_(2, write_slots, torch.stack([key, value]))
        return paged_attention(query.transpose(0, 1), cache, table, table_rows, lengths)

    return policy.backbone.run(tokens, positions, attend)


def _captured(run: Callable[[], Tensor]) -> Callable[[], Tensor]:
    """Capture `run` in a CUDA graph. Running it twice is safe, as it writes the same values to the same slots."""
    run()  # Warm up first, since the kernel cannot be compiled during capture.
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph, capture_error_mode="thread_local"):
        output = run()

    def replay() -> Tensor:
        graph.replay()
        return output

    return replay
