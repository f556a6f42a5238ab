"""Finds what the payload and its robots could touch within a tick."""

import math

from swarm_sim.arena import HALF_HEIGHT, HALF_WIDTH, OBSTACLE_RADIUS, ROBOT_RADIUS, TICK
from swarm_sim.jit import kernel
from swarm_sim.records import PAYLOAD, SCENERY, STRAY_CONTACTS, Corners, Floats, Record, Records, Scenery

# An upper bound on the distance that acceleration adds to any part's motion in one tick.
ACCELERATION_MARGIN = 0.02
# A polygon's collision margin. It keeps a corner under load outside the surface, where the normal is defined.
SKIN = 0.005


@kernel
def is_clear(x: float, y: float, reach: float, scenery: Scenery) -> bool:
    """True only if no wall, obstacle or gate lies within `reach` of the point."""
    obstacles, gate_walls, walls = scenery
    clear = abs(x) + reach < HALF_WIDTH and abs(y) + reach < HALF_HEIGHT
    for i in range(len(obstacles)):
        clear &= (x - obstacles[i, 0]) ** 2 + (y - obstacles[i, 1]) ** 2 > (reach + OBSTACLE_RADIUS) ** 2
    for i in range(len(gate_walls)):
        dx, dy = from_rectangle(x, y, gate_walls, i)
        clear &= dx * dx + dy * dy > reach * reach
    for i in range(len(walls)):
        dx, dy = from_segment(x, y, walls, i)
        clear &= dx * dx + dy * dy > (reach + walls[i, 4]) ** 2
    return clear


@kernel
def swarm_radius(params: Record, robots: Records) -> float:
    """The radius that contains the payload and each gripping robot's centre, however far the tethers are stretched."""
    squared: float = params.ring_radius * params.ring_radius
    for i in range(len(robots)):
        robot = robots[i]
        own = robot.arm_x * robot.arm_x + robot.arm_y * robot.arm_y
        squared = own if own > squared and robot.alive else squared
    return math.sqrt(squared)


@kernel
def from_rectangle(x: float, y: float, rectangles: Floats, i: int) -> tuple[float, float]:
    """The vector to a point from the nearest point of rectangle i."""
    return x - min(max(x, rectangles[i, 0]), rectangles[i, 2]), y - min(max(y, rectangles[i, 1]), rectangles[i, 3])


@kernel
def from_segment(x: float, y: float, segments: Floats, i: int) -> tuple[float, float]:
    """The vector to a point from the nearest point of segment i, which may have no length."""
    x, y = x - segments[i, 0], y - segments[i, 1]
    dx, dy = segments[i, 2] - segments[i, 0], segments[i, 3] - segments[i, 1]
    along = min(max((x * dx + y * dy) / (dx * dx + dy * dy + 1e-18), 0.0), 1.0)
    return x - along * dx, y - along * dy


@kernel
def find_contacts(
    params: Record, world: Record, robots: Records, corners: Corners, scenery: Scenery, contacts: Records
) -> int:
    """Fills `contacts` and returns how many there are. A contact acts only if its gap would close."""
    obstacles, gate_walls, walls = scenery
    margin = ACCELERATION_MARGIN + TICK * (abs(world.vx) + abs(world.vy) + abs(world.spin) * params.ring_radius)
    reach = swarm_radius(params, robots) + ROBOT_RADIUS + margin
    count = 0
    if has_strays(robots, reach + ROBOT_RADIUS):
        count = _find_stray_contacts(robots, reach + ROBOT_RADIUS, margin, contacts)
        reach += 2 * ROBOT_RADIUS  # The team may be pushing a failed robot into the scenery.
    parts = len(robots) + (1 if corners is None else len(corners))
    for surface in range(2 + len(obstacles) + len(gate_walls) + len(walls)):
        if _surface(surface, world.x, world.y, scenery)[2] > reach:
            continue
        for part in range(parts):
            arm_x, arm_y, radius = _part(params, robots, corners, part)
            nx, ny, distance = _surface(surface, world.x + arm_x, world.y + arm_y, scenery)
            if distance - radius < margin:
                _write(contacts[count], arm_x - world.arm_x, arm_y - world.arm_y, radius, nx, ny, distance)
                contacts[count].part = part if part < len(robots) else PAYLOAD
                count += 1
    if corners is not None:
        count += _find_edge_contacts(world, corners, scenery, reach, margin, contacts[count:])
    return count


@kernel
def has_strays(robots: Records, reach: float) -> bool:
    """Whether a failed robot's centre is within `reach` of the payload's."""
    found = False
    for i in range(len(robots)):
        robot = robots[i]
        if not robot.alive and robot.arm_x * robot.arm_x + robot.arm_y * robot.arm_y < reach * reach:
            found = True
    return found


@kernel
def _find_stray_contacts(robots: Records, reach: float, margin: float, contacts: Records) -> int:
    count, most = 0, STRAY_CONTACTS * len(robots)
    for stray in range(len(robots)):
        x, y = robots[stray].arm_x, robots[stray].arm_y
        if robots[stray].alive or x * x + y * y > reach * reach:
            continue
        for part in range(len(robots)):
            dx, dy = robots[part].arm_x - x, robots[part].arm_y - y
            distance = math.sqrt(dx * dx + dy * dy) + 1e-12
            if distance < 2 * ROBOT_RADIUS + margin and (robots[part].alive or part < stray) and count < most:
                _write(contacts[count], 0.0, 0.0, 2 * ROBOT_RADIUS, dx / distance, dy / distance, distance)
                contacts[count].part, contacts[count].other = part, stray
                count += 1
    return count


@kernel
def _find_edge_contacts(
    world: Record, corners: Floats, scenery: Scenery, reach: float, margin: float, contacts: Records
) -> int:
    obstacles, gate_walls, walls = scenery
    count = 0
    for post in range(len(obstacles) + 4 * len(gate_walls) + 2 * len(walls)):
        post_x, post_y, post_radius = _post(post, scenery)
        post_x, post_y = post_x - world.x, post_y - world.y
        if post_x * post_x + post_y * post_y > (reach + post_radius) ** 2:
            continue
        for edge in range(len(corners)):
            x, y = corners[edge - 1, 0], corners[edge - 1, 1]
            dx, dy = corners[edge, 0] - x, corners[edge, 1] - y
            length = math.sqrt(dx * dx + dy * dy)
            nx, ny, to_x, to_y = -dy / length, dx / length, post_x - x, post_y - y
            along, outside = (to_x * dx + to_y * dy) / (length * length), -to_x * nx - to_y * ny
            if 0 < along < 1 and 0 < outside < post_radius + SKIN + margin:
                x, y = x + along * dx - world.arm_x, y + along * dy - world.arm_y
                _write(contacts[count], x, y, SKIN, nx, ny, outside - post_radius)
                contacts[count].part = PAYLOAD
                count += 1
    return count


@kernel
def _part(params: Record, robots: Records, corners: Corners, index: int) -> tuple[float, float, float]:
    """The arm and radius of a round part: the robots, then the disc or the polygon's corners."""
    if index < len(robots):
        return robots[index].arm_x, robots[index].arm_y, ROBOT_RADIUS
    if corners is None:
        return 0.0, 0.0, params.payload_radius
    return corners[index - len(robots), 0], corners[index - len(robots), 1], SKIN


@kernel
def _write(contact: Record, arm_x: float, arm_y: float, radius: float, nx: float, ny: float, distance: float) -> None:
    """Writes the contact of a round part whose centre is `distance` from a surface."""
    contact.nx, contact.ny = nx, ny
    contact.normal_lever = arm_x * ny - arm_y * nx
    contact.tangent_lever = arm_x * nx + arm_y * ny - radius
    contact.gap, contact.normal, contact.tangent, contact.other = distance - radius, 0.0, 0.0, SCENERY


@kernel
def _post(index: int, scenery: Scenery) -> tuple[float, float, float]:
    """The centre and radius of a disc that a polygon's edge can hit: obstacles, the gate's corners, walls' ends."""
    obstacles, gate_walls, walls = scenery
    if index < len(obstacles):
        return obstacles[index, 0], obstacles[index, 1], OBSTACLE_RADIUS
    wall, end = divmod(index - len(obstacles) - 4 * len(gate_walls), 2)
    if wall >= 0:
        return walls[wall, 2 * end], walls[wall, 2 * end + 1], walls[wall, 4]
    wall, corner = divmod(index - len(obstacles), 4)
    return gate_walls[wall, 2 * (corner // 2)], gate_walls[wall, 1 + 2 * (corner % 2)], 0.0


@kernel
def _surface(index: int, x: float, y: float, scenery: Scenery) -> tuple[float, float, float]:
    """A surface's normal, and a point's distance from it. The arena's two nearest edges come before the scenery."""
    obstacles, gate_walls, walls = scenery
    if index == 0:
        return -math.copysign(1.0, x), 0.0, HALF_WIDTH - abs(x)
    if index == 1:
        return 0.0, -math.copysign(1.0, y), HALF_HEIGHT - abs(y)
    wall = index - 2 - len(obstacles) - len(gate_walls)
    if index - 2 < len(obstacles):
        dx, dy, radius = x - obstacles[index - 2, 0], y - obstacles[index - 2, 1], OBSTACLE_RADIUS
    elif wall >= 0:
        (dx, dy), radius = from_segment(x, y, walls, wall), walls[wall, 4]
    else:
        (dx, dy), radius = from_rectangle(x, y, gate_walls, index - 2 - len(obstacles)), 0.0
    length = max(math.sqrt(dx * dx + dy * dy), 1e-12)
    return dx / length, dy / length, length - radius
