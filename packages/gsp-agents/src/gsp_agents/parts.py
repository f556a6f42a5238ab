"""Custom replacements for the pieces of an actor."""

from collections.abc import Callable
from dataclasses import dataclass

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
    """From raw readings [robots, n] to the number that each robot sends, [robots]."""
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
