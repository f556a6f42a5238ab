"""Seeding and optimizer state, so that a custom learner or predictor is reproducible and resumes exactly."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager

import numpy as np
import torch
from torch import nn

from gsp_agents.environment import Array


@contextmanager
def updating(predictor: nn.Module | None, device: torch.device, seed: int, update: int) -> Iterator[None]:
    """Seeds torch for this one update, and turns the predictor's dropout and batch statistics on for it."""
    drawn = int(np.random.default_rng([seed, update]).integers(2**63))
    gpus = [device] if device.type == "cuda" else []
    with torch.random.fork_rng(devices=gpus):
        torch.default_generator.manual_seed(drawn)
        for gpu in gpus:
            with torch.cuda.device(gpu):
                torch.cuda.manual_seed(drawn)
        try:
            if predictor is not None:
                predictor.train()
            yield
        finally:
            if predictor is not None:
                predictor.eval()


def optimizer_arrays(learner: nn.Module) -> dict[str, Array]:
    """The state of each `torch.optim` optimizer that is an attribute of the learner, if it is all tensors."""
    arrays: dict[str, Array] = {}
    for name, optimizer in _optimizers(learner).items():
        states = optimizer.state_dict()["state"]
        values = {f"{name}/{index}/{key}": value for index, state in states.items() for key, value in state.items()}
        if all(isinstance(value, torch.Tensor) for value in values.values()):
            arrays |= {key: value.detach().cpu().numpy() for key, value in values.items()}
    return arrays


def restore_optimizers(learner: nn.Module, arrays: Mapping[str, Array]) -> None:
    """Hyperparameters such as the learning rate stay as the learner set them."""
    for name, optimizer in _optimizers(learner).items():
        states: dict[int, dict[str, torch.Tensor]] = {}
        for path, array in arrays.items():
            owner, index, key = path.split("/")
            if owner == name:
                states.setdefault(int(index), {})[key] = torch.tensor(array)
        optimizer.load_state_dict(optimizer.state_dict() | {"state": states})


def _optimizers(learner: nn.Module) -> dict[str, torch.optim.Optimizer]:
    """The key includes the class name, so that an optimizer never loads the state of another kind."""
    return {
        f"{prefix}.{name}.{type(value).__name__}": value
        for prefix, module in learner.named_modules()
        for name, value in vars(module).items()
        if isinstance(value, torch.optim.Optimizer)
    }
