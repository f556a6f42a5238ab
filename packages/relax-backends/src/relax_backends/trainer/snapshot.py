"""One rank's part of a checkpoint, between the step that made it and its files."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Self

import torch
from torch import Tensor

from relax_backends.trainer.checkpoint import TrainerState, write_shard


@dataclass(frozen=True)
class RankSnapshot:
    """Implements `Snapshot`. Nothing here is a collective, so each rank may write when it likes."""

    state: TrainerState
    rank: int
    ranks: int
    is_copy: Callable[[Tensor], bool] = lambda _: False
    """Whether a tensor is already a host copy that nothing writes to, as those of a sleeping trainer are."""
    folder: str = ""

    @property
    def nbytes(self) -> int:
        return sum(tensor.nbytes for tensor in (*self.state.weights.values(), *self.state.optimizer.values()))

    def on_host(self) -> Self:
        def copied(tensors: dict[str, Tensor]) -> dict[str, Tensor]:
            return {
                key: tensor.detach().to("cpu", copy=not self.is_copy(tensor), memory_format=torch.contiguous_format)
                for key, tensor in tensors.items()
            }

        state = replace(self.state, weights=copied(self.state.weights), optimizer=copied(self.state.optimizer))
        return replace(self, state=state)

    def write(self, directory: Path) -> None:
        write_shard(directory / self.folder, self.state, self.rank, self.ranks)
