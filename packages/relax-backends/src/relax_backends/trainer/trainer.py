"""The trainer for one device."""

import json
from collections.abc import Sequence
from pathlib import Path

import torch
from safetensors import SafetensorError
from safetensors.torch import load_file, save_file
from torch import Tensor

from relax_backends.config import TrainerConfig
from relax_backends.model.policy import Policy
from relax_backends.model.spec import blaming
from relax_backends.trainer.forward import TorchForward
from relax_backends.trainer.optimizer import Optimizer
from relax_core import InputError, Loss, RunError, Sample
from relax_core.seams.weights import NamedTensors

FORMAT_VERSION = 1


class TorchTrainer(TorchForward):
    """Implements `Trainer`. `total_updates` is the length of the learning-rate schedule."""

    def __init__(self, policy: Policy, config: TrainerConfig, total_updates: int = 1) -> None:
        super().__init__(policy, config)
        self._optimizer = Optimizer(policy, config, total_updates)
        if config.gradient_checkpointing:
            policy.recompute_layers()

    def step(self, samples: Sequence[Sample], loss: Loss) -> dict[str, float]:
        try:
            totals = self.backward(samples, loss)
            return {name: float(total) for name, total in totals.items()} | self._optimizer.step()
        finally:
            self._optimizer.zero_grad()

    def backward(self, samples: Sequence[Sample], loss: Loss) -> dict[str, Tensor]:
        """Add the gradient of `loss` to the master weights, and return the loss and its diagnostics."""
        totals = {"loss": torch.zeros((), device=self._device)}
        for batch, log_probs, entropy in self.micro_batches(samples, loss.temperature):
            value, diagnostics = loss(batch, log_probs, entropy)
            value.backward()
            for name, share in {"loss": value.detach(), **diagnostics}.items():
                totals[name] = totals.get(name, 0) + share
        return totals

    def weights(self) -> NamedTensors:
        return self._policy.weights()

    def save(self, directory: Path) -> None:
        masters = {name: master.detach().contiguous() for name, master in self._policy.masters.items()}
        directory.mkdir(parents=True, exist_ok=True)
        try:
            save_file(masters, directory / "model.safetensors")
            save_file(self._optimizer.state(), directory / "optimizer.safetensors")
        except SafetensorError as error:
            raise RunError(f"Cannot write the checkpoint in {directory.parent}: {error}") from error
        state = {"format_version": FORMAT_VERSION, "updates": self._optimizer.updates}
        (directory / "trainer.json").write_text(json.dumps(state))

    def load(self, directory: Path) -> None:
        # Everything is read and checked first, so that a bad checkpoint changes nothing.
        masters, weights, updates = self._policy.masters, saved_weights(directory), _saved_updates(directory)
        with blaming(f"Cannot read the checkpoint in {directory}"):
            moments = load_file(directory / "optimizer.safetensors")
        if _shapes(weights) != _shapes(masters):
            raise InputError(f"{directory} holds the weights of another model than {self._policy.spec.name}.")
        with torch.no_grad():
            for name, master in masters.items():
                master.copy_(weights[name])
        self._policy.load_weights(masters.items())
        self._optimizer.restore(moments, updates)


def saved_weights(directory: Path) -> dict[str, Tensor]:
    """The float32 weights that `TorchTrainer.save` wrote."""
    _saved_updates(directory)
    with blaming(f"Cannot read the checkpoint in {directory}"):
        return load_file(directory / "model.safetensors")


def _saved_updates(directory: Path) -> int:
    """How many updates a checkpoint has had. Refuses a format that this release cannot read."""
    with blaming(f"Cannot read the checkpoint in {directory}"):
        state = json.loads((directory / "trainer.json").read_text())
        if state["format_version"] <= FORMAT_VERSION:
            return int(state["updates"])
    raise InputError(f"{directory} was written by a newer release (format {state['format_version']}). Upgrade.")


def _shapes(tensors: dict[str, Tensor]) -> dict[str, torch.Size]:
    return {name: tensor.shape for name, tensor in tensors.items()}
