"""The simulator's memory, as records that compiled code reads by field name."""

import math
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

from swarm_sim.arena import GRIP_REACH, RAY_RANGE, ROBOT_RADIUS
from swarm_sim.config import TransportConfig
from swarm_sim.mask import SensorMask

# Numba gives records attributes, which numpy's types cannot describe.
Record: TypeAlias = Any
Records: TypeAlias = NDArray[Any]
Floats: TypeAlias = NDArray[np.float64]

# What a call does with a world.
SKIP, OBSERVE, STEP = range(3)


def _record(floats: str, integers: str = "") -> np.dtype[np.void]:
    return np.dtype([(name, "f8") for name in floats.split()] + [(name, "i8") for name in integers.split()])


# The payload's pose, velocity and physics, and the episode's progress. The centre of mass has a slot and an arm too.
WORLD = _record(
    "x y yaw vx vy spin start_x start_y mass inertia friction traction slot_x slot_y arm_x arm_y",
    "tick episode ended noise_key",
)
# A slot is the robot's place on the ring at zero yaw; an arm is that place turned with the payload.
ROBOT = _record("heading left right x y cos sin grip slot_x slot_y arm_x arm_y proximity", "alive fail_tick")
# The levers turn a spin into speed along the normal and the tangent. `closing` is the speed that just closes the gap.
CONTACT = _record("nx ny normal_lever tangent_lever closing friction")
_NOISES = ("distance_noise", "bearing_noise", "proximity_noise")
RULES = _record(
    f"payload_radius ring_radius mask_cos team_cos team_radius {' '.join(_NOISES)}",
    "sees_payload seen_neighbours senses_team max_ticks action_repeat noisy",
)


def rules_of(config: TransportConfig) -> Records:
    sensor_mask = SensorMask.of(config)
    robots, mask = config.num_robots, math.radians(sensor_mask.degrees)
    ring, polygon = config.ring_radius, config.payload_shape != "disc"
    payload = ring - GRIP_REACH

    # The ring is rigid, so whatever lies wholly inside the mask or out of range does so for ever.
    def can_see(hops: int) -> bool:
        half_angle = math.pi * hops / robots
        distance = 2 * ring * math.sin(half_angle)
        outer_edge = math.pi / 2 - half_angle + math.asin(ROBOT_RADIUS / distance)
        return outer_edge >= mask and distance - 2 * ROBOT_RADIUS <= RAY_RANGE

    rules = np.zeros(1, RULES)
    rules["payload_radius"], rules["ring_radius"] = payload, ring
    rules["mask_cos"] = math.cos(mask) if mask else math.inf
    rules["sees_payload"] = polygon or math.asin(payload / ring) >= mask
    rules["seen_neighbours"] = sum(polygon or can_see(hops) for hops in range(1, robots // 2 + 1))
    rules["team_cos"] = math.cos(math.radians(min(team, 180))) if (team := sensor_mask.team_degrees) else math.inf
    rules["team_radius"] = sensor_mask.team_radius
    # A masked teammate still blocks a ray, but with nothing else in range there is no need to cast one.
    rules["senses_team"] = not team and (rules["sees_payload"][0] or rules["seen_neighbours"][0])
    rules["max_ticks"], rules["action_repeat"] = config.max_ticks, config.action_repeat
    for name in _NOISES:
        rules[name] = getattr(config, name)
    rules["noisy"] = any(getattr(config, name) for name in _NOISES)
    return rules
