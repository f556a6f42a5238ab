import math

import numpy as np
import pytest

from swarm_sim import Transport, TransportConfig

from .scenes import coast, distance_to_anything, random_actions, scene

OUTWARD = np.arange(4) * math.pi / 2
# From the payload's centre to the far rim of a robot whose tether takes the push of three others.
LEANING = 0.5 + 0.091 - 3 * 15 / 10_000 + 0.085
UNMOVABLE = {"ground_friction": 10_000}


def arms(tick):
    """Each robot's offset from the payload's centre, as a complex number."""
    return (tick.robot_states[0, :, :2].astype(float) - tick.payload[0, :2]) @ [1, 1j]


def steer(sim, headings, ticks):
    """Keeps the robots at these angles from the payload's yaw, however their bases spin."""
    tick = sim.place(0)
    for _ in range(ticks):
        sim.place(0, headings=headings + float(tick.payload[0, 2]))
        tick = coast(sim)
    return tick


@pytest.mark.parametrize("robots", [2, 4, 64])
def test_dynamics_straight_pull_reaches_the_wheels_speed(robots):
    sim, _ = scene(headings=0.3, wheels=10, num_robots=robots)
    before, after = coast(sim, 100), coast(sim, 100)
    np.testing.assert_allclose(after.payload[0, :2] - before.payload[0, :2], [math.cos(0.3), math.sin(0.3)], atol=1e-3)


def test_dynamics_acceleration_is_limited_by_traction():
    sim, _ = scene(wheels=10, num_robots=2, payload_mass=3000)
    early, late = (coast(sim, 30).payload_velocity[0, 0] for _ in range(2))
    assert (late - early) / 3 == pytest.approx((2 * 15 - 1.49) / (3000 + 2 * 1.6), rel=0.01)


@pytest.mark.parametrize(("friction", "travel"), [(29, 0.1), (33, 0)])
def test_dynamics_the_ground_holds_until_its_limit(friction, travel):
    sim, _ = scene(wheels=1, num_robots=2, ground_friction=friction)
    before, after = coast(sim, 100), coast(sim, 100)
    assert after.payload[0, 0] - before.payload[0, 0] == pytest.approx(travel, abs=1e-3)


@pytest.mark.parametrize(("wheels", "distance"), [(1, 0.5 + 0.091 + 15 / 10_000), (-1, 0.5 + 0.091 - 15 / 10_000)])
def test_dynamics_a_robot_stretches_or_compresses_its_tether(wheels, distance):
    sim, _ = scene(headings=OUTWARD, wheels=wheels)
    np.testing.assert_allclose(abs(arms(coast(sim, 200))), distance, atol=2e-5)


def test_dynamics_a_sideways_pull_wedges_a_robot_where_its_forces_balance():
    """The base spins backwards against the payload, so the friction there is known: 0.49 of the load."""
    sim, _ = scene(headings=OUTWARD + math.pi / 2, wheels=[5, 1], **UNMOVABLE)
    swing = np.linspace(0.01, 0.15, 10_000)
    tether = 0.5 * np.exp(-1j * swing) - 0.585  # In the frame where x points out through the robot.
    pull = 10_000 * (abs(tether) - 0.091) * tether / abs(tether)
    wheels = 15 * 1j * np.exp(-1j * swing)
    load = -(pull + wheels).real
    balanced = swing[np.argmax((pull + wheels).imag - 0.49 * load < 0)]
    # The robots chatter about the balance.
    ticks = [steer(sim, OUTWARD + math.pi / 2, 1) for _ in range(300)][100:]
    swings = [np.angle(arms(tick) * np.exp(-1j * OUTWARD)) - tick.payload[0, 2] for tick in ticks]
    np.testing.assert_allclose(np.mean(swings, axis=0), balanced, atol=5e-4)


@pytest.mark.parametrize("rate", [0.005, -0.005])
def test_dynamics_wedged_bases_turn_the_payload_with_them(rate):
    """The robots push straight at the centre, so only their bases' friction can turn the payload."""
    sim, _ = scene(wheels=[8 - rate * 7, 8 + rate * 7])
    steer(sim, OUTWARD + math.pi - math.copysign(0.5, rate), 20)
    before, after = steer(sim, OUTWARD + math.pi, 1500), steer(sim, OUTWARD + math.pi, 200)
    assert (after.payload[0, 2] - before.payload[0, 2]) / 20 == pytest.approx(rate, rel=0.02)


def test_dynamics_a_disc_spins_up_with_the_inertia_of_twice_its_radius():
    """Each tether is pulled straight, 0.15 rad off the radius, which keeps its robot clear of the outline."""
    sim, _ = scene(wheels=10, payload_mass=10_000)
    ticks = [steer(sim, OUTWARD + 0.15, 20) for _ in range(3)]
    first, second, third = (float(tick.payload[0, 2]) for tick in ticks)
    # The wheels slip along their heading only while the payload is slow, so this is a little high.
    expected = (4 * 15 * 0.5 * math.sin(0.15) - 1.49) / (10_000 * 1.0**2 / 2)
    assert (third - 2 * second + first) / 2**2 == pytest.approx(expected, rel=0.2)


def test_dynamics_a_base_swivels_without_moving_the_payload():
    sim, _ = scene(wheels=[-2, 2])
    tick = coast(sim, 10)
    np.testing.assert_allclose(sim.headings, 0.04 / 0.14)
    np.testing.assert_allclose(tick.payload[0], [-5, 0, 0], atol=1e-6)


def test_dynamics_bearings_keep_to_the_heading_through_a_long_spin():
    sim, _ = scene(wheels=[-10, 10], action_repeat=4000)
    seen = coast(sim).observation[0, 0, 1]
    assert seen == pytest.approx(-math.degrees(math.remainder(4000 / 7, math.tau)), abs=1e-4)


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


def test_dynamics_a_failed_robot_is_pushed_against_its_brakes():
    """The other robot pulls with 15 N, which is too little for the brakes' 15 N and the ground's 1.49 N."""
    sim, _ = scene(wheels=1, num_robots=2, fail_ticks=[0, -1])
    assert coast(sim, 100).payload[0, 0] == pytest.approx(coast(sim, 100).payload[0, 0], abs=1e-3)
    sim, _ = scene(wheels=1, fail_ticks=[0, -1, -1, -1])
    before, after = (coast(sim, 50).robot_states[0, 0, 0] for _ in range(2))
    assert after - before == pytest.approx(0.05, abs=1e-3)


@pytest.mark.parametrize(
    "settings",
    [
        {"num_robots": 21, "max_num_robot_failures": 10, "chance_failure": 1},
        {"num_robots": 64, "payload_mass": 0.01, "mass_offset": 0.5},
        {"wheel_traction": 10_000},
        {"num_robots": 16, "payload_shape": "wedge", "payload_mass": 0.01},
    ],
    ids=str,
)
def test_dynamics_a_team_stays_apart_and_attached_at_the_extremes(settings):
    sim = Transport(TransportConfig(action_repeat=10, **settings), 8, continuous=True)
    first, rng = sim.reset(0), np.random.default_rng(0)
    for _ in range(100):
        tick = sim.step(random_actions(sim, rng))
        places = tick.robot_states[..., :2] @ [1, 1j]
        assert (abs(places[:, None] - places[..., None]) + np.eye(sim.robots)).min() > 0.17 - 0.01
        assert abs(tick.observation[..., 4] - first.observation[..., 4])[tick.alive].max() < 0.12
        assert abs(tick.payload_velocity).max() < 0.2


@pytest.mark.parametrize(
    ("start", "scenery", "stop"),
    [
        ((9, 0, 0), {}, 9.9 - LEANING),
        ((-5, 0, 0), {"obstacles": [(-3.5, 0)]}, -4 - LEANING),
        ((-5, 0, math.pi / 4), {"obstacles": [(-3.5, 0)]}, -4 - 0.5),
        ((-5, 0, 0), {"gate_walls": [(-4, -4.9, -3.5, 1), (-4, 4, -3.5, 4.9)]}, -4 - LEANING),
    ],
    ids=["wall", "robot on obstacle", "payload on obstacle", "gate"],
)
def test_dynamics_a_head_on_push_stops_at_the_surface(start, scenery, stop):
    sim, _ = scene(start, wheels=10, **scenery)
    tick = coast(sim, 70)
    assert tick.payload[0, 0] == pytest.approx(stop, abs=5e-4)
    np.testing.assert_allclose(tick.payload_velocity, 0, atol=2e-3)


def test_dynamics_sliding_along_a_wall_meets_coulomb_friction():
    heading = math.radians(60)
    sim, _ = scene((-8, 4.3, 0), heading, 10, num_robots=2)
    before, after = coast(sim, 100), coast(sim, 100)
    slip = 0.1 * np.exp(1j * heading) - (after.payload[0, 0] - before.payload[0, 0]) / 10
    pull = 2 * 15 * slip / abs(slip)
    assert pull.real == pytest.approx(1.49 + 0.07 * pull.imag, abs=0.1)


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
