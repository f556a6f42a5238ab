"""The scene that the script builds, stepped through the stand-in, against the built-in simulator."""

import math
import threading
from contextlib import closing
from dataclasses import replace

import numpy as np
import pytest

from coppelia_model import STOPPED, turned
from coppelia_server import StandIn, transport_model
from gsp_agents import BuiltinEnvironment, OpenOptions, make_simulator
from gsp_agents.simulators.coppeliasim.world import CoppeliaWorld
from swarm_sim import Transport, drive_to_goal
from swarm_sim.episode import draw_episode
from swarm_sim.tick import FIRST_RAY

CROWDED = {"num_robots": 3, "num_obstacles": 2, "use_gate": True}
OBSTACLES = [(-3.6, 3.2), (-0.5, -3.0)]
GATE = [(-1.25, -4.9, -0.75, -0.5), (-1.25, 3.5, -0.75, 4.9)]


def settings(*servers, **others):
    return make_simulator("coppeliasim", port=[server.port for server in servers], **others)


def open_world(config):
    return closing(CoppeliaWorld(config, config.ports[0], lambda: False))


def open_worlds(config, **options):
    return closing(config.connect(OpenOptions(**options)))


def episode_at(config, pose, obstacles, gate_walls):
    drawn = draw_episode(config, np.random.default_rng(0), config.gate_min)
    return replace(drawn, start=pose[:2], yaw=pose[2], obstacles=obstacles, gate_walls=gate_walls)


def placed(config, pose):
    """The built-in simulator with the payload there and the robots facing it, and its first tick."""
    simulator = Transport(config, 1, continuous=True)
    simulator.reset(0)
    headings = pose[2] + math.pi + np.arange(config.num_robots) * math.tau / config.num_robots
    props = {"obstacles": OBSTACLES, "gate_walls": GATE} if config.use_gate else {}
    return simulator, simulator.place(0, payload=pose, headings=headings, **props)


def replay_in(model, simulator, increments):
    """Makes the stand-in's bodies move as the built-in simulator's do, whatever their motors are told."""

    def roll(seconds):
        payload = model["/Payload"]
        tick = simulator.step(increments[None])
        x, y, yaw = tick.payload[0].astype(float)
        frame = turned(payload.frame, yaw - payload.pose[2])
        frame[:2, 3] = x, y
        payload.frame = frame
        for number, heading in enumerate(simulator.headings[0]):
            robot = model[f"/Robot{number}"]
            frame = turned(robot.frame, heading - robot.pose[2])
            frame[:2, 3] = tick.robot_states[0, number, :2]
            robot.frame = frame

    model.roll = roll


@pytest.mark.parametrize(
    ("pose", "mask", "ending"),
    [
        ((-2.2, 3.9, 0.4), 60, "truncated"),  # Between an obstacle, the gate and a wall.
        ((-2.2, 3.9, 0.4), None, "truncated"),
        ((-9.0, -4.0, math.pi - 0.01), 0, "truncated"),  # In a corner, seeing the payload, as its yaw wraps.
        ((2.495, 0.0, 0.0), 60, "terminated"),
    ],
)
def test_world_reports_a_motion_as_the_built_in_simulator_does(pose, mask, ending):
    increments = np.array(
        [[-3.0, -2.0], [1.0, 3.0], [3.0, 1.5]] if ending == "truncated" else [[-3, -3], [3, 3], [3, 3]]
    )
    with StandIn(transport_model(**CROWDED)) as server:
        config = settings(
            server, action_repeat=4, max_ticks=14, prox_filter_angle_deg=mask, min_max_action=3, **CROWDED
        )
        reference, wanted = placed(config, pose)
        with open_world(config) as world:
            pairs = [(world.begin(episode_at(config, pose, OBSTACLES, GATE)), wanted)]
            replay_in(server.model, placed(config.model_copy(update={"action_repeat": 1}), pose)[0], increments)
            while not (wanted.terminated or wanted.truncated):
                wanted = reference.step(increments[None])
                pairs.append((world.step(increments), wanted))
            del server.model.roll
    assert getattr(wanted, ending)
    assert wanted.ticks < 4, "the episode should end within a step"
    assert ending == "terminated" or np.count_nonzero(wanted.observation[..., FIRST_RAY:]) > 10
    for found, wanted in pairs:
        unmeasured = {"net_force": np.zeros_like(wanted.net_force)}
        for name, array in (wanted._asdict() | unmeasured).items():
            assert getattr(found, name).dtype == array.dtype
            tolerance = {"reward": 2e-3, "observation": 2e-4, "robot_states": 2e-4, "payload_velocity": 2e-5}.get(
                name, 2e-6
            )
            np.testing.assert_allclose(getattr(found, name) * 1.0, array * 1.0, atol=tolerance, err_msg=name)


def test_world_is_driven_to_the_goal_as_the_built_in_simulator_is():
    """Here the stand-in moves by its own motors, so a wrong sign or unit of wheel speed shows."""
    pose, ends = (2.2, 0.9, 2.0), []
    with StandIn(transport_model()) as server:
        config = settings(server, action_repeat=5, max_ticks=200)
        reference, first = placed(config, pose)
        with open_world(config) as world:
            for tick, step in (
                (first, reference.step),
                (world.begin(episode_at(config, pose, [], [])), lambda actions: world.step(actions[0])),
            ):
                ticks = 0
                while not (tick.terminated or tick.truncated):
                    tick = step(drive_to_goal(tick.observation, config, continuous=True))
                    ticks += tick.ticks[0]
                ends.append((bool(tick.terminated), ticks, tick.payload[0, :2]))
    (built_in_arrived, built_in_ticks, built_in_place), (arrived, ticks, place) = ends
    assert arrived
    assert built_in_arrived
    assert ticks == pytest.approx(built_in_ticks, rel=0.15)
    assert place == pytest.approx(built_in_place, abs=0.05)


def first_observations(worlds, episodes):
    """Of episodes that last one step."""
    firsts = []
    for _ in range(episodes):
        for begins in (True, False):
            step = worlds.receive()
            assert step.truncated.tolist() == [not begins]
            firsts += [step.observation[0]] * begins
            worlds.send(step.world_ids, np.zeros(step.alive.shape, int))
    return np.array(firsts)


def test_worlds_evaluate_on_the_held_out_starts_and_train_on_others():
    with StandIn(transport_model(**CROWDED)) as server:
        training = settings(server, max_ticks=1, **CROWDED)
        built_in = BuiltinEnvironment(training, 4, continuous=False)
        built_in.reset(7, held_out=True)
        held_out = built_in.receive().observation
        with open_worlds(training, seed=7, held_out=True) as worlds:
            assert worlds.spec == BuiltinEnvironment(training, 1, continuous=False).spec
            np.testing.assert_allclose(first_observations(worlds, 4), held_out, atol=1e-4)
        with open_worlds(training, seed=7) as worlds:
            distances = first_observations(worlds, 4)[:, 0, 0]
    assert len({*distances.round(3), *held_out[:, 0, 0].round(3)}) == 8


def test_worlds_go_on_while_one_is_slow():
    with StandIn(transport_model()) as slow, StandIn(transport_model()) as quick:
        released = threading.Event()
        slow.meddle = lambda request: request["func"] == "sim.step" and released.wait(60) and None
        with open_worlds(settings(slow, quick)) as worlds:
            for _ in range(5):
                step = worlds.receive()
                assert step.world_ids.tolist() == [1]
                worlds.send(step.world_ids, np.zeros((1, 4), int))
            released.set()
            while 0 not in worlds.receive().world_ids:
                pass
        assert slow.model.state == quick.model.state == STOPPED
