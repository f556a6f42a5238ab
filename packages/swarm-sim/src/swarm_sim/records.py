"""The simulator's state, as numpy records that compiled code reads by field name."""

import math
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

from swarm_sim import outline
from swarm_sim.arena import GRIP_REACH, RAY_RANGE, ROBOT_RADIUS, SWING
from swarm_sim.config import TransportConfig
from swarm_sim.mask import SensorMask

# Numba gives records attributes, which numpy's types cannot describe.
Record: TypeAlias = Any
Records: TypeAlias = NDArray[Any]
Floats: TypeAlias = NDArray[np.float64]
# One world's obstacles, gate walls, and walls as x0, y0, x1, y1, radius.
Scenery: TypeAlias = tuple[Floats, Floats, Floats]
# A polygon's rotated corners, or None for a disc. Numba then compiles none of the code for polygons.
Corners: TypeAlias = Floats | None

# What `advance` does with each world.
SKIP, OBSERVE, STEP = range(3)


# The number of worlds that the solver steps at once: one 256-bit vector of float32.
LANES = 8
# A contact's `part` is a robot's index or the payload. Its `other` is a failed robot's index or the scenery.
PAYLOAD = SCENERY = -1
# The most contacts with failed robots that are kept for each robot. At most 6 discs can touch one.
STRAY_CONTACTS = 8


def _record(floats: str, integers: str = "", singles: str = "") -> np.dtype[np.void]:
    kinds = ((floats, "f8"), (integers, "i8"), (singles, "f4"))
    return np.dtype([(name, kind) for names, kind in kinds for name in names.split()], align=True)


def lane_records(fields: str, rows: int) -> Records:
    """[rows, LANES] records of float32, interleaved so that each field of a row is one vector in memory."""
    names = fields.split()
    size, vector = rows * len(names) * 4 * LANES, 4 * LANES
    record = np.dtype({"names": names, "formats": ["f4"] * len(names), "offsets": [*range(0, size // rows, vector)]})
    # A vector that straddles two cache lines is slow to read back.
    memory = np.zeros(size + vector, np.uint8)
    return np.ndarray((rows, LANES), record, memory.data, -memory.ctypes.data % vector, (size // rows, 4))


# The field names of WORLD and ROBOT are stored in checkpoints. A slot is a point's offset from the payload's centre
# at zero yaw, and an arm is its present offset. A world's slot and arm are those of its centre of mass. A robot starts
# at its slot, and its anchor is the point that it grips, in the same frame. Velocities are means over the last tick.
# A robot's force is its grip's on the payload, also a mean, and its bias is the error in its bearings, in degrees.
# The solver resumes from the velocities at the tick's end, and from the last impulse of each constraint.
WORLD_MOTION = "end_vx end_vy end_spin ground_x ground_y ground_spin"
ROBOT_MOTION = "end_vx end_vy drive_x drive_y rim_normal rim_tangent side_normal side_tangent force_x force_y"
WORLD = _record(
    "x y yaw cos sin vx vy spin start_x start_y mass inertia friction traction slot_x slot_y arm_x arm_y "
    "goal_x goal_y",
    "tick episode ended noise_key",
    WORLD_MOTION,
)
ROBOT = _record(
    "heading left right x y vx vy cos sin slot_x slot_y anchor_x anchor_y arm_x arm_y proximity bias",
    "alive fail_tick uninformed",
    ROBOT_MOTION,
)
# The solver's copies. `x`, `y` and `turn` of the payload count from the tick's start. A robot's rim contact is with
# the payload, whose outline there is an arc around the hub, and its side contact is with the robot before it.
# `rim_speed` is the speed that a base's turning gives its own rim, and `taken` sums the impulses from the payload.
PAYLOAD_LANES = (
    "x y turn cos sin vx vy spin per_mass per_inertia friction "
    "ground_mass ground_inertia ground_x ground_y ground_spin"
)
ROBOT_LANES = (
    "gripping x y vx vy traction wanted_x wanted_y drive_x drive_y anchor_x anchor_y hub_x hub_y "
    "rim_speed nx ny closing normal_lever tangent_lever normal_mass tangent_mass rim_normal rim_tangent "
    "side_nx side_ny side_closing side_normal side_tangent taken_x taken_y"
)
# A contact with the scenery or a failed robot. The levers convert the payload's spin to normal and tangential speed.
CONTACT = _record("", "lane part other", "nx ny normal_lever tangent_lever gap normal tangent")
NOISES = ("distance_noise", "bearing_noise", "proximity_noise")
PARAMS = _record(
    f"payload_radius ring_radius mask_cos team_cos team_radius goal_radius proximity_penalty {' '.join(NOISES)}",
    "sees_payload seen_neighbours senses_team crowded max_ticks action_repeat force_sensor rewards_path",
)


def _inradius(config: TransportConfig) -> float:
    if config.payload_shape == "disc":
        return config.ring_radius - GRIP_REACH
    nearest = outline.RANDOM_INRADIUS if config.payload_shape == "random" else outline.inradius(config.corners)
    return nearest * config.payload_growth


def pack_params(config: TransportConfig) -> Records:
    sensor_mask = SensorMask.of(config)
    robots, mask = config.num_robots, math.radians(sensor_mask.degrees)
    ring, polygon = config.ring_radius, config.payload_shape != "disc"
    payload = ring - GRIP_REACH

    touching = payload + ROBOT_RADIUS

    # A neighbour can be skipped if it is fully masked or out of range wherever the two robots swing.
    def can_see(hops: int) -> bool:
        half_angle = math.pi * hops / robots
        distance = max(2 * touching * math.sin(half_angle) - 2 * SWING, 2 * ROBOT_RADIUS)
        outer_edge = math.pi / 2 - half_angle + SWING / touching + math.asin((ROBOT_RADIUS + SWING) / distance)
        return outer_edge >= mask and distance - 2 * ROBOT_RADIUS <= RAY_RANGE

    params = np.zeros(1, PARAMS)
    params["payload_radius"], params["ring_radius"] = payload, ring
    params["mask_cos"] = math.cos(mask) if mask else math.inf
    params["sees_payload"] = polygon or math.asin(payload / (touching - 0.005)) >= mask
    params["seen_neighbours"] = sum(polygon or can_see(hops) for hops in range(1, robots // 2 + 1))
    params["team_cos"] = math.cos(math.radians(min(team, 180))) if (team := sensor_mask.team_degrees) else math.inf
    params["team_radius"] = sensor_mask.team_radius
    # A masked teammate still blocks a ray, but with nothing else in range there is no need to cast one.
    params["senses_team"] = not team and (params["sees_payload"][0] or params["seen_neighbours"][0])
    spacing = 2 * (_inradius(config) + ROBOT_RADIUS) * math.sin(math.pi / robots)
    params["crowded"] = spacing < 2 * (ROBOT_RADIUS + SWING)
    params["max_ticks"], params["action_repeat"] = config.max_ticks, config.action_repeat
    params["rewards_path"] = config.progress_reward == "path"
    for name in (*NOISES, "force_sensor", "goal_radius", "proximity_penalty"):
        params[name] = getattr(config, name)
    return params
