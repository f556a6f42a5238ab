"""The engine's forward passes on the fast path."""

import numpy as np
from torch import Tensor

from relax_backends.engine.decoder import Decoder
from relax_backends.engine.page_table import PageTable
from relax_backends.engine.sampler import sample_for
from relax_backends.engine.scheduler import Batch, Job
from relax_backends.kernels.tables import KvCache, to_device
from relax_backends.model.media_tokens import rotary_positions
from relax_backends.model.policy import Policy
from relax_backends.model.prefix_tree import PrefixTree


class TreeRunner:
    """The fast path, which computes each distinct token once."""

    def __init__(self, policy: Policy, max_jobs: int, max_length: int) -> None:
        self._policy, spec = policy, policy.spec
        self._cache = KvCache(*spec.cache_shape, spec.dtype, spec.device)
        self._page_table = PageTable(max_jobs, max_length, spec.device)
        self._decoder = Decoder(policy, self._cache, self._page_table)

    def allocate(self, cache_tokens: int) -> None:
        self._cache.allocate(cache_tokens)
        self._page_table.slots[self._page_table.spare_row, :1].fill_(self._cache.discard_slot)

    def free(self) -> None:
        self._decoder.interrupt()
        self._cache.free()

    def next_tokens(self, batch: Batch) -> list[tuple[int, float]]:
        """The next token of each of `batch.jobs`, and its log-prob."""
        self._page_table.keep(batch.decode)
        # Decode first, because a prefill may read the slots that it fills.
        chosen = self._decoder.step(batch.decode) if batch.decode else []
        return chosen + (self._prefill(batch.prefill) if batch.prefill else [])

    def _prefill(self, jobs: list[Job]) -> list[tuple[int, float]]:
        policy, spec, kernels, cache = self._policy, self._policy.spec, self._policy.kernels, self._cache
        self._decoder.interrupt()
        tree = PrefixTree([np.array(job.keys()[: len(job.slots)], dtype=np.int64) for job in jobs])
        slots, is_new = np.empty(len(tree), dtype=np.int64), np.zeros(len(tree), dtype=np.bool_)
        for job, path in zip(jobs, tree.paths, strict=True):
            slots[path] = job.slots
            is_new[path[job.cached :]] = True
        last_nodes = {job: path[-1] for job, path in zip(jobs, tree.paths, strict=True) if job.is_prefilled}
        ends, end_of_job = np.unique(np.array(list(last_nodes.values()), dtype=np.int64), return_inverse=True)
        queries = np.union1d(np.flatnonzero(is_new), ends)
        attention = kernels.prefill_attention(tree, queries, slots, spec.device, spec.dtype)
        written = np.full(kernels.padded(len(queries)), cache.discard_slot)
        written[: len(queries)] = np.where(is_new, slots, cache.discard_slot)[queries]
        write_slots = to_device(written, spec.device)

        def attend(layer: int, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
            kernels.store(key, value, cache, layer, write_slots)
            return attention(query, cache, layer)

        positions = tree.merge([rotary_positions(spec, job.tokens, job.request.media) for job in jobs])
        media = [item for job in jobs for item in job.request.media]
        hidden = policy.backbone.hidden_states(tree.tokens[queries], positions[:, queries], attend, media)
        if not last_nodes:
            return []
        self._page_table.add(list(last_nodes))
        rows = np.pad(np.searchsorted(queries, ends), (0, kernels.padded(len(ends)) - len(ends)))
        logits = policy.module.lm_head(hidden.index_select(0, to_device(rows, spec.device)))
        return sample_for(kernels, logits, end_of_job.tolist(), list(last_nodes))
