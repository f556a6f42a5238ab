import numpy as np
import pytest
import torch

from gsp_agents import BuiltinEnvironment, sensing
from swarm_sim import TransportConfig


def moving(**settings):
    environment = BuiltinEnvironment(TransportConfig(action_repeat=40, **settings), 32)
    environment.reset(0)
    environment.send(environment.receive().world_ids, np.random.default_rng(0).integers(9, size=(32, 4)))
    step = environment.receive()
    return environment.spec, step, torch.from_numpy(step.observation).flatten(0, 1)


def test_sensing_an_unknown_bearing_has_no_sine_or_cosine():
    *_, readings = moving(informed_robots=1)
    lengths = sensing.scaled(readings)[:, [3, 5]].norm(dim=1).reshape(32, 4).sort().values
    assert lengths.numpy() == pytest.approx(np.tile([0, 0, 0, 1], (32, 1)), abs=1e-6)


def test_sensing_forces_are_not_taken_for_proximity():
    (spec, _, readings), (*_, plain) = moving(force_sensor=True), moving()
    scaled = sensing.scaled(readings, spec.proximity_end)
    assert torch.equal(scaled[:, :-2], sensing.scaled(plain))
    assert torch.allclose(scaled[:, -2:] * 15, readings[:, 31:])
    assert scaled[:, -2:].abs().max() > 0.5
    assert torch.equal(sensing.proximity_message(readings, 60, 31), sensing.proximity_message(plain, 60))


def test_sensing_a_step_has_the_truth_behind_the_goal_readings():
    _, step, _ = moving()
    to_goal = (step.goal[:, None] - step.robot_states[..., :2]) @ [1, 1j] * np.exp(-1j * step.headings)
    sensed = step.observation[..., 0] * np.exp(1j * np.radians(step.observation[..., 1]))
    assert sensed == pytest.approx(to_goal, abs=1e-4)
    assert step.net_force.shape == (32, 2)
    assert step.net_force.any()
