"""GSP-RL's message parser, for programs that own their socket."""

import struct
from collections.abc import Sequence
from typing import Any

import numpy as np

from swarm_zmq.codec import GATE, STATUS, actions_format, state_formats
from swarm_zmq.errors import ProtocolError
from swarm_zmq.frame import FLOAT, Array, Bytes, FrameFormat
from swarm_zmq.handshake import ACTIONS_PER_ROBOT, STATS_PER_ROBOT, Handshake

_POSE = [f"{axis}_{unit}" for unit in ("pos", "deg") for axis in "xyz"]
_BEFORE_PROXIMITY = [
    *(f"robot_{name}" for name in ("dist2goal", "angle2goal", "lwheel", "rwheel")),
    *(f"cyl_{name}" for name in ("dist2robot", "angle2robot", "dist2goal")),
]


class ZMQ_Utility:
    """Opens no socket. Call `get_params` first. Unlike `Codec`, it returns copies of the frames' data.

    The `*_FIELDS` and `*_FMT` attributes describe the frames, for labels and for `parse_msg`. The handshake alone
    decides how the other methods parse.
    """

    FLOAT_SIZE = INT_SIZE = 4

    def __init__(self) -> None:
        self.EXPERIMENT_FIELDS, self.EXPERIMENT_FMT = ["exp_done", "episode_done", "reached_goal"], "3B"
        self.FAILURE_FIELDS, self.FAILURE_FMT = ["failure"], "1I"
        self.REWARDS_FIELDS, self.REWARDS_FMT = _floats("reward")
        self.STATS_FIELDS, self.STATS_FMT = _floats("magnitude", "angle", "deltaX", "deltaY")
        self.ROBOT_STATS_FIELDS, self.ROBOT_STATS_FMT = _floats(*_POSE)
        self.GATE_STATS_FIELDS, self.GATE_STATS_FMT = _floats(
            *(f"{wall}_{name}" for wall in ("neg_wall_1", "pos_wall_2") for name in ("x", "length_y"))
        )
        self.ACTIONS_FIELDS, self.ACTIONS_FMT = _floats("lwheel", "rwheel", "failure")
        self.OBSTACLE_STATS_FIELDS: list[str] = []
        self._handshake: Handshake | None = None
        self._set_fields(Handshake(robots=1))

    def get_params(self, msg: Bytes) -> None:
        self._handshake = handshake = Handshake.decode(msg)
        self._set_fields(handshake)
        self.params: dict[str, Any] = _params(handshake)

    def set_obstacles_fields(self) -> None:
        names = [f"obs_{index}_{axis}" for index in range(self._require_handshake().obstacles) for axis in "xy"]
        self.OBSTACLE_STATS_FIELDS, self.OBSTACLE_STATS_FMT = _floats(*names)

    def parse_msg(self, msg: Bytes, msgtype: str, fields: Sequence[str], fmt: str) -> dict[str, Any]:
        """Unpacks any `struct` format into a dict keyed by `fields`."""
        data, size = memoryview(msg), struct.calcsize(fmt)
        if data.nbytes != size:
            raise ProtocolError(f"the {msgtype} frame has {data.nbytes} bytes, expected {size} bytes ({fmt})")
        return dict(zip(fields, struct.unpack(fmt, data), strict=True))

    def parse_status(self, msg: Bytes) -> tuple[bool, bool, bool]:
        """Whether the experiment is done, the episode is done, and the goal was reached."""
        experiment_done, episode_done, reached_goal = STATUS.read(msg).astype(bool).tolist()
        return experiment_done, episode_done, reached_goal

    def parse_obs(self, msg: Bytes) -> list[Array]:
        return self._rows("observations", msg)

    def parse_failures(self, msg: Bytes) -> list[Array]:
        return self._rows("failures", msg, np.intc)

    def parse_rewards(self, msg: Bytes) -> list[Array]:
        return self._rows("rewards", msg)

    def parse_stats(self, msg: Bytes) -> list[Array]:
        return self._rows("stats", msg)

    def parse_robot_stats(self, msg: Bytes) -> list[Array]:
        return self._rows("poses", msg)

    def parse_obj_stats(self, msg: Bytes) -> Array:
        return self._formats["payload"].read(msg).copy()

    def parse_obstacle_stats(self, msg: Bytes) -> Array:
        return FrameFormat("obstacles", FLOAT, self._require_handshake().obstacles, 2).read(msg).flatten()

    def parse_gate_stats(self, msg: Bytes) -> Array:
        return GATE.read(msg).copy()

    def serialize_actions(self, actions: Any) -> bytearray:
        """`actions[robot]` is any three numbers, such as a tensor that requires a gradient."""
        rows = [[float(value) for value in actions[robot]] for robot in range(len(actions))]
        return bytearray(actions_format(self._require_handshake()).write(rows))

    def _set_fields(self, handshake: Handshake) -> None:
        self._formats = state_formats(handshake)
        self.PARAMS_FIELDS, self.PARAMS_FMT = _floats(*_params(handshake))
        observed = [*_BEFORE_PROXIMITY, *(f"ProxVal_{index}" for index in range(handshake.observation_size))]
        self.OBS_FIELDS, self.OBS_FMT = _floats(*observed[: handshake.observation_size])
        centre_of_mass = [] if handshake.prisms is None else ["comX", "comY"]
        self.OBJ_STATS_FIELDS, self.OBJ_STATS_FMT = _floats(*_POSE, "cyl_angle2goal", *centre_of_mass)

    def _rows(self, name: str, msg: Bytes, dtype: type = np.float32) -> list[Array]:
        robots = self._require_handshake().robots
        return list(self._formats[name].read(msg).astype(dtype).reshape(robots, -1))

    def _require_handshake(self) -> Handshake:
        if self._handshake is None:
            raise RuntimeError("call get_params with the simulator's first message first")
        return self._handshake


def _floats(*names: str) -> tuple[list[str], str]:
    return list(names), f"{len(names)}f"


def _params(handshake: Handshake) -> dict[str, float]:
    return {
        "num_robots": handshake.robots,
        "num_obstacles": handshake.obstacles,
        "num_obs": handshake.observation_size,
        "num_actions": ACTIONS_PER_ROBOT,
        "num_stats": STATS_PER_ROBOT,
        "alphabet_size": handshake.alphabet_size,
        "use_gate": int(handshake.gate),
        "distance_to_goal_normalization_factor": handshake.distance_scale,
        **({} if handshake.prisms is None else {"num_prisms": handshake.prisms}),
    }
