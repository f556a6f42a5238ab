"""Custom replacements for the pieces of an actor, and what makes them reproducible and resumable."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor, nn

from gsp_agents.config import ActorConfig
from gsp_agents.environment import Array, Spec, Step
from gsp_agents.learners.learner import Learner


@dataclass(frozen=True, kw_only=True)
class Parts:
    """Each replaces the built-in one. What a robot computes is in torch, so that it is exported with the policy."""

    reward: Callable[[Array, Array, Step], Array] | None = None
    """From observations, the actions taken on them and the step that followed, to [worlds, robots]."""
    observation: Callable[[Tensor], Tensor] | None = None
    """From raw readings [robots, n] to what the learner sees, [robots, m]."""
    message: Callable[[Tensor], Tensor] | None = None
    """From raw readings [robots, n] to what each robot sends, [robots] or [robots, k]."""
    target: Callable[[Step], Array] | None = None
    """From a step to what should have been predicted before it: [worlds], [worlds, robots] or [worlds, robots, k]."""
    predictor: Callable[[int, int, int], nn.Module] | None = None
    """From (steps, heard, k) to a module that maps [robots, steps, heard] to [robots, k]. A tanh follows it."""
    learner: Callable[[ActorConfig, int, Spec, torch.device], Learner] | None = None
    """From (config, inputs, spec, device)."""

    @property
    def given(self) -> list[str]:
        return [name for name, part in vars(self).items() if part is not None]


NO_PARTS = Parts()


def require_shape(part: str, result: object, *shape: int | None, meaning: str) -> Tensor:
    """Returns a part's result if it is a float32 tensor of this shape. A size of None matches any."""
    found = tuple(result.shape) if isinstance(result, Tensor) else ()
    fits = len(found) == len(shape) and all(size in (None, n) and n for size, n in zip(shape, found, strict=True))
    if not (isinstance(result, Tensor) and fits and result.dtype == torch.float32):
        got = f"{result.dtype} of shape {found}" if isinstance(result, Tensor) else type(result).__name__
        raise ValueError(f"Your {part} should give a float32 tensor {meaning}. For {shape[0]} robots it gave {got}.")
    return result


@contextmanager
def seeded_update(predictor: nn.Module | None, device: torch.device, seed: int, update: int) -> Iterator[None]:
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
