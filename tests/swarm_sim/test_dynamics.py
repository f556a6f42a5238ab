import math

import numpy as np
import pytest

from swarm_sim import Transport, TransportConfig

from .scenes import coast, distance_to_anything, random_actions, scene

# Below full slip, a robot pulls with 15 N for each 0.01 m/s.
GRIP = 15 / 0.01


@pytest.mark.parametrize("robots", [2, 4, 64])
def test_dynamics_straight_pull_reaches_the_analytic_speed(robots):
    sim, _ = scene(headings=0.3, wheels=10, num_robots=robots)
    before, after = coast(sim, 30), coast(sim)
    velocity = (0.1 - 1.49 / (robots * GRIP)) * np.array([math.cos(0.3), math.sin(0.3)])
    np.testing.assert_allclose(after.robot_states[0, :, 2:], np.tile(velocity, (robots, 1)), atol=1e-7)
    np.testing.assert_allclose(after.payload[0] - before.payload[0], [*velocity * 0.1, 0], atol=1e-6)


def test_dynamics_first_tick_is_limited_by_traction():
    sim, _ = scene(wheels=10)
    assert coast(sim).robot_states[0, 0, 2] == pytest.approx((4 * 15 - 1.49) / (100 + 4 * 1.6) * 0.1)


def test_dynamics_pure_turn_reaches_the_analytic_rate():
    speed = 0.06
    rate = (speed - 1.49 / (4 * 0.6 * GRIP)) / 0.6
    # The bases must swivel at the same rate to stay on the tangent.
    half_difference = rate * 14 / 2
    tangents = np.arange(4) * math.pi / 2 + math.pi / 2 - rate * 0.1
    sim, _ = scene(headings=tangents, wheels=[100 * speed - half_difference, 100 * speed + half_difference])
    tick = coast(sim, 50)
    assert tick.last_turn[0] == pytest.approx(rate * 0.1, rel=1e-3)
    np.testing.assert_allclose(tick.payload[0, :2], [-5, 0], atol=1e-6)


def test_dynamics_a_base_swivels_without_moving_the_payload():
    sim, _ = scene(wheels=[-2, 2])
    tick = coast(sim, 10)
    np.testing.assert_allclose(sim.headings, 0.04 / 0.14)
    np.testing.assert_array_equal(tick.payload[0], [-5, 0, 0])


def test_dynamics_opposed_pulls_cancel():
    sim, _ = scene(headings=np.arange(4) * math.pi / 2, wheels=10)
    np.testing.assert_allclose(coast(sim, 100).payload[0], [-5, 0, 0], atol=1e-6)


def test_dynamics_robot_order_does_not_matter():
    rng = np.random.default_rng(0)
    headings, wheels = rng.uniform(-0.5, 0.5, 5), rng.uniform(7, 8, (5, 2))
    plain, _ = scene((-5, 0, 0), headings, wheels, [(-3.7, 0.2)], num_robots=5)
    # The same robots in the same places, numbered from another one.
    rolled, _ = scene(
        (-5, 0, -math.tau * 2 / 5), np.roll(headings, 2), np.roll(wheels, 2, axis=0), [(-3.7, 0.2)], num_robots=5
    )
    expected = np.roll(coast(plain, 150).robot_states, 2, axis=1)
    np.testing.assert_allclose(coast(rolled, 150).robot_states, expected, atol=1e-5)


def friction(limit, slip):
    return limit * slip / max(abs(slip), 0.01)


@pytest.mark.parametrize("robots", [2, 5, 30])
def test_dynamics_every_tick_balances_forces_and_torques(robots):
    """Newton's laws at the new velocity, with vectors as complex numbers and a robot failing on the way."""
    sim, _ = scene(fail_ticks=[40] + [-1] * (robots - 1), num_robots=robots, min_max_action=3)
    radius, rng = sim.layout(0).payload_radius, np.random.default_rng(1)
    for _ in range(150):
        old = sim.state()
        tick = sim.step(3 * random_actions(sim, rng))
        new = sim.state()
        (v0, w0), (v1, w1) = ((complex(s["world.vx"][0], s["world.vy"][0]), s["world.spin"][0]) for s in (old, new))
        force = -friction(1.49, v1) - 100 * (v1 - v0) / 0.1
        torque = -friction(1.49, w1 * radius) - 100 * radius**2 / 2 * (w1 - w0) / 0.1
        for i in np.flatnonzero(tick.alive[0]):
            arm = (radius + 0.1) * np.exp(1j * (old["world.yaw"][0] + math.tau * i / robots))
            wanted = tick.observation[0, i, 2:4].astype(float).mean() / 100 * np.exp(1j * sim.headings[0, i])
            acceleration = (v1 - v0 + 1j * (w1 - w0) * arm) / 0.1 - w0**2 * arm
            pull = friction(15, wanted - v1 - 1j * w1 * arm) - 1.6 * acceleration
            force += pull
            torque += (arm.conjugate() * pull).imag
        assert abs(force) < 1e-3
        assert abs(torque) < 1e-3


@pytest.mark.parametrize(
    ("start", "scenery", "stop"),
    [
        ((9, 0, 0), {}, 9.9 - 0.685),
        ((-5, 0, 0), {"obstacles": [(-3.5, 0)]}, -4 - 0.685),
        ((-5, 0, math.pi / 4), {"obstacles": [(-3.5, 0)]}, -4 - 0.5),
        ((-5, 0, 0), {"gate_walls": [(-4, -4.9, -3.5, 1), (-4, 4, -3.5, 4.9)]}, -4 - 0.685),
    ],
    ids=["wall", "robot on obstacle", "payload on obstacle", "gate"],
)
def test_dynamics_a_head_on_push_stops_at_the_surface(start, scenery, stop):
    sim, _ = scene(start, wheels=10, **scenery)
    tick = coast(sim, 70)
    assert tick.payload[0, 0] == pytest.approx(stop, abs=1e-4)
    np.testing.assert_allclose(tick.robot_states[0, :, 2:], 0, atol=1e-5)


def test_dynamics_sliding_along_a_wall_meets_coulomb_friction():
    heading = math.radians(60)
    sim, _ = scene((-8, 4.3, math.pi / 4), heading, 10)
    speed = coast(sim, 150).robot_states[0, 0, 2]
    slip = 0.1 * np.exp(1j * heading) - speed
    pull = 4 * friction(15, slip)
    assert pull.real == pytest.approx(1.49 + 0.07 * pull.imag, abs=0.01)


@pytest.mark.parametrize("robots", [2, 4, 64])
@pytest.mark.parametrize("noise", [0, 0.1, 1], ids=["head on", "wandering", "random"])
def test_dynamics_nothing_sinks_into_anything(robots, noise):
    config = TransportConfig(num_robots=robots, num_obstacles=8, use_gate=True, max_num_robot_failures=robots - 1)
    sim, rng = Transport(config, 12, continuous=True), np.random.default_rng(2)
    sim.reset(3)
    for world in range(sim.worlds):
        heading = rng.uniform(-math.pi, math.pi) if world % 2 else 0
        sim.place(world, headings=np.full(robots, heading), wheels=np.full((robots, 2), 10))
    layouts = [sim.layout(world) for world in range(sim.worlds)]
    ticks = [sim.step(noise * (step > 300) * random_actions(sim, rng)) for step in range(700)]

    gaps = []
    for world, layout in enumerate(layouts):
        centres = np.array([tick.payload[world, :2] for tick in ticks])
        gripping = np.concatenate([tick.robot_states[world, tick.alive[world], :2] for tick in ticks])
        gaps.append(distance_to_anything(layout, centres).min() - layout.payload_radius)
        gaps.append(distance_to_anything(layout, gripping).min() - 0.085)
    assert -1e-3 < min(gaps) < 1e-4, "something should touch, and nothing should sink in"
