"""Walls, the start and the goal from the config."""

import numpy as np
import pytest

from swarm_sim import Transport, TransportConfig, check_feasible, drive_to_goal, min_ticks_to_goal

from .scenes import assert_same, coast, distance_to_scenery, random_actions, scene, success_rate
from .test_proximity import marched

# A slanting V, a lone wall and a post.
WALLS = [(-3, -1, -1, 0.3), (-1, 0.3, -3.2, 1.5), (1, -2, 1, -0.5), (1.5, 1, 1.5, 1)]


def test_course_walls_are_sensed_as_ray_marching_finds_them():
    sim, rng, hits = Transport(TransportConfig(walls=WALLS, prox_filter_angle_deg=0), 1), np.random.default_rng(0), 0
    sim.reset(0)
    places = rng.uniform((-4, -3), (3, 3), (400, 2))
    room = distance_to_scenery(sim.layout(0), places)
    for place in places[(room > 0.7) & (room < 1.1)][:12]:
        tick = sim.place(0, payload=(*place, rng.uniform(-3, 3)), headings=rng.uniform(-3, 3, 4))
        for robot in range(4):
            np.testing.assert_allclose(tick.observation[0, robot, 7:], marched(sim, tick, 0, robot), rtol=2e-3)
            hits += np.count_nonzero(tick.observation[0, robot, 7:]) - 8  # The payload takes at most 8 rays.
    assert hits > 60


@pytest.mark.parametrize("shape", ["disc", "bar", "tee", "random"])
def test_course_nothing_sinks_into_a_walls_side_end_or_corner(shape):
    course = {"walls": WALLS, "wall_thickness": 0.1, "start_x": -5.5, "start_y": (-2.5, 2.5)}
    config = TransportConfig(payload_shape=shape, action_repeat=20, max_ticks=10**6, goal_x=9, **course)
    sim = Transport(config, 16)
    tick, layouts = sim.reset(0), [sim.layout(world) for world in range(16)]
    rims = []
    for layout in layouts:
        corners = layout.outline @ [1, 1j] if shape != "disc" else 0.5 * np.exp(1j * np.linspace(0, 2 * np.pi, 20))
        rims.append(np.linspace(corners, np.roll(corners, 1), 60 if shape != "disc" else 5).ravel())
    payload_gaps, robot_gaps = [], []
    for _ in range(45):
        tick = sim.step(drive_to_goal(tick.observation, config))
        points = (tick.payload[:, :2] @ [1, 1j])[:, None] + np.array(rims) * np.exp(1j * tick.payload[:, 2:])
        payload_gaps.append(distance_to_scenery(layouts[0], np.stack([points.real, points.imag], axis=-1)).min(axis=1))
        robot_gaps.append(distance_to_scenery(layouts[0], tick.robot_states[..., :2]) - 0.085)
    assert min(np.min(payload_gaps), np.min(robot_gaps)) > -0.005
    assert (np.min(payload_gaps, axis=0) < 0.02).sum() >= 3
    assert all(layout.blocked for layout in layouts)


@pytest.mark.parametrize("side", [1, -1])
def test_course_a_bar_pivots_on_a_walls_end(side):
    sim, _ = scene((-1, 0, np.pi / 2), wheels=10, payload_shape="bar", walls=[(0, 0.8 * side, 3, 0.8 * side)])
    x, y, yaw = coast(sim, 110).payload[0]
    assert side * (yaw - np.pi / 2) > 0.1
    # The wall's end is its own radius and the bar's half width from the bar's axis.
    assert abs(((0.8j * side - complex(x, y)) * np.exp(-1j * yaw)).imag) == pytest.approx(0.25, abs=0.01)


def test_course_sets_where_episodes_start_and_end():
    config = TransportConfig(start_x=(2, 3), start_y=-1, goal_x=(-3, -2), goal_y=(0, 4), goal_radius=0.3)
    sim = Transport(config.model_copy(update={"action_repeat": 20}), 32)
    first = tick = sim.reset(0)
    assert (np.abs(first.payload[:, :2] - (2.5, -1)) <= (0.5, 0)).all()
    assert (np.abs(first.goal - (-2.5, 2)) <= (0.5, 2)).all()
    assert (first.goal.std(axis=0) > (0.2, 0.8)).all()
    assert sim.layout(5).goal == pytest.approx(first.goal[5])
    playing, ticks = np.ones(32, bool), np.zeros(32)
    while playing.any():
        tick = sim.step(drive_to_goal(tick.observation, sim.config), active=playing)
        left = np.linalg.norm(tick.payload[:, :2] - first.goal, axis=1)
        assert left[tick.terminated] == pytest.approx(0.295, abs=0.006)
        assert not tick.truncated.any()
        playing, ticks = playing & ~tick.terminated, ticks + tick.ticks
    assert ticks.min() >= min_ticks_to_goal(config) == 383


def test_course_a_goal_that_moves_keeps_a_seeds_starts():
    plain, moved = (Transport(TransportConfig(**goal), 8).reset(3) for goal in ({}, {"goal_y": (-3, 3)}))
    assert np.array_equal(plain.robot_states, moved.robot_states)


def test_course_a_bar_may_meet_a_gate_narrower_than_its_length():
    config = TransportConfig(payload_shape="bar", use_gate=True, gate_min=0.8)
    sim = Transport(config, 4)
    sim.reset(0)
    lower, upper = sim.layout(0).gate_walls
    assert upper[1] - lower[3] == pytest.approx(0.8)


def test_course_a_load_near_the_teams_whole_pull_moves_only_if_all_align():
    def travelled(headings):
        sim, _ = scene(headings=np.radians(headings), wheels=10, ground_friction=55)
        return np.linalg.norm(coast(sim, 200).payload[0, :2] - coast(sim, 100).payload[0, :2])

    check_feasible(TransportConfig(ground_friction=55), continuous=False)
    assert travelled([0, 0, 0, 0]) > 0.95
    assert travelled([30, -30, 30, -30]) < 0.01  # They pull with 60 cos 30° = 52 N.
    assert success_rate(TransportConfig(ground_friction=55, action_repeat=20), drive_to_goal) == 1


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"walls": [(0, 0, 1, 1), (-5.5, 0, -5, 0)]}, "wall 1 is within 0.68 m of a start"),
        ({"walls": [(-8, -1, -7, 1)]}, "wall 0 is within"),
        ({"walls": [(0, 0, 1)]}, "walls.0"),
        ({"walls": [(0, 0, 1, float("nan"))]}, "walls.0"),
        ({"walls": [(0, 0, 1, 1)] * 33}, "at most 32"),
        ({"walls": [(0, 0, 1, 1)], "goal_y": (0, 1)}, "each be one number"),
        ({"walls": [(0, 0, 1, 1)], "use_gate": True}, "Set only one"),
        ({"start_y": (0, 4.5)}, "start_y must be within ±4.2"),
        ({"start_x": -9, "payload_shape": "bar"}, "start_x must be within ±8.2"),
        ({"start_x": (1, 0)}, "lower end first"),
        ({"start_x": (-7, 3)}, "a start could lie inside the goal"),
        ({"goal_y": 4.8, "goal_radius": 0.5}, "cannot enter a goal"),
        ({"goal_x": -2, "num_obstacles": 1}, "goal_x at least 1.19"),
        ({"start_x": -3, "use_gate": True}, "start_x must be at most -5.9"),
        ({"payload_shape": "bar", "use_gate": True, "gate_min": 0.6}, "must be above 0.67"),
        ({"payload_shape": "bar", "use_gate": True, "gate_min": 2, "num_obstacles": 1}, "must be above 3.38"),
    ],
)
def test_course_refuses(settings, message):
    with pytest.raises(ValueError, match=message):
        TransportConfig(**settings)


def test_course_is_restored_bit_for_bit_and_only_among_the_same_walls():
    settings = {"informed_robots": 2, "bearing_bias": 20, "force_sensor": True, "progress_reward": "path"}
    config, rng = TransportConfig(walls=WALLS, action_repeat=20, max_ticks=90, **settings), np.random.default_rng(0)
    sim, restored = Transport(config, 3), Transport(config, 3)
    sim.reset(0)
    sim.step(random_actions(sim, rng))
    restored.restore(sim.state())
    assert_same(sim.place(0), restored.place(0))
    for _ in range(8):
        actions = random_actions(sim, rng)
        assert_same(sim.step(actions), restored.step(actions))
    with pytest.raises(ValueError, match="other walls"):
        Transport(config.model_copy(update={"wall_thickness": 0.3}), 3).restore(sim.state())


def test_course_a_state_of_version_2_has_the_default_goal():
    sim, restored = Transport(TransportConfig(), 2), Transport(TransportConfig(), 2)
    sim.reset(0)
    added = ("walls", "goal_x", "goal_y", "force_x", "force_y", "bias", "uninformed")
    old = {name: array for name, array in sim.state().items() if name.rpartition(".")[2] not in added}
    restored.restore(old | {"version": np.array([2])})
    assert_same(sim.step(np.full((2, 4), 8)), restored.step(np.full((2, 4), 8)))
