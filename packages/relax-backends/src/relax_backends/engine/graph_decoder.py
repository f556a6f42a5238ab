"""Decode steps of a few fixed shapes, which a GPU replays from CUDA graphs."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor

from relax_backends.engine.kv_pool import KvPool
from relax_backends.engine.page_table import PageTable
from relax_backends.engine.paged_attention import paged_attention
from relax_backends.engine.scheduler import Job
from relax_backends.model.policy import Policy

_FEWEST_ROWS = 8


@dataclass(frozen=True)
class _Step:
    """`run` reads whatever the two inputs hold at the time."""

    integers: Tensor
    """[4, rows]: tokens, slots to write, rows of the page table, and lengths."""
    positions: Tensor
    run: Callable[[], Tensor]


class GraphDecoder:
    """Rows are padded to a power of two, with copies of the first that write nothing."""

    def __init__(self, policy: Policy, pool: KvPool, most_jobs: int) -> None:
        self._policy, self._pool, self._device = policy, pool, policy.spec.device
        self._table = PageTable(most_jobs, min(policy.spec.context_length, pool.discard_slot), self._device)
        # Which experts run depends on the tokens, so a graph cannot hold it.
        self._captures = self._device.type == "cuda" and not getattr(policy.spec.text_config, "num_experts", 0)
        self._weights = list(policy.module.parameters())
        self._addresses: list[int] = []
        self._steps: dict[int, _Step] = {}

    def hidden_states(self, jobs: Sequence[Job]) -> Tensor:
        """[jobs, hidden], valid until the next call."""
        if (addresses := [weight.data_ptr() for weight in self._weights]) != self._addresses:
            # Weights that were offloaded come back elsewhere.
            self._addresses, self._steps = addresses, {}
        discard = self._pool.discard_slot
        columns = [
            (job.tokens[-1], job.slots[-1] if job.cached < len(job.tokens) else discard, row, len(job.slots))
            for job, row in zip(jobs, self._table.rows_of(jobs), strict=True)
        ]
        places = [len(job.tokens) - 1 + job.position_shift for job in jobs]
        rows = max(_FEWEST_ROWS, 1 << (len(jobs) - 1).bit_length())
        padding = rows - len(jobs)
        integers = torch.tensor(columns + [(0, discard, columns[0][2], 1)] * padding).T.contiguous()
        positions = torch.tensor(places + [0] * padding, dtype=torch.float32)
        if rows not in self._steps:
            self._steps[rows] = self._prepare(integers.to(self._device), positions.to(self._device))
        step = self._steps[rows]
        step.integers.copy_(integers, non_blocking=True)
        step.positions.copy_(positions, non_blocking=True)
        return step.run()[: len(jobs)]

    def _prepare(self, integers: Tensor, positions: Tensor) -> _Step:
        run = partial(_decode, self._policy, self._pool, self._table.slots, integers, positions)
        return _Step(integers, positions, _captured(run) if self._captures else run)


def _decode(policy: Policy, pool: KvPool, table: Tensor, integers: Tensor, positions: Tensor) -> Tensor:
    tokens, write_slots, table_rows, lengths = integers

    def attend(layer: int, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        cache = pool.layer(layer)
        cache.index_copy_(2, write_slots, torch.stack([key, value]))
        return paged_attention(query.transpose(0, 1), cache, table, table_rows, lengths)

    return policy.body.run(tokens, positions, attend)


def _captured(run: Callable[[], Tensor]) -> Callable[[], Tensor]:
    """A step may be run twice, since it writes the same values to the same slots."""
    run()  # Compiling the kernel cannot be captured.
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph, capture_error_mode="thread_local"):
        output = run()

    def replay() -> Tensor:
        graph.replay()
        return output

    return replay
