"""Converts between Gymnasium's spaces and an actor's flat arrays."""

import math
from collections.abc import Mapping, Sequence
from functools import reduce
from typing import Any

import numpy as np
from gymnasium import spaces

from gsp_agents.environment import Array, Spec, StepError, choice_bounds

MASK = "action_mask"
MAX_COMBINATIONS = 4096
_SUPPORTED = "only Discrete, MultiDiscrete, MultiBinary and a bounded Box are supported"
_LARGEST_FLOAT = float(np.finfo(np.float32).max) / 2  # The distance between two such bounds is still a float32.
_LARGEST_INTEGER = 2**52


class Spaces:
    """One agent's flat observation and its actions. `owner` names it in errors.

    With `flat_actions`, each combination of a MultiDiscrete or MultiBinary space is one discrete action.
    """

    def __init__(
        self, owner: str, observations: Any, actions: Any, hidden: Sequence[int], *, flat_actions: bool = False
    ) -> None:
        self._owner, self._observations, self._actions = owner, observations, actions
        try:
            self._size = size = spaces.flatdim(observations)
        except (ValueError, NotImplementedError):
            raise ValueError(f"{owner} has the observations {observations}, which have no fixed size") from None
        if not set(hidden) < set(range(size)):
            raise ValueError(f"hidden_observations: {owner} has entries 0 to {size - 1}, and one at least must remain")
        self._visible = np.setdiff1d(np.arange(size), hidden) if hidden else slice(None)
        self._observes_mask = isinstance(observations, spaces.Dict) and MASK in observations.spaces
        self.spec = Spec(observation_size=size - len(set(hidden)), **_action_fields(owner, actions, flat_actions))
        """That of this agent alone."""
        self._firsts, self._counts = np.array(self.spec.choices, np.int64).reshape(-1, 2).T

    def use_kind(self, kind: Spec) -> None:
        """Take actions as this kind describes them. Among continuous agents, a Discrete one's are an integer."""
        self.spec = kind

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
        """Converts an action of `spec` to a member of the action space."""
        space, spec = self._actions, self.spec
        if isinstance(space, spaces.Discrete):
            return int(chosen) + spec.action_start if spec.action_count else int(chosen[0])
        if spec.choices:
            if spec.action_count:
                entries = self._firsts + np.unravel_index(int(chosen), self._counts)
            else:
                entries = np.rint(chosen).clip(spec.action_low, spec.action_high)
            return entries.astype(space.dtype).reshape(space.shape)
        action = chosen.reshape(space.shape)
        if space.dtype.kind != "f":
            action = np.rint(action)
        # Clipped in the wider of the two types: the float32 nearest to a float64 bound may lie beyond it.
        return np.asarray(np.minimum(np.maximum(action, space.low), space.high), space.dtype)

    def _checked_mask(self, given: Any) -> Array:
        owner, spec = self._owner, self.spec
        if not spec.action_count:
            if isinstance(self._actions, spaces.Discrete):
                raise StepError(f"{owner} gives an action_mask, which needs every agent's actions to be discrete")
            advice = ". It works with flat_actions, as under DQN and DDQN" if spec.choices else ""
            raise StepError(f"{owner} gives an action_mask, which needs Discrete actions, not {self._actions}{advice}")
        mask = _joined(given) if spec.choices else np.ravel(given)
        size = self._counts.sum() if spec.choices else spec.action_count
        if mask.size != size or not ((mask == 0) | (mask == 1)).all():
            what = "values, one entry's after another's" if spec.choices else "actions"
            raise StepError(f"the action_mask of {owner} should hold a 0 or 1 for each of {size} {what}: {given!r}")
        if not spec.choices:
            return mask.astype(bool)
        by_entry = np.split(mask.astype(bool), self._counts.cumsum()[:-1])
        return np.ravel(reduce(np.logical_and.outer, by_entry))


def is_discrete(actions: Any, *, flat_actions: bool) -> bool:
    """Whether an actor picks from this space by one index."""
    return isinstance(actions, spaces.Discrete) or (flat_actions and bool(_choices(actions)))


def _joined(mask: Any) -> Array:
    """Gymnasium nests a tuple of arrays, one for each entry. MaskablePPO's tasks give them already joined."""
    if isinstance(mask, tuple | list) and mask:
        return np.concatenate([_joined(part) for part in mask])
    return np.ravel(mask)


def _choices(actions: Any) -> tuple[tuple[int, int], ...]:
    if isinstance(actions, spaces.MultiDiscrete):
        return tuple(zip(actions.start.ravel().tolist(), actions.nvec.ravel().tolist(), strict=True))
    return ((0, 2),) * math.prod(actions.shape) if isinstance(actions, spaces.MultiBinary) else ()


def _action_fields(owner: str, actions: Any, flat: bool) -> dict[str, Any]:
    """Keywords for a `Spec`."""
    if isinstance(actions, spaces.Discrete):
        return {"action_count": int(actions.n), "action_start": int(actions.start)}
    if isinstance(actions, spaces.Box):
        return _bounds(owner, actions)
    if not (choices := _choices(actions)):
        raise ValueError(f"{owner} has the actions {actions}; {_SUPPORTED}")
    if not flat:
        low, high = choice_bounds(choices)
        return {"action_low": low, "action_high": high, "integer_actions": True, "choices": choices}
    if (combinations := math.prod(count for _, count in choices)) > MAX_COMBINATIONS:
        raise ValueError(
            f"{owner} has the actions {actions}, whose {combinations:,} combinations are too many for a learner that "
            f"scores each one: the most is {MAX_COMBINATIONS:,}. Use IPPO, which chooses each entry separately"
        )
    return {"action_count": combinations, "choices": choices}


def _bounds(owner: str, box: Any) -> dict[str, Any]:
    low, high = (tuple(map(float, bound.ravel())) for bound in (box.low, box.high))
    integers = box.dtype.kind != "f"
    largest = max(map(abs, low + high), default=0)
    if not box.is_bounded() or largest > (_LARGEST_INTEGER if integers else _LARGEST_FLOAT):
        raise ValueError(
            f"{owner} has the actions {box}; {_SUPPORTED}. Give the Box the bounds that the task really uses"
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


def state_size(space: Any) -> int:
    """0 unless the space is a one-dimensional Box."""
    return int(space.shape[0]) if isinstance(space, spaces.Box) and len(space.shape) == 1 else 0


def as_state(given: Any, size: int) -> Array:
    """Returns a copy, because a task may write its next state into the same array."""
    state = np.array(given)
    if state.shape != (size,) or state.dtype.kind not in "biuf":
        raise StepError(f"the task's state() should be {size} numbers, as its state_space says, not {given!r}")
    if not np.isfinite(state).all():
        raise StepError("the task's state() is NaN or infinite")
    return state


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
