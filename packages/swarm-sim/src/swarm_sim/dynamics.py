"""One implicit Euler step for the payload and its robots, as a single rigid body.

The new velocity minimises a convex cost: the change in momentum, plus a Huber term for each friction (whose gradient
is regularised Coulomb friction), plus a stiff one-sided term for each contact. Each Newton iteration solves a
3x3 system. All robots enter one sum, so their order does not matter.
"""

import math

from swarm_sim.arena import CONTACT_FRICTION, FULL_SLIP, GROUND_FORCE, GROUND_TORQUE, ROBOT_MASS, TICK
from swarm_sim.jit import kernel
from swarm_sim.records import Record, Records

# Newtons per m/s by which a contact is violated: a load of 1000 N sinks in by 0.1 mm.
CONTACT_STIFFNESS = 1e6
SPEED_TOLERANCE = 1e-7
FRICTION_TOLERANCE = 1e-2
MAX_NEWTON_ITERATIONS = 200
MAX_FRICTION_ITERATIONS = 8

# vx, vy and spin, or a direction in that space.
Twist = tuple[float, float, float]
# A local quadratic model of the cost: its value, its gradient (3) and the upper triangle of its Hessian (6).
Model = tuple[float, float, float, float, float, float, float, float, float, float]


@kernel
def next_velocity(params: Record, world: Record, robots: Records, contacts: Records, count: int) -> Twist:
    velocity = (world.vx, world.vy, world.spin)
    # Friction at a contact is bounded by its load, which is known only after a solve.
    for _ in range(MAX_FRICTION_ITERATIONS):
        velocity = _minimise(params, world, robots, contacts, count, velocity)
        change = 0.0
        for i in range(count):
            friction = CONTACT_FRICTION * CONTACT_STIFFNESS * max(-_clearance(contacts[i], velocity), 0.0)
            change = max(change, abs(friction - contacts[i].friction))
            contacts[i].friction = friction
        if change < FRICTION_TOLERANCE:
            break
    return velocity


@kernel
def _minimise(params: Record, world: Record, robots: Records, contacts: Records, count: int, best: Twist) -> Twist:
    lowest, step = math.inf, (0.0, 0.0, 0.0)
    for _ in range(MAX_NEWTON_ITERATIONS):
        trial = (best[0] + step[0], best[1] + step[1], best[2] + step[2])
        model = _model(params, world, robots, contacts, count, trial)
        if model[0] < lowest:
            best, lowest, step = trial, model[0], _newton_step(model)
        else:
            step = (step[0] / 2, step[1] / 2, step[2] / 2)
        if abs(step[0]) + abs(step[1]) + abs(step[2]) < SPEED_TOLERANCE:
            return best[0] + step[0], best[1] + step[1], best[2] + step[2]
    return best


@kernel
def _model(params: Record, world: Record, robots: Records, contacts: Records, count: int, velocity: Twist) -> Model:
    vx, vy, spin = velocity
    dvx, dvy, dspin = vx - world.vx, vy - world.vy, spin - world.spin
    radius = params.payload_radius
    model = (0.0, 0.0, 0.0, 0.0, 0.0, 0.0, 0.0, 0.0, 0.0, 0.0)
    centripetal = world.spin * world.spin * TICK
    x, y = world.arm_x, world.arm_y
    gain_x, gain_y = dvx - dspin * y - centripetal * x, dvy + dspin * x - centripetal * y
    model = _add_planar_spring(model, x, y, gain_x, gain_y, world.mass / TICK)
    model = _add_spring(model, (0.0, 0.0, 1.0), dspin, world.inertia / TICK)
    model = _add_planar_friction(model, x, y, vx - spin * y, vy + spin * x, world.friction)
    ground_torque = world.friction * (GROUND_TORQUE / GROUND_FORCE)
    model = _add_friction(model, (0.0, 0.0, radius), spin * radius, ground_torque / radius)
    for i in range(len(robots)):
        robot = robots[i]
        if robot.alive:
            x, y = robot.arm_x, robot.arm_y
            gain_x, gain_y = dvx - dspin * y - centripetal * x, dvy + dspin * x - centripetal * y
            model = _add_planar_spring(model, x, y, gain_x, gain_y, ROBOT_MASS / TICK)
            drive_speed = (robot.left + robot.right) * 0.005
            slip_x, slip_y = vx - spin * y - drive_speed * robot.cos, vy + spin * x - drive_speed * robot.sin
            model = _add_planar_friction(model, x, y, slip_x, slip_y, world.traction)
    for i in range(count):
        contact = contacts[i]
        clearance = _clearance(contact, velocity)
        if clearance < 0:
            model = _add_spring(model, (contact.nx, contact.ny, contact.normal_lever), clearance, CONTACT_STIFFNESS)
        if contact.friction > 0:
            slip = vy * contact.nx - vx * contact.ny + spin * contact.tangent_lever
            model = _add_friction(model, (-contact.ny, contact.nx, contact.tangent_lever), slip, contact.friction)
    return model


@kernel
def _clearance(contact: Record, velocity: Twist) -> float:
    """The gap that would be left after the tick, divided by the tick's duration."""
    speed = contact.nx * velocity[0] + contact.ny * velocity[1] + contact.normal_lever * velocity[2]
    return float(contact.closing + speed)


@kernel
def _add(model: Model, along: Twist, cost: float, grad: float, curvature: float) -> Model:
    """Adds a term that depends on the velocity along one direction."""
    a, b, c = along
    return (
        model[0] + cost,
        model[1] + grad * a,
        model[2] + grad * b,
        model[3] + grad * c,
        model[4] + curvature * a * a,
        model[5] + curvature * a * b,
        model[6] + curvature * a * c,
        model[7] + curvature * b * b,
        model[8] + curvature * b * c,
        model[9] + curvature * c * c,
    )


@kernel
def _add_spring(model: Model, along: Twist, speed: float, weight: float) -> Model:
    return _add(model, along, weight * speed * speed / 2, weight * speed, weight)


@kernel
def _add_friction(model: Model, along: Twist, slip: float, limit: float) -> Model:
    if abs(slip) <= FULL_SLIP:
        return _add_spring(model, along, slip, limit / FULL_SLIP)
    return _add(model, along, limit * (abs(slip) - FULL_SLIP / 2), math.copysign(limit, slip), 0.0)


@kernel
def _add_planar_spring(model: Model, x: float, y: float, speed_x: float, speed_y: float, weight: float) -> Model:
    """A spring along each axis at the point (x, y) from the payload's centre, with the zero terms omitted."""
    return (
        model[0] + weight * (speed_x * speed_x + speed_y * speed_y) / 2,
        model[1] + weight * speed_x,
        model[2] + weight * speed_y,
        model[3] + weight * (x * speed_y - y * speed_x),
        model[4] + weight,
        model[5],
        model[6] - weight * y,
        model[7] + weight,
        model[8] + weight * x,
        model[9] + weight * (x * x + y * y),
    )


@kernel
def _add_planar_friction(model: Model, x: float, y: float, slip_x: float, slip_y: float, limit: float) -> Model:
    squared = slip_x * slip_x + slip_y * slip_y
    if squared <= FULL_SLIP * FULL_SLIP:
        return _add_planar_spring(model, x, y, slip_x, slip_y, limit / FULL_SLIP)
    # In full slip the force can only change direction, so the cost curves across the slip and not along it.
    slip = math.sqrt(squared)
    inverse = 1 / slip
    ux, uy = slip_x * inverse, slip_y * inverse
    cost, gx, gy, gs, xx, xy, xs, yy, ys, ss = _add(model, (-uy, ux, x * ux + y * uy), 0.0, 0.0, limit * inverse)
    cost += limit * (slip - FULL_SLIP / 2)
    return cost, gx + limit * ux, gy + limit * uy, gs + limit * (x * uy - y * ux), xx, xy, xs, yy, ys, ss


@kernel
def _newton_step(model: Model) -> Twist:
    """Cramer's rule. Inertia keeps the Hessian positive definite."""
    _, gx, gy, gs, xx, xy, xs, yy, ys, ss = model
    a, b, c = yy * ss - ys * ys, xs * ys - xy * ss, xy * ys - xs * yy
    d, e, f = xx * ss - xs * xs, xy * xs - xx * ys, xx * yy - xy * xy
    scale = -1 / (xx * a + xy * b + xs * c)
    return scale * (a * gx + b * gy + c * gs), scale * (b * gx + d * gy + e * gs), scale * (c * gx + e * gy + f * gs)
