"""What a simulator reports before each tick."""

from dataclasses import dataclass

from swarm_zmq.frame import Array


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
