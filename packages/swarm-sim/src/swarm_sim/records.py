"""The simulator's state, as numpy records that compiled code reads by field name."""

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
Shapes: TypeAlias = tuple[Floats, Floats, Floats]  # One world's rotated payload corners, obstacles and gate walls.

# What `advance` does with each world.
SKIP, OBSERVE, STEP = range(3)


def _record(floats: str, integers: str = "") -> np.dtype[np.void]:
    return np.dtype([(name, "f8") for name in floats.split()] + [(name, "i8") for name in integers.split()])


# The field names of WORLD and ROBOT are stored in checkpoints. A slot is a point's offset from the payload's centre
# at zero yaw, and an arm is that offset rotated by the yaw. A world's slot and arm are those of its centre of mass.
WORLD = _record(
    "x y yaw vx vy spin start_x start_y mass inertia friction traction slot_x slot_y arm_x arm_y",
    "tick episode ended noise_key",
)
ROBOT = _record("heading left right x y cos sin grip slot_x slot_y arm_x arm_y proximity", "alive fail_tick")
# The levers convert angular velocity to normal and tangential speed. `closing` is the speed that just closes the gap.
CONTACT = _record("nx ny normal_lever tangent_lever closing friction")
_NOISES = ("distance_noise", "bearing_noise", "proximity_noise")
PARAMS = _record(
    f"payload_radius ring_radius mask_cos team_cos team_radius {' '.join(_NOISES)}",
    "sees_payload seen_neighbours senses_team max_ticks action_repeat noisy",
)


def pack_params(config: TransportConfig) -> Records:
    sensor_mask = SensorMask.of(config)
    robots, mask = config.num_robots, math.radians(sensor_mask.degrees)
    ring, polygon = config.ring_radius, config.payload_shape != "disc"
    payload = ring - GRIP_REACH

    # The ring is rigid, so a neighbour that is fully masked or out of range always stays so.
    def can_see(hops: int) -> bool:
        half_angle = math.pi * hops / robots
        distance = 2 * ring * math.sin(half_angle)
        outer_edge = math.pi / 2 - half_angle + math.asin(ROBOT_RADIUS / distance)
        return outer_edge >= mask and distance - 2 * ROBOT_RADIUS <= RAY_RANGE

    params = np.zeros(1, PARAMS)
    params["payload_radius"], params["ring_radius"] = payload, ring
    params["mask_cos"] = math.cos(mask) if mask else math.inf
    params["sees_payload"] = polygon or math.asin(payload / ring) >= mask
    params["seen_neighbours"] = sum(polygon or can_see(hops) for hops in range(1, robots // 2 + 1))
    params["team_cos"] = math.cos(math.radians(min(team, 180))) if (team := sensor_mask.team_degrees) else math.inf
    params["team_radius"] = sensor_mask.team_radius
    # A masked teammate still blocks a ray, but with nothing else in range there is no need to cast one.
    params["senses_team"] = not team and (params["sees_payload"][0] or params["seen_neighbours"][0])
    params["max_ticks"], params["action_repeat"] = config.max_ticks, config.action_repeat
    for name in _NOISES:
        params[name] = getattr(config, name)
    params["noisy"] = any(getattr(config, name) for name in _NOISES)
    return params
