"""Reduces losses, metrics and log-probs over a trainer's ranks."""

from collections import Counter
from collections.abc import Mapping, Sequence

import numpy as np
import torch
from torch import Tensor

from relax_backends.trainer.ranks import Ranks
from relax_backends.trainer.trainer import accumulate_metrics
from relax_core import Floats, Loss, Sample


class LossAccumulator:
    """Accumulates one step's loss on one rank. A `replica` repeats another rank's samples, and is not counted."""

    def __init__(self, loss: Loss, ranks: Ranks, device: torch.device, *, replica: bool = False) -> None:
        self._loss = loss
        self._ranks = ranks
        self._replica = replica
        self._totals = {"loss": torch.zeros((), device=device)}
        self._failure: Exception | None = None

    def add(self, batch: Sequence[Sample], log_probs: Tensor, entropy: Tensor) -> Tensor:
        """Add a micro-batch's loss, and return the scalar to call `backward` on."""
        # The other ranks wait for this one's backward pass, even if it has no samples or its loss fails.
        value = log_probs[:0].sum()
        if batch and self._failure is None:
            try:
                term, diagnostics = self._loss(batch, log_probs, entropy)
                accumulate_metrics(self._totals, term, diagnostics)
                value = value + term
            except Exception as error:
                self._failure = error
        return value

    def totals(self) -> dict[str, Tensor]:
        """The loss and its diagnostics over all ranks. If the loss failed on any, this raises on all."""
        self._ranks.raise_together(self._failure)
        mine = {} if self._replica else {name: float(total) for name, total in self._totals.items()}
        # Sum by name, because a rank with no samples does not know which diagnostics the loss returns.
        summed: Counter[str] = Counter()
        for totals in self._ranks.all_gather_json(mine):
            summed.update(totals)
        return {name: torch.tensor(total) for name, total in summed.items()}


def all_reduce_log_probs(ranks: Ranks, samples: Sequence[Sample], mine: Mapping[Sample, Floats]) -> list[Floats]:
    """`mine` has every distinct sample, with zeros where another rank scored it, so summing over ranks is exact."""
    if not mine:
        return []
    joined = ranks.all_reduce(torch.from_numpy(np.concatenate(list(mine.values())))).cpu()
    aligned = dict(zip(mine, joined.split([len(array) for array in mine.values()]), strict=True))
    return [aligned[sample].numpy() for sample in samples]
