"""The built-in simulator and the C example as servers on real sockets."""

import json
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from pathlib import Path

import numpy as np
import pytest

from c_example import compile_c_example
from gsp_agents import BuiltinEnvironment, ExperimentOver, OpenOptions, make_simulator, storage
from gsp_agents.simulators.argos import ArgosEnvironment
from runkit import read_config, read_metrics
from swarm_app import SwarmConfig, serving, train
from swarm_app.checkpoint import ACTOR, Checkpoint
from swarm_sim import SensorMask, SimulatorServer, Transport, TransportConfig, drive_to_goal
from swarm_zmq import Handshake, SimulatorEnd

from .fake_argos import PATIENCE

ROOT = Path(__file__).parents[2]
SERVE = [sys.executable, ROOT / "apps" / "serve_swarm.py"]
FAILURES = {"max_num_robot_failures": 2, "chance_failure": 1}
PUBLISHED = {"prox_filter_angle_deg": 60}
SCENARIOS = {
    "obstacles": {"learning_scheme": "TD3", "num_obstacles": 6, "action_repeat": 7, "max_ticks": 1500, **FAILURES},
    "gate": {"learning_scheme": "TD3", "use_gate": True, "prox_filter_angle_deg": 20, "max_ticks": 150},
    "discrete": {"num_robots": 12, "action_repeat": 20, "options_per_action": 5, "max_ticks": 90, **PUBLISHED},
    "large": {"learning_scheme": "TD3", "num_robots": 16, "num_obstacles": 12, "action_repeat": 20, "max_ticks": 300},
}


def rows_of(worlds, config, episodes):
    """Each world's rows, until it has ended that many episodes under the scripted policy with noise."""
    count = worlds.spec.worlds
    rows, noises = [[] for _ in range(count)], [np.random.default_rng(world) for world in range(count)]
    left = np.full(count, episodes)
    while left.any():
        step = worlds.receive()
        for index, world in enumerate(step.world_ids):
            row, noise = step.rows([index]), noises[world]
            rows[world].append(row)
            left[world] -= row.ended[0]
            if config.continuous:
                actions = drive_to_goal(row.observation, config, continuous=True)
                actions = (actions + noise.uniform(-0.1, 0.1, actions.shape)).astype(np.float32)
            else:
                actions = noise.integers(worlds.spec.action_count, size=row.alive.shape)
            if left[world] or isinstance(worlds, ArgosEnvironment):
                worlds.send(row.world_ids, actions)
    names = [name for name, array in vars(step).items() if array is not None]
    return {name: np.concatenate([vars(row)[name] for each in rows for row in each]) for name in names}


@pytest.mark.parametrize("scenario", SCENARIOS)
def test_steps_over_the_wire_are_the_built_in_simulators(ports, scenario):
    config = SwarmConfig(**SCENARIOS[scenario], simulator="argos", port=ports[:2])
    builtin = BuiltinEnvironment(config, 2, continuous=config.continuous)
    builtin.reset(5)
    expected = rows_of(builtin, config, episodes=2)

    server = SimulatorServer(config, 2, seed=5, prism=scenario == "gate")

    def serve():
        with SimulatorEnd(config.port, server.handshake, timeout=PATIENCE) as end:
            server.serve(end, episodes=2)

    with ThreadPoolExecutor() as thread:
        served = thread.submit(serve)
        with closing(config.make_simulator().connect(OpenOptions(continuous=config.continuous))) as worlds:
            assert worlds.spec == builtin.spec
            found = rows_of(worlds, config, episodes=2)
            with pytest.raises(ExperimentOver):
                worlds.receive()
        served.result()

    # The wire's float32 rounds the poses that turns are taken from. It has no velocities, and
    # a tick's mean differs from its last by up to (0.1 m/s)² / 0.6 m x 0.05 s.
    tolerances = {"observation": 0, "reward": 2e-3, "robot_states": 1e-3}
    tolerances["payload_velocity"] = 2e-5
    assert expected.keys() - found.keys() <= {"headings", "goal", "net_force"}
    for name, values in found.items():
        np.testing.assert_allclose(values, expected[name], rtol=0, atol=tolerances.get(name, 1e-6), err_msg=name)
    assert np.abs(expected["label"]).max() > 1e-4
    assert expected["observation"][..., 7:].any()
    if scenario == "obstacles":
        assert expected["terminated"].any()
        assert not expected["alive"].all()


def test_outline_that_the_simulator_sends_masks_a_polygons_team(ports):
    scenario = TransportConfig(num_robots=12, payload_shape="prism", prox_filter_angle_deg=0)
    simulator = Transport(scenario, 1)
    simulator.reset(0)
    raw = simulator.place(0, payload=(0, 0, 0)).observation[0]
    assert (raw[:, 7:] * ~SensorMask.of(TransportConfig()).hides(raw)).any(), "a disc's mask would do"

    handshake, outline = Handshake(robots=12, prisms=1), [simulator.layout(0).outline]

    def serve():
        with SimulatorEnd(ports[:1], handshake, outline=outline, timeout=PATIENCE) as end:
            state = end.blank_state()
            state.observations[:] = raw
            end.send(0, state)
            end.receive()

    with ThreadPoolExecutor() as thread:
        served = thread.submit(serve)
        with closing(make_simulator("argos", port=ports[0]).connect(OpenOptions())) as worlds:
            step = worlds.receive()
            worlds.send(step.world_ids, np.zeros((1, 12), int))
            served.result()
    assert not step.observation[..., 7:].any()


def networks(run):
    return storage.read(Checkpoint.read(Path(run)).directory / ACTOR, "actor", only=["trained"])[1]["trained"]


def test_policy_of_the_built_in_simulator_is_evaluated_and_fine_tuned_over_the_wire(cli, quick, ports, spawn):
    # Continuous actions cross the wire unrounded, so both evaluations play the same episodes to the bit.
    cli(*quick, "--learning-scheme", "TD3", "--save", "home")
    outside = ["--simulator", "argos", "--port", *ports]
    server = spawn(*SERVE, "--port", *ports, "--max-ticks", 150, "--held-out", "--num-episodes", 1)
    code, out, _ = cli("--load", "home", "--eval-only", *outside, "--eval-episodes", 3)
    at_home = read_metrics("home")[-1]
    assert code == 0
    for name in ("eval/return", "eval/steps", "gsp/r2", "gsp/prediction_std", "gsp/label_std"):
        assert json.loads(out)[name] == pytest.approx(at_home[name], rel=1e-3)
    assert "0 of 3 episodes reached the goal" in server.communicate(timeout=PATIENCE)[0]
    assert server.returncode == 0

    spawn(*SERVE, "--port", *ports, "--max-ticks", 150, "--form", "prism")
    assert cli("--fine-tune", "home", *outside, "--num-steps", 100, "--save", "tuned")[0] == 0
    assert read_metrics("tuned")[-1]["train/updates"] > 0
    for name, weights in networks("home").items():
        if name.endswith("weight") and "target" not in name:
            moved = np.abs(networks("tuned")[name] - weights)
            assert 0 < moved.mean() < 0.25 * np.abs(weights).mean(), name
    assert "eval/return" in json.loads(cli("--load", "tuned", "--eval-only", "--simulator", "builtin")[1])


def test_fine_tuning_starts_from_the_chosen_networks_and_settings(cli, quick):
    cli(*quick, "--save", "home", "--gamma", 0.9)
    flags = ["--num-obstacles", 2, "--num-steps", 4, "--seed", 1]
    assert cli("--fine-tune", "home", "--fine-tune-checkpoint", 200, *flags, "--save", "tuned")[0] == 0
    earlier = storage.read(Checkpoint.read(Path("home"), "200").directory / ACTOR, "actor")[1]["trained"]
    np.testing.assert_equal(networks("tuned"), earlier)
    stored = read_config(Path("tuned/config.yaml")).values
    assert stored.items() >= {"gamma": 0.9, "num_obstacles": 2, "warmup": 0, "epsilon": 0.05}.items()

    for mistake, said in [
        (["--fine-tune", "home", "--hidden-sizes", 8, 8], "does not fit"),
        (["--fine-tune", "home", "--save", "home", "--overwrite"], "another folder"),
        (["--load", "home", "--simulator", "argos", "--dry-run"], "--fine-tune home"),
    ]:
        code, _, errors = cli(*mistake)
        assert (code, said in errors) == (2, True)
    assert sorted(path.name for path in Path().iterdir()) == ["home", "tuned"]


def test_training_against_the_c_example_improves_on_held_out_episodes(tmp_path, ports, spawn):
    """The example seeds its episodes by the port. Typical success: near 0 at random, and 1 after training."""
    program, (held_out, *trained_on) = compile_c_example(tmp_path), ports

    def success_rate(**subject):
        simulator = spawn(program, held_out, 50)
        [row] = train(
            simulator="argos", port=held_out, eval_only=True, eval_episodes=50, device="cpu", **subject
        ).metrics
        said = simulator.communicate(timeout=PATIENCE)[0]
        assert (simulator.returncode, said.split()[:3]) == (0, [f"{50 * row['eval/success_rate']:.0f}", "of", "50"])
        return row["eval/success_rate"]

    for port in trained_on:
        spawn(program, port, 1_000_000)
    shorter = {"num_steps": 2500, "lr_decay_steps": 2500, "eval_episodes": 2}
    run = train(ROOT / "recipes" / "wheel-speeds.yaml", port=trained_on, device="cpu", **shorter).folder
    assert success_rate(load=run) >= success_rate(baseline="random") + 0.6


@pytest.mark.parametrize(
    ("flags", "code", "said"),
    [
        (["--trainer-timeout", 0.2], 1, "error: no word from the trainer at tcp://127.0.0.1:"),
        (["--max-num-robot-failures", 4], 2, "must be below num_robots"),
        (["--form", "khepera"], 2, "form"),
    ],
)
def test_serving_says_what_is_wrong(capsys, ports, flags, code, said):
    assert serving.main([str(word) for word in ("--port", ports[0], *flags)]) == code
    assert said in capsys.readouterr().err
