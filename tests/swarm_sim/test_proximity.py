import math

import numpy as np
import pytest

from swarm_sim import Transport, TransportConfig

from .scenes import coast, distance_to_anything, random_actions, scene

ANGLES = np.radians(7.5 + 15 * np.arange(24))


def reading(distance):
    return min(1, 0.0100527 / (distance + 0.000163))


def test_proximity_reads_a_wall_from_the_rim():
    _, tick = scene((9, 0, 0))
    # Robot 0 stands 0.309 m from the wall and faces it. The rays at 82.5 degrees fall short.
    half = [reading(0.309 / math.cos(angle) - 0.085) for angle in ANGLES[:5]] + [0] * 7
    np.testing.assert_allclose(tick.observation[0, 0, 7:], half + half[::-1], rtol=1e-5)


def test_proximity_rays_run_anticlockwise_from_the_heading():
    _, tick = scene(headings=-ANGLES[6], obstacles=[(-3, 0)])
    rays = tick.observation[0, 0, 7:]
    assert rays.argmax() == 6
    assert rays[6] == pytest.approx(reading(2 - 0.591 - 0.085 - 0.5))


def test_proximity_is_one_on_touch_and_zero_past_a_metre():
    for gap, expected in [(0, 1), (0.999, reading(0.999)), (1.001, 0)]:
        _, tick = scene((9.9 - 0.676 - gap, 0, 0), headings=-ANGLES[0])
        assert tick.observation[0, 0, 7] == pytest.approx(expected)


def test_proximity_mask_hides_the_payload():
    assert not scene(headings=math.pi)[1].observation[0, :, 7:].any()
    raw = scene(headings=math.pi, prox_filter_angle_deg=0)[1].observation[0, 0, 7:]
    assert np.flatnonzero(raw).tolist() == [0, 1, 2, 3, 20, 21, 22, 23]


def test_proximity_sees_a_failed_robot_that_is_left_behind():
    sim, _ = scene(headings=math.pi, wheels=10, num_robots=2, fail_ticks=[0, -1])
    coast(sim, 10)
    sim.place(0, payload=(-5 + 0.591, 1.091, math.pi / 2), headings=[0, -math.pi / 2 - ANGLES[0]])
    assert sim.place(0).observation[0, 1, 7] == pytest.approx(reading(0.5 - 2 * 0.085), rel=1e-4)


def marched(sim, tick, world, robot):
    """Walks along each ray by the distance to the nearest thing, until it touches one or leaves the range."""
    layout, places = sim.layout(world), tick.robot_states[world, :, :2].astype(float)
    others = places[np.arange(sim.robots) != robot]
    centres = np.vstack([others, tick.payload[world, :2]])
    radii = np.array([0.085] * len(others) + [layout.payload_radius])
    angles = ANGLES + sim.headings[world, robot]
    directions, travelled = np.stack([np.cos(angles), np.sin(angles)], axis=1), np.zeros(24)
    for _ in range(2000):
        points = places[robot] + directions * (0.085 + travelled[:, None])
        to_swarm = (np.linalg.norm(points[:, None] - centres, axis=-1) - radii).min(axis=1)
        free = np.minimum(to_swarm, distance_to_anything(layout, points)).clip(0) * (travelled <= 1)
        travelled += free
        if free.max() < 1e-7:
            break
    return np.array([reading(distance) if distance <= 1 else 0 for distance in travelled])


@pytest.mark.parametrize(("robots", "mask"), [(2, 0), (4, 60), (4, 48), (7, 60), (12, 0), (64, 60), (64, 90)])
def test_proximity_matches_ray_marching(robots, mask):
    config = TransportConfig(
        num_robots=robots,
        num_obstacles=12,
        use_gate=True,
        prox_filter_angle_deg=mask,
        max_num_robot_failures=robots // 2,
        action_repeat=50,
    )
    sim, rng = Transport(config, 8, continuous=True), np.random.default_rng(0)
    sim.reset(1)
    for world in range(sim.worlds):
        heading = rng.uniform(-math.pi, math.pi) if world % 2 else 0
        sim.place(world, headings=np.full(robots, heading), wheels=np.full((robots, 2), 10))
    coast(sim, 8)
    tick = sim.step(random_actions(sim, rng) / 50)
    assert tick.observation[..., 7:].any()
    for world in range(sim.worlds):
        for robot in rng.permutation(np.flatnonzero(tick.alive[world]))[:4]:
            seen = tick.observation[world, robot]
            off_payload = np.abs((np.degrees(ANGLES) - seen[5] + 180) % 360 - 180)
            np.testing.assert_allclose(seen[7:], marched(sim, tick, world, robot) * (off_payload >= mask), rtol=2e-3)
