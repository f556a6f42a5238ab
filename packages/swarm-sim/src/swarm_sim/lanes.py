"""Copies a world into one of the solver's lanes before a tick, and back after it."""

import math

import numpy as np

from swarm_sim.arena import AXLE, LIGHTEST_SHARE, ROBOT_MASS, ROBOT_RADIUS, TICK, TRACTION
from swarm_sim.dynamics import SUBSTEP
from swarm_sim.jit import kernel
from swarm_sim.records import Corners, Record, Records

_NEGLIGIBLE = np.float32(1e-10)
# A failed robot that moves less than this in a tick, in metres, has not been pushed.
PARKED = 2e-5


@kernel
def _robot_mass(world: Record) -> float:
    """A robot that pulls harder than a foot-bot is heavier and has a stiffer tether in proportion."""
    return float(ROBOT_MASS * max(world.traction / TRACTION, 1.0))


@kernel
def load(
    params: Record, world: Record, robots: Records, corners: Corners, body: Record, team: Records, k: int
) -> None:
    unit = _robot_mass(world)
    # The tethers would shake a much lighter payload apart.
    lightest = LIGHTEST_SHARE * unit * len(robots)
    reach = params.payload_radius + math.sqrt(world.slot_x * world.slot_x + world.slot_y * world.slot_y)
    per_mass, per_inertia = unit / max(world.mass, lightest), unit / max(world.inertia, lightest * reach * reach / 2)
    body.per_mass, body.per_inertia = per_mass, per_inertia
    # The ground and all robots act on the payload at once. Each counts on only its share of the payload's mass, so
    # that together they do not overshoot (mass splitting, Tonge et al., 2012).
    body.ground_mass, body.ground_inertia = 0.5 / per_mass, 0.5 / per_inertia
    per_mass, per_inertia = per_mass * len(robots), per_inertia * len(robots)
    body.friction, traction = world.friction * SUBSTEP / unit, world.traction * SUBSTEP / unit
    # Failed robots together brake no harder than the rest can pull, or they could pen in the last one for good.
    gripping = 0
    for i in range(len(robots)):
        gripping += robots[i].alive
    brake = traction * min(gripping / max(len(robots) - gripping, 1), 1.0)
    body.x, body.y, body.turn, body.cos, body.sin = 0.0, 0.0, 0.0, 1.0, 0.0
    body.vx, body.vy, body.spin = world.end_vx, world.end_vy, world.end_spin
    body.ground_x, body.ground_y, body.ground_spin = world.ground_x, world.ground_y, world.ground_spin
    for i in range(len(robots)):
        robot, lane = robots[i], team[i, k]
        x, y = robot.arm_x - world.arm_x, robot.arm_y - world.arm_y
        hub_x, hub_y, nx, ny = _rim(params, robot, corners)
        normal_lever, tangent_lever = x * ny - y * nx, x * nx + y * ny - ROBOT_RADIUS
        lane.gripping, lane.x, lane.y = robot.alive, x, y
        lane.traction = traction if robot.alive else brake
        lane.hub_x, lane.hub_y = hub_x - world.arm_x, hub_y - world.arm_y
        lane.normal_mass = 1 / (1 + per_mass + per_inertia * normal_lever * normal_lever)
        lane.tangent_mass = 1 / (1 + per_mass + per_inertia * tangent_lever * tangent_lever)
        x, y = robot.anchor_x - world.slot_x, robot.anchor_y - world.slot_y
        lane.anchor_x, lane.anchor_y = x * world.cos - y * world.sin, x * world.sin + y * world.cos
        speed = (robot.left + robot.right) * 0.005
        lane.wanted_x, lane.wanted_y = speed * robot.cos, speed * robot.sin
        lane.rim_speed = (robot.right - robot.left) * (0.01 * ROBOT_RADIUS / AXLE)
        lane.vx, lane.vy = robot.end_vx, robot.end_vy
        lane.drive_x, lane.drive_y = robot.drive_x, robot.drive_y
        lane.rim_normal, lane.rim_tangent = robot.rim_normal, robot.rim_tangent
        lane.taken_x, lane.taken_y = 0.0, 0.0
        both = robot.alive * robots[i - 1].alive
        lane.side_normal, lane.side_tangent = robot.side_normal * both, robot.side_tangent * both


@kernel
def _rim(params: Record, robot: Record, corners: Corners) -> tuple[float, float, float, float]:
    """The centre of a circle of the payload's radius that stands for its outline near a robot, and its normal."""
    if corners is None:
        inverse = 1 / (params.payload_radius + ROBOT_RADIUS)
        return 0.0, 0.0, robot.arm_x * inverse, robot.arm_y * inverse
    nearest, out_x, out_y = math.inf, 0.0, 0.0
    for i in range(len(corners)):
        x, y = robot.arm_x - corners[i, 0], robot.arm_y - corners[i, 1]
        dx, dy = corners[i - 1, 0] - corners[i, 0], corners[i - 1, 1] - corners[i, 1]
        along = min(max((x * dx + y * dy) / (dx * dx + dy * dy), 0.0), 1.0)
        x, y = x - along * dx, y - along * dy
        if x * x + y * y < nearest:
            nearest, out_x, out_y = x * x + y * y, x, y
    inverse = 1 / math.sqrt(nearest + 1e-18)
    nx, ny, radius = out_x * inverse, out_y * inverse, params.payload_radius
    return robot.arm_x - out_x - nx * radius, robot.arm_y - out_y - ny * radius, nx, ny


@kernel
def store(world: Record, robots: Records, body: Record, team: Records, k: int) -> None:
    """Updates the poses, the mean velocities over the tick, and what the solver resumes from."""
    yaw = world.yaw + body.turn
    world.yaw = yaw - math.tau if yaw > math.pi else yaw + math.tau if yaw <= -math.pi else yaw
    world.cos, world.sin = math.cos(world.yaw), math.sin(world.yaw)
    arm_x = world.slot_x * world.cos - world.slot_y * world.sin
    arm_y = world.slot_x * world.sin + world.slot_y * world.cos
    dx, dy = body.x + world.arm_x - arm_x, body.y + world.arm_y - arm_y
    world.x, world.y, world.arm_x, world.arm_y = world.x + dx, world.y + dy, arm_x, arm_y
    world.vx, world.vy, world.spin = dx * (1 / TICK), dy * (1 / TICK), body.turn * (1 / TICK)
    world.end_vx, world.end_vy, world.end_spin = _flush(body.vx), _flush(body.vy), _flush(body.spin)
    world.ground_x, world.ground_y = _flush(body.ground_x), _flush(body.ground_y)
    world.ground_spin = _flush(body.ground_spin)
    newtons = _robot_mass(world) * (-1 / TICK)
    for i in range(len(robots)):
        robot, lane = robots[i], team[i, k]
        robot.arm_x, robot.arm_y = lane.x + arm_x, lane.y + arm_y
        robot.end_vx, robot.end_vy = _flush(lane.vx), _flush(lane.vy)
        robot.drive_x, robot.drive_y = _flush(lane.drive_x), _flush(lane.drive_y)
        robot.rim_normal, robot.rim_tangent = lane.rim_normal, lane.rim_tangent
        robot.side_normal, robot.side_tangent = lane.side_normal, lane.side_tangent
        robot.force_x, robot.force_y = lane.taken_x * newtons, lane.taken_y * newtons
        x, y = world.x + robot.arm_x, world.y + robot.arm_y
        if robot.alive or abs(x - robot.x) + abs(y - robot.y) > PARKED:
            robot.vx, robot.vy, robot.x, robot.y = (x - robot.x) * (1 / TICK), (y - robot.y) * (1 / TICK), x, y
        else:
            # A parked robot is left exactly where it is, which the solver's single precision would not do.
            robot.vx, robot.vy, robot.arm_x, robot.arm_y = 0.0, 0.0, robot.x - world.x, robot.y - world.y


@kernel
def _flush(value: np.float32) -> np.float32:
    """Keeps a speed that decays to rest from becoming subnormal, which is slow on many processors."""
    return value if abs(value) > _NEGLIGIBLE else np.float32(0)
