"""The experts that each token in the KV cache went to. They are kept on the host, by the token's slot."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from relax_backends.engine.decode_graphs import batch_sizes
from relax_backends.engine.scheduler import Job
from relax_backends.model.routing import Routing
from relax_core import Integers


class RoutedExperts:
    def __init__(self, routing: Routing, max_jobs: int, device: torch.device) -> None:
        self._routing = routing
        self.decoded = self._buffer(batch_sizes(max_jobs)[-1], device)
        """What a decode step chose. Its address never changes, so a CUDA graph can write to it."""
        self.allocate(0)

    def allocate(self, cache_tokens: int) -> None:
        """There is also an entry for the cache's discard slot. Memory is committed only as slots are first used."""
        like = self._routing.unknown(0)
        self._by_slot = np.empty((cache_tokens + 1, *like.shape[1:]), dtype=like.dtype)

    def for_prefill(self, rows: int) -> Tensor:
        return self._buffer(rows, self.decoded.device)

    def store(self, slots: Integers, chosen: Tensor) -> None:
        """`chosen` is [rows, layers, top k], and begins with a row for each of the slots."""
        self._by_slot[slots] = np.sort(chosen[: len(slots)].cpu().numpy())

    def give(self, jobs: Sequence[Job]) -> None:
        """Do this at every token, as a pre-empted job may be recomputed with other weights."""
        for job in jobs:
            if job.request.return_routed_experts:
                job.add_experts(self._by_slot[job.slots[job.routed_length :].tolist()])

    def _buffer(self, rows: int, device: torch.device) -> Tensor:
        routing = self._routing
        return torch.empty((rows, len(routing.layers), routing.top_k), dtype=routing.dtype, device=device)
