"""Random traffic from interleaved streams, and the same traffic sorted into episodes by plain Python."""

from dataclasses import dataclass, field

import numpy as np
import pytest

from gsp_buffers import LabelledSequenceBuffer


@dataclass
class Step:
    """An observation is [stream, episode, place], so a row tells where it came from."""

    observation: list[int]
    action: int | list[float]
    reward: float
    terminated: bool
    truncated: bool
    episode: "Episode" = field(repr=False)

    @property
    def place(self) -> int:
        return self.observation[2]

    @property
    def next_observation(self) -> list[int]:
        return [*self.observation[:2], self.place + 1]


@dataclass
class Episode:
    number: int
    steps: list[Step] = field(default_factory=list)
    over: bool = False


class Traffic:
    def __init__(self, streams: int, action_size: int | None = None, seed: int = 0) -> None:
        self.steps: list[Step] = []
        self._rng = np.random.default_rng(seed)
        self._action_size = action_size
        self._episodes = [Episode(1) for _ in range(streams)]
        # Some streams rarely step, so that their earlier steps are overwritten in between.
        self._rates = np.linspace(0.9, 0.1, streams)

    def feed(self, buffer, calls: int) -> None:
        for _ in range(calls):
            active = self._rng.permutation(np.flatnonzero(self._rng.random(len(self._rates)) < self._rates))
            self._add(buffer, [self._step(int(stream)) for stream in active], active)
            broken = np.flatnonzero(self._rng.random(len(self._rates)) < 0.04)
            buffer.cut(broken)
            for stream in broken:
                self._end(stream)

    def _step(self, stream: int) -> Step:
        rng, episode = self._rng, self._episodes[stream]
        action = int(rng.integers(1, 9)) if self._action_size is None else rng.random(self._action_size).tolist()
        terminated, truncated = (rng.random(2) < 0.06).tolist()
        step = Step([stream, episode.number, len(episode.steps)], action, rng.normal(), terminated, truncated, episode)
        episode.steps.append(step)
        self.steps.append(step)
        if terminated or truncated:
            self._end(stream)
        return step

    def _end(self, stream: int) -> None:
        self._episodes[stream].over = True
        self._episodes[stream] = Episode(self._episodes[stream].number + 1)

    def _add(self, buffer, steps: list[Step], streams) -> None:
        def column(name, *shape):
            return np.array([getattr(step, name) for step in steps]).reshape(len(steps), *shape)

        observation, reward = column("observation", 3), column("reward")
        terminated, truncated = column("terminated"), column("truncated")
        if isinstance(buffer, LabelledSequenceBuffer):
            buffer.add(observation, reward, terminated + truncated, streams=streams)
        else:
            action = column("action") if self._action_size is None else column("action", self._action_size)
            next_observation = column("next_observation", 3)
            buffer.add(observation, action, reward, next_observation, terminated, truncated, streams=streams)


@pytest.fixture
def make_traffic():
    return Traffic


@pytest.fixture
def numbered():
    """Arguments for `add`: steps whose one-number observations count up from `start`."""

    def steps(count, start=0, **changes):
        numbers = np.arange(start, start + count, dtype=np.float32)[:, None]
        plain = {
            "observation": numbers,
            "action": np.zeros(count, np.int64),
            "reward": np.ones(count),
            "next_observation": numbers + 1,
            "terminated": np.zeros(count, bool),
            "truncated": np.zeros(count, bool),
        }
        return plain | changes

    return steps


@pytest.fixture
def assert_same_state():
    def check(left, right):
        assert left.keys() == right.keys()
        for name in left:
            assert (left[name].dtype, left[name].shape) == (right[name].dtype, right[name].shape), name
            assert left[name].tobytes() == right[name].tobytes(), name

    return check
