"""What a predictor should predict, and its mean over several steps. Labels are normalised to [-1, 1]."""

import numpy as np

from gsp_agents.config import GspConfig
from gsp_agents.environment import Array, Spec, Step, StepError
from gsp_agents.parts import Parts
from gsp_agents.sensing import FULL_PULL

_TOP_SPEED = 0.1
_AS_COMPLEX = np.array([1, 1j], np.complex64)


class MissingLabelError(StepError):
    """The simulator does not report what the predictor estimates."""


class Target:
    def __init__(self, config: GspConfig, spec: Spec, parts: Parts) -> None:
        self._config, self._custom = config, parts.target
        with np.errstate(all="ignore"):
            self.size = self.label(Step.interruption(spec, np.arange(spec.worlds))).shape[2]

    def label(self, step: Step) -> Array:
        """[worlds, robots, size]: the true value for the predictions made before `step`."""
        return self._value(step, step.label)

    def latest(self, step: Step) -> Array:
        """The newest true value, which for the turn is over a later tick if actions are repeated."""
        return self._value(step, step.latest_label)

    def _value(self, step: Step, turn: Array | None) -> Array:
        config = self._config
        if self._custom:
            value = _by_robot(np.asarray(self._custom(step), np.float32), step) / config.gsp_min_max_action
        elif config.gsp_target == "bearing":
            value = _in_frames(_vector("goal", step), step.headings)
        elif config.gsp_target != "turn":
            value = _in_radial_frames(_vector(config.gsp_target, step), step)
        else:
            assert turn is not None
            value = turn[:, None, None] * (config.gsp_label_scale / config.gsp_min_max_action)
        return np.broadcast_to(value.clip(-1, 1), (*step.alive.shape, value.shape[2]))


def _vector(target: str, step: Step) -> Array:
    """[worlds, 2], along x and y, as a share of the most that it can be."""
    assert step.payload is not None
    given = {"velocity": step.payload_velocity, "goal": step.goal, "force": step.net_force}[target]
    if given is None:
        raise MissingLabelError(f"gsp_target: this simulator does not report the {target}.")
    if target == "goal":
        given = given - step.payload[:, :2]
        most = np.maximum(np.linalg.norm(given, axis=1, keepdims=True), 1e-6)
    elif target == "force":
        most = FULL_PULL * np.maximum(step.alive.sum(axis=1, keepdims=True, dtype=np.float32), 1)
    else:
        most = _TOP_SPEED
    share: Array = given / most
    return share


def _in_radial_frames(vector: Array, step: Step) -> Array:
    """For each robot: the part from the payload toward it, and the part anticlockwise past it."""
    assert step.robot_states is not None
    assert step.payload is not None
    return _in_frames(vector, np.angle((step.robot_states[..., :2] - step.payload[:, None, :2]) @ _AS_COMPLEX))


def _in_frames(vector: Array, angles: Array | None) -> Array:
    assert angles is not None
    turned = (vector @ _AS_COMPLEX)[:, None] * np.exp(-1j * angles)
    return np.stack([turned.real, turned.imag], axis=-1)


def _by_robot(value: Array, step: Step) -> Array:
    worlds, robots = step.alive.shape
    if value.ndim > 3 or value.shape[:2] not in ((worlds,), (worlds, 1), (worlds, robots)) or not value.size:
        raise StepError(
            f"Your target gave the shape {value.shape} for {worlds} world(s) of {robots} robot(s). "
            "It should give [worlds], [worlds, robots], [worlds, robots, k] or [worlds, 1, k]."
        )
    value = value.reshape(value.shape + (1,) * (3 - value.ndim))
    if (~np.isfinite(value) & step.working[..., None]).any():
        raise StepError("Your target gave NaN or an infinity.")
    return value


class Horizon:
    """Holds each stream's data until `steps` labels have arrived. An episode's end drops what is left."""

    def __init__(self, steps: int, streams: int, data_size: int, label_size: int) -> None:
        self._steps, rows = steps, streams if steps > 1 else 0
        self._counts = np.zeros(streams, int)
        self._data = np.zeros((rows, steps, data_size), np.float32)
        self._labels = np.zeros((rows, steps, label_size), np.float32)
        self.arrays = {
            "horizon_counts": self._counts,
            "horizon_carried": self._data,
            "horizon_labels": self._labels,
        }

    def add(self, streams: Array, data: Array, label: Array, ended: Array) -> tuple[Array, Array, Array]:
        """Returns which streams now have `steps` labels, the data held since the first, and the labels' mean."""
        if self._steps == 1:
            return np.ones(len(streams), bool), data, label
        counts = self._counts[streams]
        self._data[streams, counts % self._steps], self._labels[streams, counts % self._steps] = data, label
        self._counts[streams] = np.where(ended, 0, counts + 1)
        ready = counts + 1 >= self._steps
        oldest = self._data[streams[ready], (counts[ready] + 1) % self._steps]
        return ready, oldest, self._labels[streams[ready]].mean(axis=1)

    def cut(self, streams: Array) -> None:
        self._counts[streams] = 0
