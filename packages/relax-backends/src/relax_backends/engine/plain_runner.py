"""The plain path's forward pass: one job at a time, through the model's own attention and cache."""

from typing import Any

import torch
from torch import Tensor

from relax_backends.engine.scheduler import Batch, Job
from relax_backends.model.policy import Policy


class PlainRunner:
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
