"""The engine's forward passes on the plain path."""

from typing import Any

import torch
from torch import Tensor

from relax_backends.engine.sampler import sample_for
from relax_backends.engine.scheduler import Batch, Job
from relax_backends.model.policy import Policy


class PlainRunner:
    """The plain path: one job at a time, through the model's own attention and cache."""

    def __init__(self, policy: Policy) -> None:
        self._policy = policy
        self._caches: dict[Job, Any] = {}

    def allocate(self, cache_tokens: int) -> None:
        """Each job's cache grows as it needs to."""

    def free(self) -> None:
        self._caches = {}

    def next_tokens(self, batch: Batch) -> list[tuple[int, float]]:
        self._caches = {job: self._caches[job] for job in batch.decode}
        logits = torch.stack([self._advance(job) for job in batch.jobs])
        return sample_for(self._policy.kernels, logits, range(len(logits)), batch.jobs)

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
