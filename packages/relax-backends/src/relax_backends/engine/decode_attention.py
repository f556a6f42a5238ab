"""Attention for jobs that bring one token each. A prompt's keys are read once for all the jobs that share it."""

from collections.abc import Sequence

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from relax_backends.engine.kv_pool import KvPool
from relax_backends.engine.scheduler import Job
from relax_backends.model.spec import ModelSpec
from relax_backends.model.tree_attention import additive_mask, to_device
from relax_core import Integers

# A shorter opening is cheaper to read with each prompt than to multiply apart.
_SHORTEST_OPENING = 64


class DecodeAttention:
    """Built once for a forward pass. Jobs are laid out as a grid with a row for each distinct prompt.

    A job's keys are in three parts: the opening that all the prompts share, the rest of its prompt, and its own.
    """

    def __init__(self, jobs: Sequence[Job], pool: KvPool, spec: ModelSpec) -> None:
        self._pool = pool
        families: dict[int, list[int]] = {}
        for index, job in enumerate(jobs):
            families.setdefault(job.slots[job.prompt_length - 1], []).append(index)
        grid, occupied = _padded(list(families.values()))
        self._prompts = len(grid)
        self._job_of_cell = to_device(grid.ravel(), spec.device)
        self._cell_of_job = to_device(np.flatnonzero(occupied)[np.argsort(grid[occupied])], spec.device)

        prompt_slots, in_prompt = _padded([jobs[first].slots[: jobs[first].prompt_length] for first in grid[:, 0]])
        # A slot stands for a whole prefix, so prompts that have parted never agree again.
        opening = int(((prompt_slots == prompt_slots[0]) & in_prompt).all(axis=0).sum())
        opening = opening if _SHORTEST_OPENING <= opening < prompt_slots.shape[1] else 0
        self._opening_rows = pool.locate(prompt_slots[0, :opening]) if opening else None
        own_slots, in_own = _padded([job.slots[job.prompt_length :] for job in jobs])
        self._prompt_rows = pool.locate(prompt_slots[:, opening:])
        self._own_keys, own_values = pool.locate(own_slots).view(2, pool.heads * len(jobs), own_slots.shape[1])
        self._own_values = own_values.repeat_interleave(spec.text_config.num_attention_heads // pool.heads, dim=0)
        self._widths = [opening, prompt_slots.shape[1] - opening, own_slots.shape[1]]
        in_prompt = np.arange(prompt_slots.shape[1]) < np.array([job.prompt_length for job in jobs])[:, None]
        self._mask = additive_mask(np.concatenate([in_prompt, in_own], axis=1), spec.device, torch.float32)[:, None]

    def __call__(self, layer: int, query: Tensor) -> Tensor:
        """[heads, jobs, head size] to [jobs, heads, head size]."""
        heads, size = self._pool.heads, query.shape[-1]
        # [key heads, jobs, query heads to a key head, head size]
        query = (query * size**-0.5).unflatten(0, (heads, -1)).transpose(1, 2).contiguous()
        prompt_key, prompt_value = (
            tensor.view(heads, self._prompts, -1, size) for tensor in self._pool.read(layer, self._prompt_rows)
        )
        own_scores = self._pool.scores(layer, self._own_keys, query.flatten(0, 1))
        scores = [self._by_prompt(query, prompt_key.mT), own_scores.unflatten(0, query.shape[:2])]
        if self._opening_rows is not None:
            opening_key, opening_value = self._pool.read(layer, self._opening_rows)
            scores.insert(0, (query.flatten(1, 2) @ opening_key.mT).unflatten(1, query.shape[1:3]))
        weights = torch.cat(scores, dim=-1).float().add_(self._mask).softmax(-1).to(query.dtype)
        on_opening, on_prompt, on_own = weights.split(self._widths, dim=-1)
        output = self._by_prompt(on_prompt, prompt_value)
        if on_own.numel():
            output += self._pool.weighted_sum(layer, self._own_values, on_own.flatten(0, 2)).view_as(output)
        if self._opening_rows is not None:
            output += (on_opening.flatten(1, 2) @ opening_value).view_as(output)
        return output.transpose(0, 1).flatten(1, 2)

    def _by_prompt(self, per_job: Tensor, per_prompt: Tensor) -> Tensor:
        """Multiply each job's matrices by its prompt's, as one product for each prompt."""
        heads, _, rows, inner = per_job.shape
        product = per_job.index_select(1, self._job_of_cell).view(heads, self._prompts, -1, inner) @ per_prompt
        return product.view(heads, -1, rows, product.shape[-1]).index_select(1, self._cell_of_job)


def _padded(rows: Sequence[Sequence[int]]) -> tuple[Integers, NDArray[np.bool_]]:
    """Rows as a matrix, and which entries are real. Padding repeats a real entry: an unused slot may hold NaN."""
    lengths = np.array([len(row) for row in rows])
    real = np.arange(lengths.max()) < lengths[:, None]
    matrix = np.full(real.shape, rows[0][0], dtype=np.int64)
    matrix[real] = np.concatenate([np.asarray(row) for row in rows])
    return matrix, real
