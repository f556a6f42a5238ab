"""A decode step, from the jobs' last tokens to their next ones. The host's work does not grow with the context."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from relax_backends.engine.decode_graphs import DecodeGraphs
from relax_backends.engine.decode_pass import DecodePass
from relax_backends.engine.page_table import PageTable
from relax_backends.engine.recurrent_states import RecurrentStates
from relax_backends.engine.routed_experts import RoutedExperts
from relax_backends.engine.sampler import Ranking, ranking_for, read_tokens, sample, sampling_settings, uniform_draw
from relax_backends.engine.scheduler import Job
from relax_backends.kernels.tables import TILE_HEADER, DecodeTables, KvCache, tile_members, to_device
from relax_backends.model.policy import Policy


class Decoder:
    def __init__(
        self,
        policy: Policy,
        cache: KvCache,
        page_table: PageTable,
        states: RecurrentStates,
        experts: RoutedExperts | None = None,
    ) -> None:
        self._experts = experts
        self._policy, self._cache, self._page_table, self._states = policy, cache, page_table, states
        self._vocabulary, self._members = policy.spec.text_config.vocab_size, tile_members(policy.spec.layout.cached)
        self._graphs = self._recorded = None
        self._next: tuple[Sequence[Job], list[NDArray[Any]]] | None = None
        """The last step's jobs, and their next inputs but for the tokens and their slots."""
        if policy.kernels.has_graphs:
            self._graphs = DecodeGraphs(policy, self._run, partial(self._inputs, []), page_table.spare_row)
        elif policy.kernels.name == "cpu":
            from relax_backends.engine.recorded_steps import RecordedSteps

            self._recorded = RecordedSteps(self._logits)

    def interrupt(self) -> None:
        """Call this before a prefill, which follows each weight update, and when the cache is freed."""
        self._next = None
        if self._recorded:
            self._recorded.forget()

    def step(self, jobs: Sequence[Job]) -> list[tuple[int, float]]:
        """Each job's next token and its log-prob."""
        if self._graphs:
            inputs = self._continued(jobs) or self._inputs(jobs, self._graphs.batch_size(len(jobs)))
            sampled = self._graphs.replay(inputs, ranking_for(jobs, inputs[-1], self._vocabulary))
            self._prepare_next(jobs, inputs)
        else:
            inputs = self._inputs(jobs, 0, multiple=8 if self._recorded else 1)
            tensors = [to_device(part, self._policy.spec.device) for part in inputs]
            sampled = self._run(tensors, ranking_for(jobs, inputs[-1], self._vocabulary))
        if self._experts:
            _, write_slots, _ = inputs[0]
            self._experts.store(write_slots, self._experts.decoded)
        return read_tokens(sampled, jobs)

    def _prepare_next(self, jobs: Sequence[Job], inputs: Sequence[NDArray[Any]]) -> None:
        """While the GPU works. Jobs that have a row each will never share one again."""
        count, self._next = len(jobs), None
        _, positions, own, _, (cells, _, row_of_job), settings = following = [part.copy() for part in inputs]
        if row_of_job[count - 1] == count - 1:
            for lengths in (positions, own[:, 2], cells):
                lengths[:count] += 1
            settings[1, :count] = [uniform_draw(job, ahead=1) for job in jobs]
            self._next = jobs, following

    def _continued(self, jobs: Sequence[Job]) -> list[NDArray[Any]] | None:
        """The `_inputs`, if the last step had the same jobs."""
        if self._next is None or self._next[0] != jobs:
            return None
        inputs, count, discard = self._next[1], len(jobs), self._cache.discard_slot
        (tokens, write_slots, _), (_, new_slots, _) = inputs[0], inputs[4]
        tokens[:count], new_slots[:count] = [job.tokens[-1] for job in jobs], [job.slots[-1] for job in jobs]
        write_slots[:count] = np.where([job.cached < len(job.tokens) for job in jobs], new_slots[:count], discard)
        return inputs

    def _inputs(self, jobs: Sequence[Job], size: int, multiple: int = 1) -> list[NDArray[Any]]:
        """The arrays that `_run` takes, padded to `size` rows and jobs, or else to a `multiple` of rows."""
        table, discard = self._page_table, self._cache.discard_slot
        width = table.slots.shape[1]
        # Jobs with identical tokens share their last slot, and are decoded as one row until they diverge.
        row_of_slot: dict[int, int] = {}
        rows: list[Job] = []
        by_job = []
        for job in jobs:
            row = row_of_slot.setdefault(slot := job.slots[-1], len(rows))
            if row == len(rows):
                rows.append(job)
            by_job.append((table.rows[job] * width + len(job.slots) - 1, slot, row))
        own, shared = self._tiles(rows)
        state_rows = self._states.fork(jobs, [row for _, _, row in by_job], rows)
        by_row = [
            (job.tokens[-1], job.slots[-1] if job.cached < len(job.tokens) else discard, state_row)
            for job, state_row in zip(rows, state_rows, strict=True)
        ]
        positions = [len(job.tokens) - 1 + job.position_shift for job in rows]
        by_job += [(table.spare_row * width, discard, 0)] * (size - len(jobs))
        size = size or -(-len(rows) // multiple) * multiple
        # A row of padding writes to the discard slot, and attends to that alone.
        own += [[table.spare_row, 0, 1, row] for row in range(len(rows), size)]
        shared += [[0] * TILE_HEADER + [-1] * self._members] * (size // 2 - len(shared))
        by_row += [(0, discard, -1)] * (size - len(rows))
        return [
            np.ascontiguousarray(np.array(by_row).T),
            np.array(positions + [0] * (size - len(rows)), dtype=np.float32),
            np.array(own, dtype=np.int32),
            np.array(shared, dtype=np.int32).reshape(-1, TILE_HEADER + self._members),
            np.ascontiguousarray(np.array(by_job).T),
            sampling_settings(jobs, self._vocabulary, len(by_job)),
        ]

    def _tiles(self, rows: Sequence[Job]) -> tuple[list[list[int]], list[list[int]]]:
        """The `DecodeTables`' own and shared tiles."""
        own = [[self._page_table.rows[job], 0, len(job.slots), row] for row, job in enumerate(rows)]
        rows_by_prompt: dict[int, list[int]] = {}
        for row, job in enumerate(rows):
            rows_by_prompt.setdefault(job.slots[job.prompt_length - 1], []).append(row)
        shared = []
        for group in rows_by_prompt.values():
            length = rows[group[0]].prompt_length
            # A last row that would be alone in its tile reads the prompt by itself.
            for start in range(0, len(group) - 1, self._members):
                members = group[start : start + self._members]
                shared.append([own[members[0]][0], 0, length, *members, *[-1] * (self._members - len(members))])
                for row in members:
                    own[row][1] = length
        return own, shared

    def _run(self, inputs: Sequence[Tensor], ranking: Ranking) -> Tensor:
        *by_row, (cells, new_slots, row_of_job), settings = inputs
        self._page_table.slots.view(-1).index_copy_(0, cells, new_slots.int())
        logits = self._recorded.run(by_row) if self._recorded else self._logits(by_row)
        return sample(self._policy.kernels, logits, row_of_job, settings, ranking)

    def _logits(self, inputs: Sequence[Tensor]) -> Tensor:
        (tokens, write_slots, state_rows), positions, own, shared = inputs
        tables, backbone = DecodeTables(self._page_table.slots, own, shared), self._policy.backbone
        chosen = self._experts.decoded if self._experts else None
        forward_pass = DecodePass(
            self._policy.kernels, self._cache, write_slots, tables, self._states.cache, state_rows, chosen
        )
        return backbone.logits(backbone.run(tokens, positions, forward_pass))
