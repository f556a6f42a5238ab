"""From what each rank computed to the whole result on all of them."""

from collections import Counter
from collections.abc import Mapping, Sequence

import numpy as np
import torch
from torch import Tensor

from relax_backends.trainer.ranks import Ranks
from relax_backends.trainer.trainer import add_shares
from relax_core import Floats, Loss, Sample


class Tally:
    """One step's loss on one rank. Of several ranks that score the same samples, all but one are a `replica`."""

    def __init__(self, loss: Loss, ranks: Ranks, device: torch.device, *, replica: bool = False) -> None:
        self._loss = loss
        self._ranks = ranks
        self._replica = replica
        self._shares = {"loss": torch.zeros((), device=device)}
        self._failure: Exception | None = None

    def add(self, batch: Sequence[Sample], log_probs: Tensor, entropy: Tensor) -> Tensor:
        """What to differentiate for this micro-batch."""
        # The other ranks wait for this one's backward pass, even if it has no samples or its loss fails.
        value = log_probs[:0].sum()
        if batch and self._failure is None:
            try:
                share, diagnostics = self._loss(batch, log_probs, entropy)
                add_shares(self._shares, share, diagnostics)
                value = value + share
            except Exception as error:
                self._failure = error
        return value

    def totals(self) -> dict[str, Tensor]:
        """The loss and its diagnostics over all ranks. If the loss failed on any, this raises on all."""
        self._ranks.raise_together(self._failure)
        mine = {} if self._replica else {name: float(share) for name, share in self._shares.items()}
        # By name, as a rank with no samples has not seen the loss's diagnostics.
        summed: Counter[str] = Counter()
        for shares in self._ranks.exchange(mine):
            summed.update(shares)
        return {name: torch.tensor(total) for name, total in summed.items()}


def join_log_probs(ranks: Ranks, samples: Sequence[Sample], mine: Mapping[Sample, Floats]) -> list[Floats]:
    """`mine` has each distinct sample. It is scored by one rank and is zero on the others, so the sum is exact."""
    if not mine:
        return []
    joined = ranks.sum(torch.from_numpy(np.concatenate(list(mine.values())))).cpu()
    aligned = dict(zip(mine, joined.split([len(array) for array in mine.values()]), strict=True))
    return [aligned[sample].numpy() for sample in samples]
