"""Collectives over a trainer's ranks. Every rank makes every call, in the same order."""

import json
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, distributed

from relax_core import InputError, RunError


class Ranks:
    def __init__(self, group: distributed.ProcessGroup, device: torch.device) -> None:
        self.rank, self.count = group.rank(), group.size()
        self._group = group
        self._device = device

    def all_reduce(self, tensor: Tensor) -> Tensor:
        total = tensor.to(self._device, copy=True)
        distributed.all_reduce(total, group=self._group)
        return total

    def norm(self, local: Tensor) -> Tensor:
        """The norm of a vector, from the norm of each rank's part."""
        return self.all_reduce(local.square()).sqrt()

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
        reports = self.all_gather_json(None if error is None else [type(error).__name__, str(error)])
        if error is not None:
            raise error
        for rank, report in enumerate(reports):
            if report is not None:
                kind, message = report
                if kind == InputError.__name__:
                    raise InputError(message)
                raise RunError(message if kind == RunError.__name__ else f"Trainer rank {rank}: {kind}: {message}")
