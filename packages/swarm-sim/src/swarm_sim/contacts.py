"""Finds what the payload and its robots could touch within a tick."""

import math

from swarm_sim.arena import HALF_HEIGHT, HALF_WIDTH, OBSTACLE_RADIUS, ROBOT_RADIUS, TICK
from swarm_sim.jit import kernel
from swarm_sim.records import Floats, Record, Records, Shapes

# An upper bound on the distance that acceleration adds to any part's motion in one tick.
ACCELERATION_MARGIN = 0.02
# A polygon's collision margin. It keeps a corner under load outside the surface, where the normal is defined.
SKIN = 0.005


@kernel
def is_clear(x: float, y: float, reach: float, shapes: Shapes) -> bool:
    """True only if no wall, obstacle or gate lies within `reach` of the point."""
    _, obstacles, gate_walls = shapes
    clear = abs(x) + reach < HALF_WIDTH and abs(y) + reach < HALF_HEIGHT
    for i in range(len(obstacles)):
        clear &= (x - obstacles[i, 0]) ** 2 + (y - obstacles[i, 1]) ** 2 > (reach + OBSTACLE_RADIUS) ** 2
    for i in range(len(gate_walls)):
        dx, dy = from_rectangle(x, y, gate_walls, i)
        clear &= dx * dx + dy * dy > reach * reach
    return clear


@kernel
def from_rectangle(x: float, y: float, rectangles: Floats, i: int) -> tuple[float, float]:
    """The vector to a point from the nearest point of rectangle i."""
    return x - min(max(x, rectangles[i, 0]), rectangles[i, 2]), y - min(max(y, rectangles[i, 1]), rectangles[i, 3])


@kernel
def find_contacts(params: Record, world: Record, robots: Records, shapes: Shapes, contacts: Records) -> int:
    """Fills `contacts` and returns how many there are. A contact acts only if its gap would close."""
    corners, obstacles, gate_walls = shapes
    margin = ACCELERATION_MARGIN + TICK * (abs(world.vx) + abs(world.vy) + abs(world.spin) * params.ring_radius)
    if is_clear(world.x, world.y, params.ring_radius + ROBOT_RADIUS + margin, shapes):
        return 0
    count = 0
    for part in range(len(robots) + max(len(corners), 1)):
        if part < len(robots):
            if not robots[part].alive:
                continue
            arm_x, arm_y, radius = robots[part].arm_x, robots[part].arm_y, ROBOT_RADIUS
        elif len(corners):
            arm_x, arm_y, radius = corners[part - len(robots), 0], corners[part - len(robots), 1], SKIN
        else:
            arm_x, arm_y, radius = 0.0, 0.0, params.payload_radius
        for surface in range(2 + len(obstacles) + len(gate_walls)):
            nx, ny, distance = _surface(surface, world.x + arm_x, world.y + arm_y, obstacles, gate_walls)
            if distance - radius < margin:
                _write(contacts[count], arm_x, arm_y, radius, nx, ny, distance)
                count += 1
    for edge in range(len(corners)):
        x, y = corners[edge - 1, 0], corners[edge - 1, 1]
        dx, dy = corners[edge, 0] - x, corners[edge, 1] - y
        length = math.sqrt(dx * dx + dy * dy)
        nx, ny = -dy / length, dx / length
        for post in range(len(obstacles) + 4 * len(gate_walls)):
            post_x, post_y, post_radius = _post(post, obstacles, gate_walls)
            to_x, to_y = post_x - world.x - x, post_y - world.y - y
            along, outside = (to_x * dx + to_y * dy) / (length * length), -to_x * nx - to_y * ny
            if 0 < along < 1 and 0 < outside < post_radius + SKIN + margin:
                _write(contacts[count], x + along * dx, y + along * dy, SKIN, nx, ny, outside - post_radius)
                count += 1
    return count


@kernel
def _write(contact: Record, arm_x: float, arm_y: float, radius: float, nx: float, ny: float, distance: float) -> None:
    """Writes the contact of a round part whose centre is `distance` from a surface."""
    contact.nx, contact.ny = nx, ny
    contact.normal_lever = arm_x * ny - arm_y * nx
    contact.tangent_lever = arm_x * nx + arm_y * ny - radius
    contact.closing = (distance - radius) / TICK
    contact.friction = 0.0


@kernel
def _post(index: int, obstacles: Floats, gate_walls: Floats) -> tuple[float, float, float]:
    """The centre and radius of a disc that a polygon's edge can hit: the obstacles, then the gate's corners."""
    if index < len(obstacles):
        return obstacles[index, 0], obstacles[index, 1], OBSTACLE_RADIUS
    wall, corner = divmod(index - len(obstacles), 4)
    return gate_walls[wall, 2 * (corner // 2)], gate_walls[wall, 1 + 2 * (corner % 2)], 0.0


@kernel
def _surface(index: int, x: float, y: float, obstacles: Floats, gate_walls: Floats) -> tuple[float, float, float]:
    """A surface's normal, and a point's distance from it. The order is two nearest walls, obstacles, gate walls."""
    if index == 0:
        return -math.copysign(1.0, x), 0.0, HALF_WIDTH - abs(x)
    if index == 1:
        return 0.0, -math.copysign(1.0, y), HALF_HEIGHT - abs(y)
    if index - 2 < len(obstacles):
        dx, dy, radius = x - obstacles[index - 2, 0], y - obstacles[index - 2, 1], OBSTACLE_RADIUS
    else:
        (dx, dy), radius = from_rectangle(x, y, gate_walls, index - 2 - len(obstacles)), 0.0
    length = max(math.sqrt(dx * dx + dy * dy), 1e-12)
    return dx / length, dy / length, length - radius
