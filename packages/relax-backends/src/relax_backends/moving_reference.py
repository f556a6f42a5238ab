"""A reference model that is an earlier state of the policy."""

import gc
from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Protocol

import torch
from torch import Tensor

from relax_backends.trainer.checkpoint import REFERENCE
from relax_backends.trainer.offload import Offload
from relax_backends.trainer.snapshot import RankSnapshot
from relax_core import Floats, LogProbModel, Sample

CopyOf = Callable[[Tensor], Tensor]


class CopyableTrainer(LogProbModel, Protocol):
    def local_weights(self) -> list[Tensor]:
        """This rank's part of the trained weights that its forward pass reads. They are always the same objects."""

    def weights_changed(self) -> None:
        """Forget anything that was computed from them."""

    def snapshot_copies(self, copy_of: CopyOf) -> RankSnapshot:
        """A copy of each local weight, as a checkpoint with no optimizer state."""

    def load_copies(self, directory: Path, copy_of: CopyOf) -> None: ...


class WeightCopy:
    """Implements `MovingReference`. Each rank copies its own weights, and swaps the copy in for a forward pass.

    So it needs no communication, and under LoRA it holds only adapters. `initial` scores until the first `update`.
    """

    def __init__(self, trainer: CopyableTrainer, initial: LogProbModel | None = None) -> None:
        self._trainer, self._initial, self._offload = trainer, initial, Offload()
        self._copies: dict[Tensor, Tensor] = {}
        if initial is None:
            self.update()

    @torch.no_grad()
    def update(self) -> None:
        # Free the earlier model first: the memory plan has room for only one.
        self._copies = {}
        if self._initial is not None:
            self._initial = None
            gc.collect()  # FSDP's hooks and a model's modules refer to each other.
        self._copies = {weight: weight.detach().clone() for weight in self._trainer.local_weights()}

    def log_probs(self, samples: Sequence[Sample], temperature: float) -> list[Floats]:
        if self._initial is not None:
            return self._initial.log_probs(samples, temperature)
        # As any reference does, it routes freely and scores over the whole vocabulary.
        free = [replace(sample, routed_experts=None, sampling_mask=None) for sample in samples]
        self._swap()
        try:
            return self._trainer.log_probs(free, temperature)
        finally:
            self._swap()

    def save(self, directory: Path) -> None:
        if snapshot := self.snapshot():
            snapshot.write(directory)

    def snapshot(self) -> RankSnapshot | None:
        if not self._copies:
            return None
        snapshot = self._trainer.snapshot_copies(lambda own: self._offload.readable(self._copies[own]))
        return replace(snapshot, folder=REFERENCE, is_copy=self._offload.is_host_copy())

    def load(self, directory: Path) -> None:
        """A checkpoint without one was trained against the initial model, which this still is."""
        if (directory / REFERENCE).exists():
            self.update()
            self._trainer.load_copies(directory / REFERENCE, self._copies.__getitem__)

    def sleep(self) -> None:
        self._offload.to_host(self._copies.values())
        getattr(self._initial, "sleep", lambda: None)()

    def wake(self) -> None:
        self._offload.restore()
        getattr(self._initial, "wake", lambda: None)()

    @torch.no_grad()
    def _swap(self) -> None:
        # The values move and the tensors stay, since optimizers, engines and recorded graphs hold their addresses.
        for weight, copy in self._copies.items():
            held = weight.clone()
            weight.copy_(copy)
            copy.copy_(held)
        self._trainer.weights_changed()
