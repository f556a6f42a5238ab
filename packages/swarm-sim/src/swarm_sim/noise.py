"""The noise on a robot's readings."""

import math

import numpy as np

from swarm_sim import tick
from swarm_sim.jit import kernel
from swarm_sim.records import Record, Records
from swarm_sim.tick import Tick


@kernel
def add_noise(params: Record, world: Record, robots: Records, out: Tick, w: int) -> None:
    """Each draw is a hash of its episode, tick, robot and entry, so the noise keeps no state."""
    obs = out.observation[w]
    for i in range(len(obs)):
        first = (world.tick * len(obs) + i) * tick.OBSERVATION_SIZE
        for entry in (tick.GOAL_DISTANCE, tick.PAYLOAD_DISTANCE, tick.PAYLOAD_TO_GOAL):
            obs[i, entry] = max(obs[i, entry] + params.distance_noise * _normal(world.noise_key, first + entry), 0.0)
        for entry in (tick.GOAL_BEARING, tick.PAYLOAD_BEARING):
            bearing = obs[i, entry] + params.bearing_noise * _normal(world.noise_key, first + entry)
            obs[i, entry] = 180 - (180 - bearing) % 360
        if robots[i].uninformed:
            obs[i, tick.GOAL_DISTANCE], obs[i, tick.GOAL_BEARING], obs[i, tick.PAYLOAD_TO_GOAL] = 0, 0, 0
        for entry in range(tick.FIRST_RAY, tick.OBSERVATION_SIZE):
            if obs[i, entry] > 0:
                factor = math.exp(params.proximity_noise * _normal(world.noise_key, first + entry))
                obs[i, entry] = min(obs[i, entry] * factor, 1.0)


@kernel
def _normal(key: int, count: int) -> float:
    """A standard normal: Box-Muller on the two halves of output `count` of SplitMix64 (Steele et al., 2014)."""
    bits = np.uint64(key) + np.uint64(count + 1) * np.uint64(0x9E3779B97F4A7C15)
    bits = (bits ^ (bits >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    bits = (bits ^ (bits >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    bits ^= bits >> np.uint64(31)
    size, angle = (float(bits >> np.uint64(32)) + 1) / 2.0**32, float(bits & np.uint64(0xFFFFFFFF)) / 2.0**32
    return math.sqrt(-2 * math.log(size)) * math.cos(math.tau * angle)
