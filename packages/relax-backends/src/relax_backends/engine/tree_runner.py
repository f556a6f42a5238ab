"""The engine's forward passes on the fast path, which compute each distinct token once."""

import numpy as np

from relax_backends.config import EngineConfig
from relax_backends.engine.decoder import Decoder
from relax_backends.engine.page_table import PageTable
from relax_backends.engine.prefill_pass import PrefillPass, Span
from relax_backends.engine.recurrent_states import RecurrentStates
from relax_backends.engine.routed_experts import RoutedExperts
from relax_backends.engine.sampler import sample_for
from relax_backends.engine.scheduler import Batch, Job
from relax_backends.kernels.tables import KvCache, to_device
from relax_backends.model.policy import Policy


class TreeRunner:
    def __init__(
        self, policy: Policy, config: EngineConfig, max_length: int, *, records_experts: bool = False
    ) -> None:
        self._policy, spec = policy, policy.spec
        self._cache = KvCache(spec.layout.cached, spec.dtype, spec.device)
        self._page_table = PageTable(config.max_running_requests, max_length, spec.device)
        self._states = RecurrentStates(policy, config.max_running_requests, config.max_prefill_tokens)
        routing = spec.routing if records_experts else None
        self._experts = RoutedExperts(routing, config.max_running_requests, spec.device) if routing else None
        self._decoder = Decoder(policy, self._cache, self._page_table, self._states, self._experts)

    def allocate(self, cache_tokens: int) -> None:
        self._states.allocate()
        self._cache.allocate(cache_tokens)
        if self._experts:
            self._experts.allocate(cache_tokens)
        self._page_table.slots[self._page_table.spare_row, :1].fill_(self._cache.discard_slot)

    def free(self) -> None:
        self._decoder.interrupt()
        self._cache.free()
        self._states.free()
        if self._experts:
            self._experts.allocate(0)

    def next_tokens(self, batch: Batch) -> list[tuple[int, float]]:
        """The next token of each of `batch.jobs`, and its log-prob."""
        self._page_table.keep(batch.decode)
        self._states.keep(batch.decode, batch.prefill)
        # Decode first, because a prefill may read the slots that it fills.
        chosen = self._decoder.step(batch.decode) if batch.decode else []
        chosen += self._prefill(batch.prefill) if batch.prefill else []
        if self._experts:
            self._experts.give(batch.jobs)
        return chosen

    def _prefill(self, jobs: list[Job]) -> list[tuple[int, float]]:
        policy = self._policy
        self._decoder.interrupt()
        # A last token that is in the cache is computed again, for its logits.
        spans = [
            Span(job, np.array(job.keys()[: len(job.slots)], dtype=np.int64), min(job.cached, len(job.slots) - 1))
            for job in jobs
        ]
        self._states.plan(spans, lambda span: self._pass([span]).run())
        forward_pass = self._pass(spans)
        hidden = forward_pass.run(self._experts)
        if not (ready := [job for job in jobs if job.is_prefilled]):
            return []
        self._page_table.add(ready)
        rows, row_of_job = np.unique(forward_pass.last_rows[: len(ready)], return_inverse=True)
        rows = np.pad(rows, (0, policy.kernels.padded(len(rows)) - len(rows)))
        logits = policy.backbone.logits(hidden.index_select(0, to_device(rows, policy.spec.device)))
        return sample_for(policy.kernels, logits, row_of_job.tolist(), ready)

    def _pass(self, spans: list[Span]) -> PrefillPass:
        return PrefillPass(self._policy, self._cache, self._states.cache, spans)
