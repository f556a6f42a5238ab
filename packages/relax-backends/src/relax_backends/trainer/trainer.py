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
        totals: dict[str, Tensor] = {}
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
        try:
            save_file(masters, directory / "model.safetensors")
            save_file(self._optimizer.state(), directory / "optimizer.safetensors")
        except SafetensorError as error:
            raise RunError(f"Cannot write the checkpoint in {directory.parent}: {error}") from error
        state = {"format_version": FORMAT_VERSION, "updates": self._optimizer.updates}
        (directory / "trainer.json").write_text(json.dumps(state))

    def load(self, directory: Path) -> None:
        weights = saved_weights(directory)
        with torch.no_grad():
            for name, master in self._policy.masters.items():
                master.copy_(weights[name])
        self._policy.load_weights(self._policy.masters.items())
        self._optimizer.restore(load_file(directory / "optimizer.safetensors"), _saved_state(directory)["updates"])


def saved_weights(directory: Path) -> dict[str, Tensor]:
    """The float32 weights that `TorchTrainer.save` wrote."""
    _saved_state(directory)
    return load_file(directory / "model.safetensors")


def _saved_state(directory: Path) -> dict[str, int]:
    state: dict[str, int] = json.loads((directory / "trainer.json").read_text())
    if state["format_version"] > FORMAT_VERSION:
        raise InputError(f"{directory} was written by a newer release (format {state['format_version']}). Upgrade.")
    return state
