import json
import runpy
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from onnxruntime import InferenceSession

from gsp_agents import Actor, ActorConfig, BuiltinEnvironment, Spec, evaluate
from runkit import read_metrics
from swarm_sim import SensorMask, Transport, TransportConfig

EXAMPLE = Path(__file__).parents[2] / "examples" / "onnx_robots.py"
WITHOUT_TORCH = (
    f"import runpy, sys; sys.modules['torch'] = None; runpy.run_path({str(EXAMPLE)!r}, run_name='__main__')"
)
EPISODES = 10
SCENARIO = {"max_ticks": 300}
FLAGS = ["--max-ticks", 300, "--eval-episodes", EPISODES]
BOUND = ["--gsp-min-max-action", 2]


def mean_return(folder, changes):
    return runpy.run_path(str(EXAMPLE))["drive"](Path(folder), changes, EPISODES)[1].mean()


def as_evaluated(run):
    return pytest.approx(read_metrics(run)[-1]["eval/return"], rel=1e-4)


def check_drives_as(actor, environment, folder):
    """The example's simulator gets the actor's actions once they are compared, as contacts amplify rounding."""
    simulate, taken = Transport.step, []

    def record(simulator, actions, active):
        taken.append(actions.copy())
        return simulate(simulator, actions, active=active)

    def compare(simulator, actions, active):
        np.testing.assert_allclose(actions[active], taken[0][active], atol=1e-5)
        is_twin = simulator.config.prox_filter_angle_deg == 0
        return simulate(simulator, taken[0] if is_twin else taken.pop(0), active=active)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(Transport, "step", record)
        played = evaluate(actor.team(), environment).returns.mean()
        patch.setattr(Transport, "step", compare)
        assert mean_return(folder, {"num_robots": actor.spec.robots}) == pytest.approx(played, rel=1e-5)


def test_onnx_drives_the_simulator_without_torch_as_the_actor_does(cli, quick):
    assert cli(*quick, *FLAGS, *BOUND, "--save", "run", "--export-onnx", "policy")[0] == 0
    command = [sys.executable, "-c", WITHOUT_TORCH, "policy", json.dumps(SCENARIO), "--episodes", str(EPISODES)]
    assert json.loads(subprocess.check_output(command))["return"] == as_evaluated("run")
    assert str(EXAMPLE.parents[1]).encode() not in Path("policy/policy.onnx").read_bytes()

    code, _, errors = cli("--load", "run", "--export-only", "--export-onnx", "policy")
    assert (code, "--overwrite" in errors) == (2, True)


def test_onnx_with_attention_drives_the_same_from_within_an_evaluations_folder(cli, quick):
    flags = ["--learning-scheme", "TD3", "--attention", "--broadcast", "--gsp-message", "proximity"]
    # Short episodes, because the grippers' contacts amplify the last bit of a continuous action.
    cli(*quick, *FLAGS, *BOUND, *flags, "--min-max-action", 0.5, "--max-ticks", 60, "--save", "run")
    assert cli("--load", "run", "--eval-only", "--save", "scores", "--export-onnx", "scores/policy")[0] == 0
    assert mean_return("scores/policy", {}) == as_evaluated("run")


def test_onnx_without_gsp_drives_the_same_and_has_no_message(cli, quick):
    assert cli(*quick, *FLAGS, "--no-gsp", "--save", "run", "--export-onnx", "policy")[0] == 0
    assert mean_return("policy", SCENARIO) == as_evaluated("run")
    assert not Path("policy/message.onnx").exists()


def test_onnx_takes_any_number_of_robots_and_carries_their_state():
    task = {"num_robots": 3, "min_max_action": 4, "action_repeat": 7, "max_ticks": 100}
    spec = Spec(robots=3, observation_size=31, action_low=(0, -4), action_high=(1, 2), transport=True)
    settings = {"learning_scheme": "RDDPG", "global_knowledge": True, "observation_scaling": "transport"}
    settings |= {"gsp": True, "recurrent": True, "neighbors": True, "gsp_message": "drive", "gsp_target": "velocity"}
    settings |= {"recurrent_hidden_size": 8, "recurrent_embedding_size": 8, "recurrent_num_layers": 2}
    settings |= {"hidden_sizes": [8], "gsp_hidden_sizes": [8], "gsp_min_max_action": 2, "device": "cpu"}
    actor, generator = Actor(settings, spec), torch.Generator().manual_seed(0)
    for weight in actor.policy.requires_grad_(False).parameters():
        weight.normal_(0, 0.3, generator=generator)
    actor.export_onnx("policy", task=task)
    session = InferenceSession("policy/policy.onnx")
    shapes = json.loads(Path("policy/policy.json").read_text())["inputs"]
    for robots in (1, 7):
        inputs = {name: torch.randn(robots, *shape, generator=generator) for name, shape in shapes.items()}
        action, prediction, state = session.run(None, {name: value.numpy() for name, value in inputs.items()})
        expected = actor.policy(**inputs)
        np.testing.assert_allclose(action, expected.action.numpy() * [0.5, 3] + [0.5, -1], atol=1e-5)
        np.testing.assert_allclose(prediction, 2 * expected.prediction, atol=1e-5)
        np.testing.assert_allclose(state, expected.state, atol=1e-5)

    played = evaluate(actor.team(EPISODES), BuiltinEnvironment(TransportConfig(**task), EPISODES, continuous=True))
    assert mean_return("policy", {}) == pytest.approx(played.returns.mean(), rel=1e-4)


@pytest.mark.parametrize(
    "settings",
    [
        {"learning_scheme": "MAPPO", "use_lstm": True, "continuous_actions": True, "broadcast": True},
        {"learning_scheme": "SAC", "global_knowledge": True},
        {"learning_scheme": "QMIX", "neighbors": True, "neighbor_hops": 2},
    ],
    ids=lambda settings: settings["learning_scheme"],
)
def test_onnx_of_a_pooled_policy_drives_teams_of_any_size_in_which_robots_fail(settings, monkeypatch):
    monkeypatch.setattr("swarm_sim.episode.FAILURE_TICKS", 80)  # Most failures would come after these short episodes.
    settings = settings | {"gsp": True, "gsp_message": "drive", "pooling": True, "observation_scaling": "transport"}
    settings |= {"recurrent_hidden_size": 8, "recurrent_embedding_size": 8, "recurrent_num_layers": 1}
    config = ActorConfig(**settings, hidden_sizes=[16], gsp_hidden_sizes=[16], device="cpu", compile=False)
    task = {"action_repeat": 10, "max_ticks": 100, "max_num_robot_failures": 1, "chance_failure": 1}
    for robots in (4, 2, 7):
        scenario = TransportConfig(**task, num_robots=robots)
        environment = BuiltinEnvironment(scenario, EPISODES, continuous=config.continuous)
        actor, generator = Actor(config, environment.spec), torch.Generator().manual_seed(0)
        for weight in actor.policy.requires_grad_(False).parameters():
            weight.normal_(0, 0.3, generator=generator)
        if robots == 4:
            actor.export_onnx("policy", task=task)
        check_drives_as(actor, environment, "policy")

    described = json.loads(Path("policy/policy.json").read_text())
    session, rng = InferenceSession("policy/policy.onnx"), np.random.default_rng(0)
    given = {name: rng.random((1, *shape), np.float32) for name, shape in described["inputs"].items()}
    for name in described["pooled"]:
        with_nan = np.concatenate([given[name], given[name] * np.nan], axis=1)
        for found, expected in zip(session.run(None, given | {name: with_nan}), session.run(None, given), strict=True):
            np.testing.assert_allclose(found, expected, atol=1e-6)


@pytest.mark.parametrize(
    "settings",
    [
        {"gsp": True, "gsp_target": "goal", "gsp_message": "goal", "message_bits": 8},
        {"gsp": True, "gsp_target": "goal", "gsp_message": "none", "gsp_observation": True},
        {"raw_messages": True, "gsp_message": "force"},
    ],
    ids=["bytes", "predictions alone", "raw"],
)
def test_onnx_sends_messages_of_any_width(settings):
    task = {"action_repeat": 10, "max_ticks": 100, "informed_robots": 1, "force_sensor": True}
    settings = settings | {"neighbors": True, "observation_scaling": "transport", "device": "cpu", "compile": False}
    for robots in (4, 5):
        environment = BuiltinEnvironment(TransportConfig(**task, num_robots=robots), EPISODES, continuous=False)
        actor = Actor(settings | {"hidden_sizes": [16], "gsp_hidden_sizes": [16]}, environment.spec)
        for weight in actor.policy.requires_grad_(False).parameters():
            weight.normal_(0, 0.3, generator=torch.Generator().manual_seed(weight.numel()))
        if robots == 4:
            actor.export_onnx("policy", task=task)
        check_drives_as(actor, environment, "policy")


def test_onnx_takes_raw_readings_and_masked_ones_alike():
    config = TransportConfig(num_robots=8, num_obstacles=4, payload_shape="prism")
    settings = {"learning_scheme": "TD3", "gsp": True, "observation_scaling": "transport", "device": "cpu"}
    actor = Actor(settings | {"hidden_sizes": [8]}, BuiltinEnvironment(config, 1, continuous=True).spec)
    actor.export_onnx("policy")
    raw, masked = (
        Transport(config.model_copy(update=changes), 20).reset(0).observation.reshape(-1, 31)
        for changes in ({"prox_filter_angle_deg": 0}, {})
    )
    raw[:, 7:] = np.where(raw[:, 7:], raw[:, 7:], np.random.default_rng(0).uniform(0.01, 0.1, (160, 24)))
    masked[:, 7:] = raw[:, 7:] * ~SensorMask.of(config).hides(raw)
    rest = {"heard": np.ones((160, 8), np.float32), "state": np.zeros((160, 8), np.float32)}
    with torch.no_grad():
        action = actor.policy(torch.tensor(masked), torch.tensor(rest["heard"]), None, torch.zeros(160, 8)).action
        message = actor.policy.message(torch.tensor(masked))
    for observation in ({"observation": raw}, {"observation": masked}):
        found = InferenceSession("policy/policy.onnx").run(["action"], observation | rest)[0]
        np.testing.assert_allclose(found, action, atol=1e-6)
        np.testing.assert_allclose(
            InferenceSession("policy/message.onnx").run(None, observation)[0], message[:, 0], 1e-5
        )
    assert SensorMask(**json.loads(Path("policy/policy.json").read_text())["sensor_mask"]) == SensorMask.of(config)


def test_onnx_example_refuses_a_scenario_with_other_actions():
    with pytest.raises(ValueError, match="has 9 actions, and the scenario has 25"):
        mean_return(EXAMPLE.parents[1] / "tests/released/formats/1/onnx-policy", {"options_per_action": 5})


def test_onnx_example_refuses_another_team_for_a_policy_that_does_not_pool():
    with pytest.raises(ValueError, match="does not pool"):
        mean_return(EXAMPLE.parents[1] / "tests/released/formats/1/onnx-policy", {"num_robots": 9})
