"""Noise, drawn physics and polygons, each against a brute-force or analytic reference."""

import math

import numpy as np
import pytest
from pydantic import ValidationError

from swarm_sim import Transport, TransportConfig, drive_to_goal

from .scenes import assert_same, coast, distance_to_anything, random_actions, scene

SHAPES = ["prism", "wedge", "random", [(0.6, 0.3), (0.6, -0.3), (-0.6, -0.3), (-0.6, 0.3)]]
ROUGH = {"distance_noise": 0.05, "bearing_noise": 3, "proximity_noise": 0.1}


def rim(layout, pose=(0, 0, 0), each=400):
    """Points all along a polygon's outline, as complex numbers."""
    corners = layout.outline @ [1, 1j]
    points = corners[:, None] + (np.roll(corners, -1) - corners)[:, None] * np.linspace(0, 1, each)
    return complex(*pose[:2]) + points.ravel() * np.exp(1j * float(pose[2]))


def inside(corners, points):
    """By the winding number."""
    seen = corners - points[..., None]
    return np.abs(np.angle(np.roll(seen, -1, axis=-1) * seen.conj()).sum(axis=-1)) > math.pi


def pairs(points):
    return np.stack([points.real, points.imag], axis=-1)


def test_prism_has_the_length_and_the_centre_of_mass_that_the_manual_gives():
    simulator = Transport(TransportConfig(payload_shape="prism"), 1)
    simulator.reset(0)
    layout = simulator.layout(0)
    assert np.ptp(layout.outline[:, 0]) == pytest.approx(1.1)
    # Two rectangles: 1.1 x 0.7 m around (0.2, -0.05), and 0.65 x 0.25 m around (-0.025, 0.425).
    centre = np.average([(0.2, -0.05), (-0.025, 0.425)], axis=0, weights=[1.1 * 0.7, 0.65 * 0.25])
    assert layout.centre_of_mass == pytest.approx(centre)
    assert round(math.hypot(*layout.centre_of_mass), 2) == 0.16


def test_noise_has_the_asked_spread_and_leaves_the_world_alone():
    noisy, clean = (scene((-5, 4, 0), wheels=0.1, prox_filter_angle_deg=0, **each)[0] for each in (ROUGH, {}))
    ours, true = ([coast(sim) for _ in range(1000)] for sim in (noisy, clean))
    for a, b in zip(ours, true, strict=True):
        assert_same(a._replace(observation=b.observation), b)
    seen, real = (np.array([tick.observation[0] for tick in ticks], float) for ticks in (ours, true))
    errors = np.concatenate(
        [(seen - real)[..., [0, 4, 6]] / 0.05, ((seen - real + 180)[..., [1, 5]] % 360 - 180) / 3], 2
    )
    np.testing.assert_allclose(np.cov(errors.reshape(1000, -1).T), np.eye(20), atol=0.15)
    assert abs(errors.mean()) < 0.03
    assert abs(np.mean(errors[1:] * errors[:-1])) < 0.03
    assert np.mean(np.abs(errors) > 2) == pytest.approx(0.0455, abs=0.006)
    assert np.abs(seen[..., [1, 5]]).max() <= 180
    lit = real[..., 7:] > 0
    np.testing.assert_array_equal(seen[..., 7:] > 0, lit)
    far = lit & (real[..., 7:] < 0.5)  # Readings are clipped at 1.
    assert np.log(seen[..., 7:][far] / real[..., 7:][far]).std() == pytest.approx(0.1, rel=0.03)
    np.testing.assert_array_equal(seen[..., 2:4], real[..., 2:4])


def test_noise_leaves_the_rewards_alone_though_it_moves_the_mask():
    noisy, clean = (scene((-5, 4, 0), wheels=0.1, **each)[0] for each in (ROUGH | {"bearing_noise": 30}, {}))
    ours, true = coast(noisy), coast(clean)
    assert ((ours.observation[..., 7:] > 0) != (true.observation[..., 7:] > 0)).any()
    assert_same(ours._replace(observation=true.observation), true)


def test_conditions_repeat_resume_and_ignore_other_worlds():
    drawn = {"payload_mass": (20, 200), "payload_shape": "random", "mass_offset": 0.2, "max_ticks": 30}
    config, rng = TransportConfig(**ROUGH, **drawn, num_obstacles=8), np.random.default_rng(0)
    three, one, resumed = (Transport(config, worlds, continuous=True) for worlds in (3, 1, 3))
    assert_same(three.reset(4), one.reset(4), slice(1))
    for step in range(80):
        if step == 20:
            resumed.restore(three.state())
        actions = random_actions(three, rng)
        tick = three.step(actions)
        assert_same(tick, one.step(actions[:1]), slice(1))
        if step >= 20:
            assert_same(tick, resumed.step(actions))


def test_physics_is_drawn_from_its_ranges_without_moving_the_starts():
    spans = {"payload_mass": (50, 150), "ground_friction": (1, 9), "wheel_traction": (5, 20)}
    sim, plain = (Transport(TransportConfig(num_obstacles=2, **each), 400, continuous=True) for each in (spans, {}))
    assert_same(sim.reset(0), plain.reset(0))
    drawn = [sim.state()[f"world.{name}"] for name in ("mass", "friction", "traction")]
    for values, (low, high) in zip(drawn, spans.values(), strict=True):
        np.testing.assert_allclose(
            np.quantile(values, [0, 0.5, 1]), [low, (low + high) / 2, high], atol=0.08 * (high - low)
        )
    assert np.abs(np.corrcoef(drawn) - np.eye(3)).max() < 0.15


def test_physics_that_is_drawn_sets_each_worlds_acceleration():
    spans = {"payload_mass": (3000, 6000), "ground_friction": (1, 9), "wheel_traction": (8, 20)}
    sim = Transport(TransportConfig(num_robots=2, **spans), 20, continuous=True)
    sim.reset(0)
    mass, friction, traction = (sim.state()[f"world.{name}"] for name in ("mass", "friction", "traction"))
    for world in range(sim.worlds):
        sim.place(world, payload=(-8, 0, 0), headings=np.zeros(2), wheels=np.full((2, 2), 10))
    early, late = (coast(sim, 30).payload_velocity[:, 0] for _ in range(2))
    np.testing.assert_allclose((late - early) / 3, (2 * traction - friction) / (mass + 2 * 1.6), rtol=0.02)


@pytest.mark.parametrize("shape", SHAPES, ids=str)
def test_polygon_has_the_centre_of_mass_and_the_inertia_of_a_plate(shape):
    sim, _ = scene(payload_shape=shape, payload_mass=60)
    layout = sim.layout(0)
    grid = (np.arange(-400, 400) + 0.5) / 400
    plate = (grid[:, None] + 1j * grid).ravel()
    plate = plate[inside(layout.outline @ [1, 1j], plate)]
    assert abs(complex(*layout.centre_of_mass) - plate.mean()) < 1e-3
    inertia = sim.state()["world.inertia"][0]
    assert inertia == pytest.approx(60 * plate.var(), rel=5e-3)


@pytest.mark.parametrize("shape", SHAPES, ids=str)
def test_polygon_keeps_its_robots_between_its_outline_and_their_tethers(shape):
    sim, _ = scene(payload_shape=shape, num_robots=7, action_repeat=10)
    layout, rng, gaps = sim.layout(0), np.random.default_rng(1), []
    for _ in range(100):
        tick = sim.step(random_actions(sim, rng))
        gaps.append(
            np.abs((tick.robot_states[0, :, :2] @ [1, 1j])[:, None] - rim(layout, tick.payload[0])).min(axis=1)
        )
    assert (np.min(gaps), np.max(gaps)) == pytest.approx((0.085, 0.0925), abs=0.003)


def test_offset_mass_turns_a_payload_that_is_pulled_evenly():
    sim = Transport(TransportConfig(mass_offset=0.3), 20, continuous=True)
    sim.reset(0)
    for world in range(sim.worlds):
        sim.place(world, payload=(-5, 0, 0), headings=np.zeros(4), wheels=np.full((4, 2), 10))
    centres = np.array([sim.layout(world).centre_of_mass for world in range(sim.worlds)])
    np.testing.assert_allclose(np.linalg.norm(centres, axis=1), 0.3)
    np.testing.assert_array_equal(np.sign(coast(sim, 3).payload[:, 2]), np.sign(centres[:, 1]))  # The heavy side lags.


@pytest.mark.parametrize("shape", SHAPES, ids=str)
@pytest.mark.parametrize("robots", [2, 5, 24])
def test_polygon_is_gripped_from_outside_by_robots_that_do_not_overlap(shape, robots):
    sim = Transport(TransportConfig(payload_shape=shape, num_robots=robots, num_obstacles=12, use_gate=True), 20)
    tick = sim.reset(0)
    for world, pose in enumerate(tick.payload):
        layout, places = sim.layout(world), tick.robot_states[world, :, :2] @ [1, 1j]
        np.testing.assert_allclose(np.abs(places[:, None] - rim(layout, pose)).min(axis=1), 0.091, atol=1e-4)
        assert not inside(rim(layout, pose, each=1), places).any()
        assert np.abs(places - np.roll(places, 1)).min() > 2 * 0.085
        assert distance_to_anything(layout, pairs(np.append(places, rim(layout, pose)))).min() > 0


@pytest.mark.parametrize("shape", SHAPES, ids=str)
def test_polygon_is_sensed_where_a_marching_ray_meets_it(shape):
    sim, tick = scene((-5, 0, 0.4), [0.1, 1, 2, 4.1], payload_shape=shape, prox_filter_angle_deg=0)
    corners, places = rim(sim.layout(0), tick.payload[0], each=1), tick.robot_states[0, :, :2] @ [1, 1j]
    reach = np.arange(0, 1, 2e-4)
    for robot, heading in enumerate(sim.headings[0]):
        rays = np.exp(1j * (heading + np.radians(7.5 + 15 * np.arange(24))))
        points = places[robot] + rays[:, None] * (0.085 + reach)
        hit = inside(corners, points) | (np.abs(points[..., None] - np.delete(places, robot)) < 0.085).any(axis=-1)
        readings = tick.observation[0, robot, 7:]
        np.testing.assert_array_equal(readings > 0, hit.any(axis=1))
        distances = 0.0100527 / readings[readings > 0] - 0.000163
        np.testing.assert_allclose(distances, reach[hit.argmax(axis=1)][readings > 0].clip(0.00989), atol=3e-4)


@pytest.mark.parametrize("shape", SHAPES, ids=str)
def test_polygon_touches_and_never_sinks_into_anything(shape):
    config = TransportConfig(
        payload_shape=shape, num_robots=2, num_obstacles=5, use_gate=True, gate_min=2.5, action_repeat=5
    )
    sim = Transport(config, 24, continuous=True)
    ticks = [sim.reset(1)]
    for _ in range(165):  # Too few ticks to finish, so each world keeps its layout.
        ticks.append(sim.step(drive_to_goal(ticks[-1].observation, config, continuous=True)))
    gaps = []
    for world in range(sim.worlds):
        layout = sim.layout(world)
        poses = np.unique([tick.payload[world] for tick in ticks], axis=0)
        # The whole outline lies within the ring, so no other pose can touch anything.
        for pose in poses[distance_to_anything(layout, poses[:, :2]) < layout.ring_radius]:
            gaps.append(distance_to_anything(layout, pairs(rim(layout, pose, 100))).min())
    assert 0.004 < min(gaps) < 0.0051, "a polygon has a skin of 5 mm"


def test_polygon_edge_stops_at_a_corner_of_the_gate():
    diamond = [(1.0, 0), (0, 1.0), (-1.0, 0), (0, -1.0)]
    gate = [(-3, -4.9, -2.5, -0.5), (-3, 0.5, -2.5, 4.9)]
    sim, _ = scene(wheels=10, gate_walls=gate, payload_shape=diamond, num_robots=2)
    assert coast(sim, 250).payload[0, 0] == pytest.approx(-3.5 - 0.005 * math.sqrt(2), abs=1e-3)


@pytest.mark.parametrize(
    ("settings", "said"),
    [
        ({"payload_shape": [(1, 1), (2, 1), (1, 2)]}, "once around"),
        ({"payload_shape": [(1, 0), (-1, 1), (0, 1), (-1, -1)]}, "once around"),
        ({"payload_shape": [(1, 0), (-1, 1), (-1, -1)] * 2}, "once around"),
        ({"payload_shape": [(50, 0), (-50, 50), (-50, -50)]}, "m wide"),
        ({"payload_shape": "prism", "num_robots": 64}, "m wide"),
        ({"payload_shape": "wedge", "use_gate": True, "gate_min": 1}, "gate_min"),
        ({"payload_mass": (200, 50)}, "lower end first"),
        ({"wheel_traction": 0}, "greater than"),
    ],
)
def test_conditions_that_cannot_be_are_refused(settings, said):
    with pytest.raises(ValidationError, match=said):
        TransportConfig(**settings)
