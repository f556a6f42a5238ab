"""Cascade attention for decoding: a prompt's keys and values are read once for all the jobs that share it."""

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

# A shorter shared prefix is cheaper to read with each prompt than to give a matmul of its own.
_MIN_SHARED_PREFIX = 64


class DecodeAttention:
    """Built once for a forward pass. Jobs are laid out as a grid with a row for each distinct prompt.

    A job's keys are in three parts: the prefix that all prompts share, the rest of its prompt, and its response.
    """

    def __init__(self, jobs: Sequence[Job], pool: KvPool, spec: ModelSpec) -> None:
        self._pool = pool
        jobs_by_prompt: dict[int, list[int]] = {}
        for index, job in enumerate(jobs):
            jobs_by_prompt.setdefault(job.slots[job.prompt_length - 1], []).append(index)
        grid, occupied = _padded(list(jobs_by_prompt.values()))
        self._prompts = len(grid)
        self._job_of_cell = to_device(grid.ravel(), spec.device)
        self._cell_of_job = to_device(np.flatnonzero(occupied)[np.argsort(grid[occupied])], spec.device)

        prompt_slots, in_prompt = _padded([jobs[first].slots[: jobs[first].prompt_length] for first in grid[:, 0]])
        # A slot identifies a whole prefix, so two prompts have no slot in common after they diverge.
        shared = int(((prompt_slots == prompt_slots[0]) & in_prompt).all(axis=0).sum())
        shared = shared if _MIN_SHARED_PREFIX <= shared < prompt_slots.shape[1] else 0
        self._shared_rows = pool.locate(prompt_slots[0, :shared]) if shared else None
        response_slots, in_response = _padded([job.slots[job.prompt_length :] for job in jobs])
        self._prompt_rows = pool.locate(prompt_slots[:, shared:])
        keys, values = pool.locate(response_slots).view(2, pool.heads * len(jobs), response_slots.shape[1])
        queries_per_key = spec.text_config.num_attention_heads // pool.heads
        self._response_keys, self._response_values = keys, values.repeat_interleave(queries_per_key, dim=0)
        self._widths = [shared, prompt_slots.shape[1] - shared, response_slots.shape[1]]
        in_prompt = np.arange(prompt_slots.shape[1]) < np.array([job.prompt_length for job in jobs])[:, None]
        visible = np.concatenate([in_prompt, in_response], axis=1)
        self._mask = additive_mask(visible, spec.device, torch.float32)[:, None]

    def __call__(self, layer: int, query: Tensor) -> Tensor:
        """[heads, jobs, head size] to [jobs, heads, head size]."""
        heads, size = self._pool.heads, query.shape[-1]
        # [key heads, jobs, query heads to a key head, head size]
        query = (query * size**-0.5).unflatten(0, (heads, -1)).transpose(1, 2).contiguous()
        prompt_key, prompt_value = (
            tensor.view(heads, self._prompts, -1, size) for tensor in self._pool.read(layer, self._prompt_rows)
        )
        response_scores = self._pool.scores(layer, self._response_keys, query.flatten(0, 1))
        scores = [self._by_prompt(query, prompt_key.mT), response_scores.unflatten(0, query.shape[:2])]
        if self._shared_rows is not None:
            shared_key, shared_value = self._pool.read(layer, self._shared_rows)
            scores.insert(0, (query.flatten(1, 2) @ shared_key.mT).unflatten(1, query.shape[1:3]))
        weights = torch.cat(scores, dim=-1).float().add_(self._mask).softmax(-1).to(query.dtype)
        on_shared, on_prompt, on_response = weights.split(self._widths, dim=-1)
        output = self._by_prompt(on_prompt, prompt_value)
        if on_response.numel():
            output += self._pool.weighted_sum(layer, self._response_values, on_response.flatten(0, 2)).view_as(output)
        if self._shared_rows is not None:
            output += (on_shared.flatten(1, 2) @ shared_value).view_as(output)
        return output.transpose(0, 1).flatten(1, 2)

    def _by_prompt(self, per_job: Tensor, per_prompt: Tensor) -> Tensor:
        """Multiply each job's matrices by its prompt's, with one matmul for each prompt."""
        heads, _, rows, inner = per_job.shape
        product = per_job.index_select(1, self._job_of_cell).view(heads, self._prompts, -1, inner) @ per_prompt
        return product.view(heads, -1, rows, product.shape[-1]).index_select(1, self._cell_of_job)


def _padded(rows: Sequence[Sequence[int]]) -> tuple[Integers, NDArray[np.bool_]]:
    """The rows as a padded matrix, and its mask. Padding repeats a real entry, since an unused slot may hold NaN."""
    lengths = np.array([len(row) for row in rows])
    real = np.arange(lengths.max()) < lengths[:, None]
    matrix = np.full(real.shape, rows[0][0], dtype=np.int64)
    matrix[real] = np.concatenate([np.asarray(row) for row in rows])
    return matrix, real
