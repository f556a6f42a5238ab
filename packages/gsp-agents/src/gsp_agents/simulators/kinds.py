"""Fits robots that observe or act differently into one set of arrays, as `Spec.kinds` describes.

Arrays may have any leading axes, such as worlds. A spec without kinds works too: its robots need no padding.
"""

from collections.abc import Hashable, Sequence
from dataclasses import replace

import numpy as np

from gsp_agents.actions import in_task_units
from gsp_agents.environment import Array, Spec, choice_bounds


def team_spec(robots: Sequence[Spec], worlds: int, labels: Sequence[Hashable] | None = None) -> Spec:
    """The spec of a team, from each robot's own. Kinds are numbered in the order of their first robots.

    Robots with equal specs are of one kind, unless their `labels` differ. A team of one kind has no `kinds`.
    """
    keys = list(zip(robots, [None] * len(robots) if labels is None else labels, strict=True))
    distinct = list(dict.fromkeys(keys))
    kinds = [replace(key[0], worlds=worlds, robots=keys.count(key)) for key in distinct]
    if len(kinds) == 1:
        return kinds[0]
    discrete = all(kind.action_count for kind in kinds)
    if not discrete:
        kinds = [_between_bounds(kind) for kind in kinds]
    width = max(len(kind.action_low) for kind in kinds)
    return Spec(
        worlds=worlds,
        robots=len(robots),
        observation_size=max(kind.observation_size for kind in kinds),
        action_count=max(kind.action_count or 0 for kind in kinds) or None,
        action_mask=discrete,
        action_low=(-1.0,) * width,
        action_high=(1.0,) * width,
        kinds=tuple(kinds),
        kind_of=tuple(map(distinct.index, keys)),
    )


def padded_observations(spec: Spec, observations: Sequence[Array]) -> Array:
    """From each robot's [..., its own size] to [..., robots, observation_size]."""
    padded = np.zeros((*observations[0].shape[:-1], spec.robots, spec.observation_size), np.float32)
    for robot, observation in enumerate(observations):
        padded[..., robot, : observation.shape[-1]] = observation
    return padded


def existing_actions(spec: Spec) -> Array:
    """[robots, action_count]: a new mask that allows the discrete actions that each robot has."""
    counts = [spec.kinds[kind].action_count for kind in spec.kind_of] or [spec.action_count] * spec.robots
    mask: Array = np.arange(spec.action_count or 0) < np.array(counts)[:, None]
    return mask


def own_actions(spec: Spec, actions: Array) -> list[Array]:
    """From the actions given to `send` to each robot's, as its own kind's spec describes them.

    Discrete ones go from [..., robots] to indices [...], and others from [..., robots, size] to [..., its own size].
    """
    if spec.action_count:
        return [actions[..., robot] for robot in range(spec.robots)]
    if not spec.kinds:
        return [actions[..., robot, :] for robot in range(spec.robots)]
    kinds = (spec.kinds[kind] for kind in spec.kind_of)
    return [in_task_units(actions[..., robot, : kind.action_size], kind) for robot, kind in enumerate(kinds)]


def _between_bounds(kind: Spec) -> Spec:
    """Discrete actions as integers between bounds, which are the task's own numbers."""
    if not kind.action_count:
        return kind
    if kind.action_mask:
        raise ValueError("an action_mask needs every robot's actions to be discrete")
    choices = kind.choices or ((kind.action_start, kind.action_count),)
    low, high = choice_bounds(choices)
    return replace(
        kind,
        action_count=None,
        action_start=0,
        action_low=low,
        action_high=high,
        integer_actions=True,
        choices=choices,
    )
