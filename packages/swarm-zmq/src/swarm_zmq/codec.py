"""States and actions, and their encoding at the sizes given by a handshake."""

import itertools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from swarm_zmq.errors import ProtocolError
from swarm_zmq.frame import BYTE, FLOAT, UINT, Array, Bytes, FrameFormat, may_be_non_finite
from swarm_zmq.handshake import ACTIONS_PER_ROBOT, STATS_PER_ROBOT, Handshake

STATUS = FrameFormat("status", BYTE, 3)
GATE = FrameFormat("gate", FLOAT, 4)
EXPERIMENT_END = bytes([1, 1, 0])

_frombuffer: Callable[..., Any] = np.frombuffer
_STATE_FLAGS = {bytes([0, *flags]): flags for flags in itertools.product((False, True), repeat=2)}


@dataclass(slots=True)
class State:
    """Metres and degrees. A decoded state's arrays are views of its frames, and keep them alive."""

    observations: Array
    """[robots, observation_size]"""
    failures: Array
    """[robots]: 1 for a robot that has failed."""
    rewards: Array
    """[robots], without the proximity penalty."""
    stats: Array
    """[robots, 4]: |position - delta|, yaw, and delta's x and y, where delta is the velocity the wheels ask for."""
    poses: Array
    """[robots, 6]: x, y, z, and the angles about them, of which the last is yaw."""
    payload: Array
    """[7]: its pose and its angle to the goal. The prism form adds the centre of mass's x and y."""
    obstacles: Array | None = None
    """[obstacles, 2], if there are any."""
    gate: Array | None = None
    """[4]: x and length of the wall at negative y, then of the other. Sent only if there are no obstacles."""
    episode_done: bool = False
    reached_goal: bool = False


def state_formats(handshake: Handshake) -> dict[str, FrameFormat]:
    """The frames after the status, in order, keyed by the names of `State`'s fields."""
    robots = handshake.robots
    formats = [
        FrameFormat("observations", FLOAT, robots, handshake.observation_size),
        FrameFormat("failures", UINT, robots),
        FrameFormat("rewards", FLOAT, robots),
        FrameFormat("stats", FLOAT, robots, STATS_PER_ROBOT),
        FrameFormat("poses", FLOAT, robots, 6),
        FrameFormat("payload", FLOAT, 7 if handshake.prisms is None else 9),
    ]
    if handshake.obstacles:
        formats.append(FrameFormat("obstacles", FLOAT, handshake.obstacles, 2))
    elif handshake.gate:
        formats.append(GATE)
    return {form.name: form for form in formats}


def actions_format(handshake: Handshake) -> FrameFormat:
    return FrameFormat("actions", FLOAT, handshake.robots, ACTIONS_PER_ROBOT)


class Codec:
    """Every method checks what it is given, and raises `ProtocolError`."""

    def __init__(self, handshake: Handshake) -> None:
        self._arrays = list(state_formats(handshake).values())
        self._formats = [STATUS, *self._arrays]
        self._sizes = [form.size for form in self._formats]
        self._row_dtypes = [np.dtype((form.dtype, form.shape[1:])) for form in self._arrays]
        self._ends_with_gate = self._arrays[-1] is GATE
        self._failures = slice(sum(self._sizes[:2]), sum(self._sizes[:3]))
        self._no_failures = bytes(handshake.robots * UINT.itemsize)
        self._actions = actions_format(handshake)

    def blank_state(self) -> State:
        """Zeros of the right shapes, to fill in."""
        arrays: dict[str, Any] = {form.name: np.zeros(form.shape, form.dtype) for form in self._arrays}
        return State(**arrays)

    def encode_state(self, state: State) -> list[bytes]:
        status = bytes([0, bool(state.episode_done), bool(state.reached_goal)])
        return [status, *(form.write(getattr(state, form.name)) for form in self._arrays)]

    def decode_state(self, frames: Sequence[Bytes]) -> State:
        """The state's arrays share the frames' memory."""
        if [*map(len, frames)] != self._sizes:
            self._check(frames)
        # One scan of all the bytes accepts nearly every state. Checking each frame would cost more than the I/O.
        scratch = b"".join(frames)
        status = scratch[:3]
        if status not in _STATE_FLAGS or may_be_non_finite(scratch[6::4]):
            self._check(frames)
        if scratch[self._failures] != self._no_failures:
            self._arrays[1].read(frames[2])
        state = State(*map(_frombuffer, frames[1:], self._row_dtypes))
        if self._ends_with_gate:
            state.obstacles, state.gate = None, state.obstacles
        state.episode_done, state.reached_goal = _STATE_FLAGS[status]
        return state

    def encode_actions(self, actions: ArrayLike | None) -> bytes:
        """Takes [robots, 3]: the left and right wheel increments, then nonzero to let go and stop."""
        return self._actions.write(actions)

    def decode_actions(self, frame: Bytes) -> Array:
        return self._actions.read(frame)

    def _check(self, frames: Sequence[Bytes]) -> None:
        if len(frames) != len(self._formats):
            raise self._frame_count_error([memoryview(frame).nbytes for frame in frames])
        status, *_ = [form.read(frame) for form, frame in zip(self._formats, frames, strict=True)]
        if status[0]:
            raise ProtocolError(
                f"the status frame ends the experiment, so it must come alone, not in {len(frames)} frames"
            )

    def _frame_count_error(self, sizes: list[int]) -> ProtocolError:
        pairs = enumerate(itertools.zip_longest(sizes, self._sizes))
        first = next(index for index, (size, expected) in pairs if size != expected)
        if len(sizes) < len(self._sizes):
            fault = f"the {self._formats[first].name} frame of {self._formats[first]} is missing"
        else:
            fault = f"frame {first}, of {sizes[first]} bytes, is extra"
        shown = ", ".join(map(str, sizes[:12])) + (", ..." if len(sizes) > 12 else "")
        return ProtocolError(
            f"{fault}: the state has {len(sizes)} frames of [{shown}] bytes, "
            f"expected {len(self._sizes)} of {self._sizes}"
        )
