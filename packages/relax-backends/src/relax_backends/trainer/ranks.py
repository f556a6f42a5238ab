"""Collectives over a trainer's ranks. Every rank makes every call, in the same order."""

import json
import math
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch
from torch import Tensor, distributed

from relax_backends.trainer.scoring import Scores
from relax_core import Floats, InputError, Loss, RunError, Sample


class Ranks:
    """The ranks of a group, or of the grid that it spans with the groups `across` it."""

    def __init__(
        self, group: distributed.ProcessGroup, device: torch.device, across: Sequence[distributed.ProcessGroup] = ()
    ) -> None:
        self._groups, self._device = [group, *across], device
        sizes = [each.size() for each in self._groups]
        self.rank = int(np.ravel_multi_index([each.rank() for each in self._groups], sizes))
        self.count = math.prod(sizes)

    def all_reduce(self, tensor: Tensor, operation: Any = distributed.ReduceOp.SUM) -> Tensor:
        total = tensor.to(self._device, copy=True)
        for group in self._groups:
            distributed.all_reduce(total, operation, group=group)
        return total

    def maximum(self, tensor: Tensor) -> Tensor:
        return self.all_reduce(tensor, distributed.ReduceOp.MAX)

    def most(self, number: int) -> int:
        return int(self.maximum(torch.tensor(number)))

    def all_gather_json(self, value: object) -> list[Any]:
        """Every rank's value. It is sent as JSON, because torch's object collectives use pickle."""
        encoded = torch.tensor(list(json.dumps(value).encode()), dtype=torch.uint8)
        sizes = torch.zeros(self.count, dtype=torch.int64)
        sizes[self.rank] = len(encoded)
        lengths = self.all_reduce(sizes).tolist()
        joined = torch.zeros(sum(lengths), dtype=torch.uint8)
        joined.split(lengths)[self.rank].copy_(encoded)
        return [json.loads(bytes(text.tolist())) for text in self.all_reduce(joined).cpu().split(lengths)]

    @contextmanager
    def failing_together(self) -> Iterator[None]:
        """If the block fails on any rank, raise on all. The block itself must call no collective."""
        try:
            yield
        except Exception as error:
            self.raise_together(error)
            raise
        self.raise_together(None)

    def raise_together(self, error: Exception | None) -> None:
        """If any rank has an error, raise on all, so that none goes on to wait for the others."""
        if not self.most(int(error is not None)):
            return
        reports = self.all_gather_json(None if error is None else [type(error).__name__, str(error)])
        if error is not None:
            raise error
        for rank, report in enumerate(reports):
            if report is not None:
                kind, message = report
                if kind == InputError.__name__:
                    raise InputError(message)
                raise RunError(message if kind == RunError.__name__ else f"Trainer rank {rank}: {kind}: {message}")


class LossAccumulator:
    """Accumulates one step's loss on one rank. A `replica` repeats another rank's samples, and is not counted."""

    def __init__(self, loss: Loss, ranks: Ranks, device: torch.device, *, replica: bool = False) -> None:
        self._loss = loss
        self._ranks = ranks
        self._replica = replica
        self._totals = {"loss": torch.zeros((), device=device)}
        self._failure: Exception | None = None

    def add(self, batch: Sequence[Sample], scores: Scores) -> Tensor:
        """Add a micro-batch's loss, and return the scalar to call `backward` on."""
        # The other ranks wait for this one's backward pass, even if it has no samples or its loss fails.
        value = scores[0][:0].sum()
        if batch and self._failure is None:
            try:
                term, diagnostics = self._loss(batch, *scores)
                accumulate_metrics(self._totals, term, diagnostics)
                value = value + term
            except Exception as error:
                self._failure = error
        return value

    def totals(self, counts: Mapping[str, Tensor]) -> dict[str, Tensor]:
        """The loss, its diagnostics and `counts` over all ranks. If the loss failed on any, this raises on all."""
        self._ranks.raise_together(self._failure)
        mine = {} if self._replica else {name: float(total) for name, total in {**self._totals, **counts}.items()}
        # Sum by name, because a rank with no samples does not know which diagnostics the loss returns.
        summed: Counter[str] = Counter()
        for totals in self._ranks.all_gather_json(mine):
            summed.update(totals)
        return {name: torch.tensor(total) for name, total in summed.items()}


def accumulate_metrics(totals: dict[str, Tensor], loss: Tensor, diagnostics: dict[str, Tensor]) -> None:
    for name, value in {"loss": loss.detach(), **diagnostics}.items():
        totals[name] = totals.get(name, 0) + value


def all_reduce_log_probs(ranks: Ranks, samples: Sequence[Sample], mine: Mapping[Sample, Floats]) -> list[Floats]:
    """`mine` has every distinct sample, with zeros where another rank scored it, so summing over ranks is exact."""
    if not mine:
        return []
    joined = ranks.all_reduce(torch.from_numpy(np.concatenate(list(mine.values())))).cpu()
    aligned = dict(zip(mine, joined.split([len(array) for array in mine.values()]), strict=True))
    return [aligned[sample].numpy() for sample in samples]
