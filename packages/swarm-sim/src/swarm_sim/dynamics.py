"""One tick of the payload and its robots, by sequential impulses (Catto, 2005) over short substeps.

A robot is a disc on a stiff tether to a point of the payload's outline. A sideways pull swings it until it is wedged
against the outline. There its base rubs on the payload, which brakes or drives the payload's turn.

The solver steps `LANES` worlds at once as vectors, apart from their few contacts with the scenery. Lanes never mix, so
a world's result does not depend on the others. Positions are relative to the payload's centre of mass, and an impulse
is measured by the change that it makes to a robot's velocity.
"""

from swarm_sim import arena
from swarm_sim.arena import BODY_FRICTION, CONTACT_FRICTION, ROBOT_RADIUS, TETHER_LENGTH
from swarm_sim.jit import kernel
from swarm_sim.records import PAYLOAD, SCENERY, Record, Records
from swarm_sim.simd import Vector, all_lanes, maximum, minimum, sqrt

SUBSTEPS = 10
SUBSTEP = arena.TICK / SUBSTEPS
# The fraction of an overlap that one substep removes.
RECOVERY = 0.1

Wrench = tuple[Vector, Vector, Vector]  # An impulse along x and y, and its moment about the centre of mass.

_SPRING = arena.TETHER_STIFFNESS * SUBSTEP / arena.ROBOT_MASS
_DAMPER = arena.TETHER_DAMPING * SUBSTEP / arena.ROBOT_MASS / TETHER_LENGTH**2
_GROUND_LEVER = arena.GROUND_TORQUE / arena.GROUND_FORCE
_TINY = 1e-18  # Keeps a length above 0, since unused lanes hold zeros.


@kernel
def solve_tick(params: Record, bodies: Records, team: Records, contacts: Records, count: int) -> None:
    """Advances payloads [lanes] and robots [robots, lanes]. A substep corrects each constraint's last impulse once."""
    body, robots = all_lanes(bodies[0]), len(team)
    rim, pairs = params.payload_radius + ROBOT_RADIUS, robots if params.crowded else 0
    for substep in range(SUBSTEPS):
        for i in range(count):
            _move_contact(bodies, team, contacts[i])
        _move_payload(body)
        x, y, torque = body.ground_x, body.ground_y, body.ground_spin
        for i in range(robots):
            dx, dy, dtorque = _move_robot(body, all_lanes(team[i, 0]), rim)
            x, y, torque = x - dx, y - dy, torque - dtorque
        _push_payload(body, x, y, torque)
        for i in range(pairs):
            _restart_pair(all_lanes(team[i, 0]), all_lanes(team[i - 1, 0]))
        for i in range(count):
            if contacts[i].normal:
                _apply_contact(bodies, team, contacts[i], contacts[i].normal, contacts[i].tangent)
        # These contacts are found anew in each tick, so they get an early sweep to take up their load.
        for i in range(0 if substep else count):
            _solve_contact(bodies, team, contacts[i])

        # All robots see the same velocity of the payload, so none has to wait for the one before it.
        x, y, torque = _solve_ground(body)
        for i in range(robots):
            dx, dy, dtorque = _solve_robot(body, all_lanes(team[i, 0]))
            x, y, torque = x - dx, y - dy, torque - dtorque
        _push_payload(body, x, y, torque)
        for j in range(pairs):
            i = _evens_first(j, pairs)
            _solve_pair(all_lanes(team[i, 0]), all_lanes(team[i - 1, 0]))
        for i in range(count):
            _solve_contact(bodies, team, contacts[i])


@kernel
def _evens_first(index: int, count: int) -> int:
    """An order in which consecutive pairs share no robot, so that the processor can overlap their work."""
    return 2 * index if 2 * index < count else 2 * index - ((count - 1) | 1)


@kernel
def _within(value: Vector, limit: Vector) -> Vector:
    return maximum(minimum(value, limit), 0.0 - limit)


@kernel
def _closing(gap: Vector) -> Vector:
    """The fastest approach that a gap allows. It is negative for an overlap."""
    return maximum(gap * (1 / SUBSTEP), gap * (RECOVERY / SUBSTEP))


@kernel
def _shrink(x: Vector, y: Vector, limit: Vector) -> Vector:
    """The factor that brings a force within its limit."""
    return minimum(limit / sqrt(x * x + y * y + _TINY), 1.0)


@kernel
def _move_payload(body: Record) -> None:
    turn, cos, sin = body.spin * SUBSTEP, body.cos, body.sin
    body.x += body.vx * SUBSTEP
    body.y += body.vy * SUBSTEP
    body.turn += turn
    straight = 1.0 - 0.5 * turn * turn
    body.cos, body.sin = cos * straight - sin * turn, sin * straight + cos * turn


@kernel
def _move_robot(body: Record, robot: Record, rim: float) -> Wrench:
    """Moves a robot and applies its tether and its last impulses. Returns what it took from the payload."""
    x, y = robot.x + (robot.vx - body.vx) * SUBSTEP, robot.y + (robot.vy - body.vy) * SUBSTEP
    cos, sin, hub_x, hub_y = body.cos, body.sin, robot.hub_x, robot.hub_y
    dx, dy = x - (hub_x * cos - hub_y * sin), y - (hub_y * cos + hub_x * sin)
    distance = sqrt(dx * dx + dy * dy + _TINY)
    inverse = 1.0 / distance
    nx, ny = dx * inverse, dy * inverse
    robot.x, robot.y, robot.nx, robot.ny, robot.closing = x, y, nx, ny, _closing(distance - rim)
    robot.normal_lever, robot.tangent_lever = x * ny - y * nx, x * nx + y * ny - ROBOT_RADIUS

    anchor_x, anchor_y = robot.anchor_x, robot.anchor_y
    dx, dy = x - (anchor_x * cos - anchor_y * sin), y - (anchor_y * cos + anchor_x * sin)
    stretching = (robot.vx - body.vx) * dx + (robot.vy - body.vy) * dy - body.spin * (x * dy - y * dx)
    pull = ((TETHER_LENGTH / sqrt(dx * dx + dy * dy + _TINY) - 1.0) * _SPRING - stretching * _DAMPER) * robot.gripping
    normal, tangent = robot.rim_normal, robot.rim_tangent
    dx, dy = pull * dx + normal * nx - tangent * ny, pull * dy + normal * ny + tangent * nx
    robot.vx, robot.vy = robot.vx + robot.drive_x + dx, robot.vy + robot.drive_y + dy
    robot.taken_x, robot.taken_y = robot.taken_x + dx, robot.taken_y + dy
    return dx, dy, x * dy - y * dx - ROBOT_RADIUS * tangent


@kernel
def _push_payload(body: Record, x: Vector, y: Vector, torque: Vector) -> None:
    body.vx, body.vy = body.vx + x * body.per_mass, body.vy + y * body.per_mass
    body.spin += torque * body.per_inertia


@kernel
def _restart_pair(robot: Record, other: Record) -> None:
    dx, dy = robot.x - other.x, robot.y - other.y
    distance = sqrt(dx * dx + dy * dy + _TINY)
    inverse = 1.0 / distance
    nx, ny, normal, tangent = dx * inverse, dy * inverse, robot.side_normal, robot.side_tangent
    robot.side_nx, robot.side_ny, robot.side_closing = nx, ny, _closing(distance - ROBOT_RADIUS - ROBOT_RADIUS)
    x, y = normal * nx - tangent * ny, normal * ny + tangent * nx
    robot.vx, robot.vy = robot.vx + x, robot.vy + y
    other.vx, other.vy = other.vx - x, other.vy - y


@kernel
def _solve_ground(body: Record) -> Wrench:
    """Returns the change in the ground's friction on the payload."""
    old_x, old_y, old_spin = body.ground_x, body.ground_y, body.ground_spin
    x, y = old_x - body.vx * body.ground_mass, old_y - body.vy * body.ground_mass
    factor = _shrink(x, y, body.friction)
    body.ground_x, body.ground_y = x * factor, y * factor
    body.ground_spin = _within(old_spin - body.spin * body.ground_inertia, body.friction * _GROUND_LEVER)
    return body.ground_x - old_x, body.ground_y - old_y, body.ground_spin - old_spin


@kernel
def _solve_robot(body: Record, robot: Record) -> Wrench:
    """The wheels pull towards their set velocity, then the payload pushes and rubs. Returns what the robot took."""
    free_x, free_y = robot.vx - robot.drive_x, robot.vy - robot.drive_y
    x, y = robot.wanted_x - free_x, robot.wanted_y - free_y
    factor = _shrink(x, y, robot.traction)
    robot.drive_x, robot.drive_y = x * factor, y * factor
    vx, vy = free_x + x * factor, free_y + y * factor

    nx, ny, old_normal, old_tangent = robot.nx, robot.ny, robot.rim_normal, robot.rim_tangent
    normal_lever, tangent_lever, spin = robot.normal_lever, robot.tangent_lever, body.spin
    x, y = vx - body.vx, vy - body.vy
    clearance = x * nx + y * ny - spin * normal_lever + robot.closing
    slip = y * nx - x * ny - spin * tangent_lever - robot.rim_speed
    normal = maximum(old_normal - clearance * robot.normal_mass, 0.0)
    tangent = _within(old_tangent - slip * robot.tangent_mass, BODY_FRICTION * normal)
    robot.rim_normal, robot.rim_tangent = normal, tangent
    normal, tangent = normal - old_normal, tangent - old_tangent
    x, y = normal * nx - tangent * ny, normal * ny + tangent * nx
    robot.vx, robot.vy = vx + x, vy + y
    robot.taken_x, robot.taken_y = robot.taken_x + x, robot.taken_y + y
    return x, y, normal * normal_lever + tangent * tangent_lever


@kernel
def _solve_pair(robot: Record, other: Record) -> None:
    """Neighbours on a crowded ring push and rub on each other."""
    nx, ny = robot.side_nx, robot.side_ny
    old_normal, old_tangent = robot.side_normal, robot.side_tangent
    x, y, mass = robot.vx - other.vx, robot.vy - other.vy, 0.5 * robot.gripping * other.gripping
    slip = y * nx - x * ny - robot.rim_speed - other.rim_speed
    normal = maximum(old_normal - (x * nx + y * ny + robot.side_closing) * mass, 0.0)
    tangent = _within(old_tangent - slip * mass, BODY_FRICTION * normal)
    robot.side_normal, robot.side_tangent = normal, tangent
    normal, tangent = normal - old_normal, tangent - old_tangent
    x, y = normal * nx - tangent * ny, normal * ny + tangent * nx
    robot.vx, robot.vy = robot.vx + x, robot.vy + y
    other.vx, other.vy = other.vx - x, other.vy - y


@kernel
def _relative_speeds(bodies: Records, team: Records, contact: Record) -> tuple[float, float]:
    """The speeds at which a contact opens and slides."""
    k, nx, ny = contact.lane, contact.nx, contact.ny
    if contact.part == PAYLOAD:
        body = bodies[k]
        vx, vy, opening, sliding = (
            body.vx,
            body.vy,
            body.spin * contact.normal_lever,
            body.spin * contact.tangent_lever,
        )
        return vx * nx + vy * ny + opening, vy * nx - vx * ny + sliding
    robot = team[contact.part, k]
    vx, vy, rolling = robot.vx, robot.vy, robot.rim_speed
    if contact.other != SCENERY:
        vx, vy = vx - team[contact.other, k].vx, vy - team[contact.other, k].vy
    return vx * nx + vy * ny, vy * nx - vx * ny - rolling


@kernel
def _move_contact(bodies: Records, team: Records, contact: Record) -> None:
    contact.gap += _relative_speeds(bodies, team, contact)[0] * SUBSTEP


@kernel
def _apply_contact(bodies: Records, team: Records, contact: Record, push: float, rub: float) -> None:
    k, x, y = contact.lane, push * contact.nx - rub * contact.ny, push * contact.ny + rub * contact.nx
    if contact.part == PAYLOAD:
        body = bodies[k]
        body.vx, body.vy = body.vx + x * body.per_mass, body.vy + y * body.per_mass
        body.spin += (push * contact.normal_lever + rub * contact.tangent_lever) * body.per_inertia
        return
    robot = team[contact.part, k]
    robot.vx, robot.vy = robot.vx + x, robot.vy + y
    if contact.other != SCENERY:
        other = team[contact.other, k]
        other.vx, other.vy = other.vx - x, other.vy - y


@kernel
def _solve_contact(bodies: Records, team: Records, contact: Record) -> None:
    opening, slip = _relative_speeds(bodies, team, contact)
    clearance, body = opening + _closing(contact.gap), bodies[contact.lane]
    if clearance >= 0 and not contact.normal:
        return
    if contact.part == PAYLOAD:
        push = -clearance / (body.per_mass + body.per_inertia * contact.normal_lever * contact.normal_lever)
        rub = -slip / (body.per_mass + body.per_inertia * contact.tangent_lever * contact.tangent_lever)
    elif contact.other == SCENERY:
        push, rub = _squeeze(body, team[contact.part, contact.lane], contact, clearance), -slip
    else:
        push, rub = -clearance / 2, -slip / 2
    normal = maximum(contact.normal + push, 0.0)
    limit = normal * (CONTACT_FRICTION if contact.other == SCENERY else BODY_FRICTION)
    tangent = maximum(minimum(contact.tangent + rub, limit), -limit)
    _apply_contact(bodies, team, contact, normal - contact.normal, tangent - contact.tangent)
    contact.normal, contact.tangent = normal, tangent


@kernel
def _squeeze(body: Record, robot: Record, contact: Record, clearance: float) -> float:
    """Solves a robot's contacts with the payload and the scenery together, and returns the scenery's added impulse.

    A robot caught between them is too light to pass the load on in one sweep.
    """
    nx, ny, lever = robot.nx, robot.ny, robot.normal_lever
    inner = (robot.vx - body.vx) * nx + (robot.vy - body.vy) * ny - body.spin * lever + robot.closing
    coupling, give = contact.nx * nx + contact.ny * ny, 1.0 + body.per_mass + body.per_inertia * lever * lever
    push = maximum((coupling * inner - give * clearance) / (give - coupling * coupling), -contact.normal)
    rim_push = maximum(-(inner + coupling * push) / give, -robot.rim_normal)
    robot.rim_normal += rim_push
    robot.vx, robot.vy = robot.vx + rim_push * nx, robot.vy + rim_push * ny
    robot.taken_x, robot.taken_y = robot.taken_x + rim_push * nx, robot.taken_y + rim_push * ny
    body.vx, body.vy = body.vx - rim_push * nx * body.per_mass, body.vy - rim_push * ny * body.per_mass
    body.spin -= rim_push * lever * body.per_inertia
    return float(-clearance - coupling * rim_push)
