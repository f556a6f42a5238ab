"""The engine's forward pass, on the fast path and on the plain one."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from relax_backends.engine.decode_attention import DecodeAttention
from relax_backends.engine.kv_pool import KvPool
from relax_backends.engine.scheduler import Batch, Job
from relax_backends.model.media_tokens import rotary_positions
from relax_backends.model.policy import Policy
from relax_backends.model.prefix_tree import PrefixTree
from relax_backends.model.tree_attention import TreeAttention, to_device
from relax_core import Floats, Integers


@dataclass(frozen=True)
class _Part:
    """The decode rows or the prefill rows of a forward pass."""

    keys: Integers
    positions: Floats
    """[axes, rows], where a single axis is broadcast to all."""
    write_slots: Integers
    row_of_job: Integers
    attend: Callable[[int, Tensor], Tensor]


class TreeRunner:
    """The fast path: decoding and prefill together, each distinct token once."""

    def __init__(self, policy: Policy, cache_tokens: int, graph_batch_size: int = 0) -> None:
        """With `graph_batch_size`, the most jobs that run at once, decode-only steps go to a `GraphDecoder`."""
        self._policy = policy
        self._spec = policy.spec
        self._pool = KvPool(policy.spec, cache_tokens)
        self._graphs = None
        if graph_batch_size:
            from relax_backends.engine.graph_decoder import GraphDecoder  # It needs Triton.

            self._graphs = GraphDecoder(policy, self._pool, graph_batch_size)

    def next_logits(self, batch: Batch) -> Tensor:
        """[jobs, vocabulary]."""
        head: Callable[[Tensor], Tensor] = self._policy.module.lm_head
        if self._graphs and not batch.prefill:
            return head(self._graphs.hidden_states(batch.decode))
        plans = ((self._decode_part, batch.decode), (self._prefill_part, batch.prefill))
        parts = [plan(jobs) for plan, jobs in plans if jobs]
        sizes = [len(part.keys) for part in parts]
        write_rows = self._pool.locate(np.concatenate([part.write_slots for part in parts]))

        def attend(layer: int, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
            self._pool.write(layer, write_rows, key, value)
            queries = query.split(sizes, dim=1)
            return torch.cat([part.attend(layer, own) for part, own in zip(parts, queries, strict=True)])

        keys = np.concatenate([part.keys for part in parts])
        axes = max(len(part.positions) for part in parts)
        positions = np.hstack([np.broadcast_to(part.positions, (axes, len(part.keys))) for part in parts])
        media = [item for job in batch.prefill for item in job.request.media]
        hidden = self._policy.backbone.hidden_states(keys, positions, attend, media)
        rows = np.concatenate([part.row_of_job + sum(sizes[:index]) for index, part in enumerate(parts)])
        distinct, of_job = np.unique(rows, return_inverse=True)
        if len(distinct) == len(rows):
            return head(hidden[to_device(rows, hidden.device)])
        return head(hidden[to_device(distinct, hidden.device)]).index_select(0, to_device(of_job, hidden.device))

    def _decode_part(self, jobs: list[Job]) -> _Part:
        # Jobs with identical tokens share their last slot, and are decoded as one row until they diverge.
        distinct: dict[int, Job] = {}
        for job in jobs:
            distinct.setdefault(job.slots[-1], job)
        row_of_slot = {slot: row for row, slot in enumerate(distinct)}
        is_new = [job.cached < len(job.tokens) for job in distinct.values()]
        return _Part(
            keys=np.array([job.tokens[-1] for job in distinct.values()]),
            positions=np.array([[len(job.tokens) - 1 + job.position_shift for job in distinct.values()]], np.float32),
            write_slots=np.where(is_new, list(distinct), self._pool.discard_slot),
            row_of_job=np.array([row_of_slot[job.slots[-1]] for job in jobs]),
            attend=DecodeAttention(list(distinct.values()), self._pool, self._spec),
        )

    def _prefill_part(self, jobs: list[Job]) -> _Part:
        tree = PrefixTree([np.array(job.keys(), dtype=np.int64) for job in jobs])
        slots, is_new = np.empty(len(tree), dtype=np.int64), np.zeros(len(tree), dtype=np.bool_)
        for job, path in zip(jobs, tree.paths, strict=True):
            slots[path] = job.slots
            is_new[path[job.cached :]] = True
        last_nodes = np.array([path[-1] for path in tree.paths])
        queries = np.union1d(np.flatnonzero(is_new), last_nodes)
        attention = TreeAttention(tree.tiles(queries), self._spec.device, self._spec.dtype)
        read_rows = self._pool.locate(slots[attention.key_nodes])
        positions = tree.merge([rotary_positions(self._spec, job.tokens, job.request.media) for job in jobs])
        return _Part(
            keys=tree.tokens[queries],
            positions=positions[:, queries],
            write_slots=np.where(is_new, slots, self._pool.discard_slot)[queries],
            row_of_job=np.searchsorted(queries, last_nodes),
            attend=lambda layer, query: attention(query, *self._pool.read(layer, read_rows)),
        )


class PlainRunner:
    """The plain path: one job at a time, through the model's own attention and cache."""

    def __init__(self, policy: Policy) -> None:
        self._policy = policy
        self._caches: dict[Job, Any] = {}

    def next_logits(self, batch: Batch) -> Tensor:
        """[jobs, vocabulary]."""
        self._caches = {job: self._caches[job] for job in batch.decode}
        return torch.stack([self._advance(job) for job in batch.jobs])

    def _advance(self, job: Job) -> Tensor:
        cache = self._caches.get(job)
        # A model that returns no cache gets the whole sequence each time.
        tokens = torch.tensor([job.tokens if cache is None else job.tokens[-1:]], device=self._policy.spec.device)
        # Pass no mask with a cache, or recurrent layers would broadcast the new token over the mask's length.
        context = {"attention_mask": torch.ones_like(tokens)} if cache is None else {"cache": cache}
        output = self._policy.module(input_ids=tokens, use_cache=True, logits_to_keep=1, **context)
        self._caches[job] = output.get("cache")
        logits: Tensor = output.logits[0, -1]
        return logits
