"""Converts between Gymnasium's spaces and an actor's flat arrays."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from gymnasium import spaces

from gsp_agents.environment import Array, StepError

MASK = "action_mask"
_LARGEST_FLOAT = float(np.finfo(np.float32).max) / 2  # The distance between two such bounds is still a float32.
_LARGEST_INTEGER = 2**52


class Spaces:
    """One agent's flat observation and its actions. `owner` names it in errors."""

    def __init__(self, owner: str, observations: Any, actions: Any, hidden: Sequence[int]) -> None:
        self._owner, self._observations, self._actions = owner, observations, actions
        try:
            self._size = size = spaces.flatdim(observations)
        except (ValueError, NotImplementedError):
            raise ValueError(f"{owner} has the observations {observations}, which have no fixed size") from None
        if not set(hidden) < set(range(size)):
            raise ValueError(f"hidden_observations: {owner} has entries 0 to {size - 1}, and one at least must remain")
        self._visible = np.setdiff1d(np.arange(size), hidden) if hidden else slice(None)
        self._observes_mask = isinstance(observations, spaces.Dict) and MASK in observations.spaces
        self._count = int(actions.n) if isinstance(actions, spaces.Discrete) else 0
        self.sizes: dict[str, Any] = {"observation_size": size - len(set(hidden))}
        """Keywords for a `Spec`."""
        if self._count:
            self.sizes |= {"action_count": self._count, "action_start": int(actions.start)}
        elif isinstance(actions, spaces.Box):
            self.sizes |= _bounds(owner, actions)
        else:
            raise ValueError(f"{owner} has the actions {actions}; only Discrete and a bounded Box are supported")

    def flat(self, observation: Any) -> Array:
        """Returns a copy, because a task may write its next observation into the same array."""
        try:
            flat: Any = spaces.flatten(self._observations, observation)
            if len(flat) != self._size:
                raise ValueError(f"it has {len(flat)} entries, not {self._size}")
        except (LookupError, TypeError, ValueError) as error:
            raise StepError(f"an observation of {self._owner} does not fit {self._observations}: {error!r}") from None
        visible: Array = flat[self._visible]
        return visible

    def mask(self, observation: Any, info: Mapping[str, Any]) -> Array | None:
        """[actions]: true where both the observation and the info allow the action. None if neither has a mask."""
        if not (self._observes_mask or MASK in info):
            return None
        given = (observation[MASK] if self._observes_mask else None), info.get(MASK)
        masks = [self._checked_mask(mask) for mask in given if mask is not None]
        return np.all(masks, axis=0) if masks else None

    def action(self, chosen: Array) -> Any:
        """Converts the actor's action to a member of the action space."""
        space = self._actions
        if self._count:
            return int(chosen) + self.sizes["action_start"]
        action = chosen.reshape(space.shape)
        if space.dtype.kind != "f":
            action = np.rint(action)
        # Clipped in the wider of the two types: the float32 nearest to a float64 bound may lie beyond it.
        return np.asarray(np.minimum(np.maximum(action, space.low), space.high), space.dtype)

    def _checked_mask(self, given: Any) -> Array:
        if not self._count:
            raise StepError(f"{self._owner} gives an action_mask, which needs Discrete actions, not {self._actions}")
        mask = np.ravel(given)
        if mask.size != self._count or not ((mask == 0) | (mask == 1)).all():
            raise StepError(
                f"the action_mask of {self._owner} should hold a 0 or 1 for each of {self._count} actions: {given!r}"
            )
        return mask.astype(bool)


def _bounds(owner: str, box: Any) -> dict[str, Any]:
    low, high = (tuple(map(float, bound.ravel())) for bound in (box.low, box.high))
    integers = box.dtype.kind != "f"
    largest = max(map(abs, low + high), default=0)
    if not box.is_bounded() or largest > (_LARGEST_INTEGER if integers else _LARGEST_FLOAT):
        raise ValueError(
            f"{owner} has the actions {box}; only Discrete and a bounded Box are supported. "
            "Give the Box the bounds that the task really uses"
        )
    return {"action_low": low, "action_high": high, "integer_actions": integers}


def align_space(space: Any, model: Any) -> Any:
    """`space` with its Dict keys in the order of `model`'s, or None if the two flatten to different layouts."""
    if isinstance(space, spaces.Dict) and isinstance(model, spaces.Dict):
        if space.spaces.keys() != model.spaces.keys():
            return None
        named = [(key, align_space(space[key], model[key])) for key in model.spaces]
        return None if any(part is None for _, part in named) else spaces.Dict(named)
    if isinstance(space, spaces.Tuple) and isinstance(model, spaces.Tuple):
        parts = list(map(align_space, space.spaces, model.spaces))
        return None if len(space) != len(model) or any(part is None for part in parts) else spaces.Tuple(parts)
    if isinstance(space, spaces.Box | spaces.MultiBinary) and isinstance(model, spaces.Box | spaces.MultiBinary):
        return space if space.shape == model.shape else None
    if isinstance(space, spaces.Discrete) and isinstance(model, spaces.Discrete):
        return space if space.n == model.n else None
    return space if space == model else None


def as_reward(owner: str, given: Any) -> float:
    """Accepts a Python number, a numpy scalar or an array of one entry."""
    reward = given if isinstance(given, float) else float(_one_number(owner, "reward", given))
    if not math.isfinite(reward):
        raise StepError(f"the reward of {owner} is NaN or infinite")
    return reward


def as_flag(owner: str, name: str, given: Any) -> bool:
    return given if isinstance(given, bool) else given is not None and bool(_one_number(owner, name, given))


def _one_number(owner: str, name: str, given: Any) -> Any:
    array = np.asarray(given)
    if array.size != 1 or array.dtype.kind not in "biuf":
        raise StepError(f"the {name} of {owner} should be one number, not {given!r}")
    return array.item()
