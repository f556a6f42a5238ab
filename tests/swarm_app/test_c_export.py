"""The C export, compiled with gcc and run against the trainer."""

import json
import re
import runpy
import subprocess
import sys
from dataclasses import astuple, replace
from pathlib import Path

import numpy as np
import pytest
import torch

from c_example import STRICT_GCC, require_gcc
from docs.pages import ROOT, blocks
from gsp_agents import Actor, ActorConfig, BuiltinEnvironment, Parts, Spec, Step
from gsp_agents.sensor_mask import masked_readings
from gsp_agents.simulators.kinds import own_actions
from gsp_agents.simulators.transport import step_from_tick
from swarm_app import train
from swarm_sim import SensorMask, Transport, TransportConfig

EXAMPLES = Path(__file__).parents[2] / "examples"
EXAMPLE = runpy.run_path(str(EXAMPLES / "c_robots.py"))
Team, drive = EXAMPLE["Team"], EXAMPLE["drive"]
SMALL = {"hidden_sizes": [16], "gsp_hidden_sizes": [16], "attention_embedding_size": 8, "meta_param_size": 4}
SMALL |= {"recurrent_hidden_size": 8, "recurrent_embedding_size": 8, "recurrent_num_layers": 2}
SMALL |= {"device": "cpu", "compile": False, "mem_size": 100}
GSP = {"gsp": True, "gsp_message": "drive", "observation_scaling": "transport", "gsp_min_max_action": 2}
GSP |= {"gsp_prediction_scale": 2}
TASK = {"action_repeat": 10, "max_ticks": 200, "num_obstacles": 4, "min_max_action": 0.3}
WORLDS = 3
TOLERANCE = 1e-3  # Robots that hear each other's predictions amplify rounding from step to step.


@pytest.fixture(autouse=True)
def _gcc():
    require_gcc()


def compiled(folder, name="policy"):
    return EXAMPLE["Policy"](Path(folder), name, "-O0")


def own(part, name):
    return runpy.run_path(str(EXAMPLES / "own_parts" / f"{part}.py"))[name]


def random_actor(settings, spec, parts=None):
    actor, generator = Actor(SMALL | settings, spec, parts or Parts()), torch.Generator().manual_seed(1)
    for name, weight in actor.policy.requires_grad_(False).named_parameters():
        weight.normal_(0, 0.02 if "bias" in name else 1.2 * weight.shape[-1] ** -0.5, generator=generator)
    return actor


def transport_actor(settings, task=TASK, parts=None):
    environment = BuiltinEnvironment(TransportConfig(**task), 1, continuous=ActorConfig(**settings).continuous)
    return random_actor(settings, environment.spec, parts)


def memories(team):
    """Each robot's memory and then its prediction, from the struct that the header declares."""
    sizes = {name: int(size) for name, size in re.findall(r"^    float (\w+)\[(\d+)\];", team.policy.header, re.M)}
    end = -sizes["scratch"]
    return np.array(team.states).view(np.float32)[:, end - sizes.get("memory", 0) - sizes.get("prediction", 0) : end]


def check_acts_as(actor, policy, task, *, failing=False):
    """Over two episodes in each world. The trainer reads masked readings, and the C raw ones."""
    config, continuous = TransportConfig(**task), not actor.spec.action_count
    simulator, twin = (
        Transport(config.model_copy(update=changes), WORLDS, continuous=continuous)
        for changes in ({}, {"prox_filter_angle_deg": 0})
    )
    trainer, teams = actor.team(WORLDS), [Team(policy, config.num_robots) for _ in range(WORLDS)]
    tick, raw, taken, failed = simulator.reset(0), twin.reset(0), [], False
    assert (tick.observation != raw.observation).any()
    for step in range(2 * (config.max_ticks // config.action_repeat + 1)):
        if failing and step == 8:
            for each in (simulator, twin):
                each.release(np.eye(WORLDS, config.num_robots, dtype=bool))
        actions = trainer(step_from_tick(np.arange(WORLDS), tick))
        for world, alive in enumerate(tick.alive):
            found = teams[world].act(raw.observation[world], alive, tick.robot_states[world])
            np.testing.assert_allclose(found[alive], actions[world, alive], atol=TOLERANCE)
            if tick.truncated[world]:
                teams[world] = Team(policy, config.num_robots)
            predictions = trainer.predictions[world] * actor.config.gsp_min_max_action
            if actor.config.message_bits == 8:
                predictions = np.round(predictions * 127) / 127
            expected = np.hstack([trainer.states[world], predictions])
            np.testing.assert_allclose(memories(teams[world])[alive], expected[alive], atol=TOLERANCE)
        tick, raw = simulator.step(actions), twin.step(actions)
        taken.append(actions)
        failed |= not tick.alive.all()
    assert len(np.unique(taken)) > 1
    assert failed == failing


@pytest.mark.parametrize(
    "settings",
    [
        {"learning_scheme": "DQN", "observation_scaling": "transport"},
        GSP | {"learning_scheme": "DDQN", "gsp_message": "proximity"},
        GSP | {"learning_scheme": "QMIX", "neighbors": True, "neighbor_hops": 2, "recurrent": True},
        GSP | {"learning_scheme": "DDPG", "broadcast": True, "attention": True, "gsp_message": "proximity"},
        GSP | {"learning_scheme": "TD3", "pooling": True, "recurrent": True},
        GSP | {"learning_scheme": "RDDPG", "neighbors": True, "gsp_target": "velocity"},
        GSP | {"learning_scheme": "SAC", "pooling": True, "broadcast": True, "global_knowledge": True},
        GSP | {"learning_scheme": "SAC", "continuous_actions": False, "pooling": True, "attention": True},
        GSP | {"learning_scheme": "IPPO", "use_lstm": True, "normalize_observations": True, "pooling": True},
        GSP | {"learning_scheme": "MAPPO", "use_lstm": True, "continuous_actions": True, "global_knowledge": True},
    ],
    ids=lambda settings: settings["learning_scheme"],
)
def test_c_export_picks_the_trainers_actions_over_whole_episodes_in_which_robots_fail(settings):
    actor = transport_actor(settings)
    actor.export_c("robot")
    check_acts_as(actor, compiled("robot"), TASK, failing=True)


@pytest.mark.parametrize(
    "settings",
    [
        {"gsp_message": "goal", "neighbors": True, "message_bits": 8, "dueling": True, "gsp_end_to_end": True},
        {"gsp_message": "none", "gsp_observation": True, "recurrent": True, "pooling": True},
        {"gsp_message": "none", "gsp_observation": True, "neighbors": True},
        {"gsp": False, "raw_messages": True, "gsp_message": "force", "broadcast": True, "pooling": True},
    ],
    ids=["bytes", "silent", "predictions alone", "raw"],
)
def test_c_export_covers_a_task_with_one_informed_robot_and_force_sensors(settings):
    task = TASK | {"informed_robots": 1, "force_sensor": True}
    actor = transport_actor(GSP | {"gsp_target": "goal", "gsp_min_max_action": 1} | settings, task)
    actor.export_c("robot")
    check_acts_as(actor, compiled("robot"), task)


@pytest.mark.parametrize(
    ("settings", "fits", "misfits"),
    [
        ({"pooling": True, "broadcast": True, "global_knowledge": True}, [2, 5], [7]),
        ({"pooling": True}, [3], [7]),
        ({"neighbors": True, "neighbor_hops": 2}, [2, 9], []),
        ({"global_knowledge": True}, [6], [5, 7]),
    ],
)
def test_c_export_serves_the_teams_that_its_policy_fits(settings, fits, misfits):
    settings = GSP | {"learning_scheme": "TD3"} | settings
    transport_actor(settings, TASK | {"num_robots": 6}).export_c("robot")
    policy = compiled("robot")
    for task in (TASK | {"num_robots": robots} for robots in fits):
        check_acts_as(transport_actor(settings, task), policy, task)
    for robots in misfits:
        with pytest.raises(ValueError, match=f"not for {robots} robots"):
            Team(policy, robots)


def test_c_export_takes_own_parts_and_a_polygons_mask():
    parts = Parts(
        observation=lambda readings: torch.cat([own("observation", "compass")(readings), 9 * readings[:, 7:]], dim=1),
        message=lambda readings: readings[:, 2:4].mean(dim=1).div(4).round(),
        predictor=own("predictor", "Convolution"),
        learner=own("learner", "Dueling"),
    )
    task = TASK | {"payload_shape": "prism", "num_robots": 8}
    actor = transport_actor({"gsp": True, "neighbors": True}, task, parts)
    actor.export_c("robot")
    check_acts_as(actor, compiled("robot"), task)


def test_c_export_drives_a_trained_policy_to_the_same_success_in_float_and_int8(cli):
    result = train(
        num_steps=60_000, eval_interval=60_000, eval_episodes=20, device="cpu", save="run", export_c="float"
    )
    success, earned = (result.metrics[-1][f"eval/{key}"] for key in ("success_rate", "return"))
    assert success >= 0.9
    without_torch = (
        "import runpy, sys; sys.modules['torch'] = None; runpy.run_path(sys.argv.pop(1), run_name='__main__')"
    )
    command = [sys.executable, "-c", without_torch, EXAMPLES / "c_robots.py", "float", "--episodes", "20"]
    assert json.loads(subprocess.check_output(command)) == {
        "success_rate": success,
        "return": pytest.approx(earned, 0.01),
    }

    assert cli("--load", "run", "--export-only", "--export-c", "int8", "--export-c-weights", "int8")[0] == 0
    successes, returns = drive(compiled("int8"), {}, 20)
    assert (successes.mean(), returns.mean()) == (pytest.approx(success, abs=0.051), pytest.approx(earned, rel=0.05))
    sizes = {}
    for folder in ("float", "int8"):
        options = ["-Os", "-ffreestanding", "-fno-stack-protector", "-c", f"{folder}/policy.c", "-o", "policy.o"]
        subprocess.run([*STRICT_GCC, *options], check=True)
        assert subprocess.check_output(["nm", "--undefined-only", "policy.o"]) == b""
        sizes[folder] = Path("policy.o").stat().st_size
    assert sizes["int8"] < sizes["float"] / 2


MASKED = Spec(observation_size=3, action_count=5, action_mask=True, action_start=-2)
BOXED = Spec(observation_size=5, action_low=(-3, 0.1), action_high=(4, 0.7))
WHOLE = Spec(observation_size=2, action_low=(-3, 5), action_high=(4, 900), integer_actions=True)
DIALS = Spec(
    observation_size=3, action_low=(-1, 5), action_high=(1, 8), integer_actions=True, choices=((-1, 3), (5, 4))
)
FLAT_DIALS = Spec(observation_size=3, action_count=12, choices=DIALS.choices)
KINDS = {"robots": 3, "kind_of": (0, 1, 0), "observation_size": 5}


@pytest.mark.parametrize(
    ("scheme", "spec"),
    [
        ("DQN", MASKED),
        ("TD3", WHOLE),
        ("MAPPO", DIALS),
        ("DDQN", FLAT_DIALS),
        (
            "QMIX",
            Spec(**KINDS, action_count=7, action_mask=True, kinds=(MASKED, Spec(observation_size=5, action_count=7))),
        ),
        ("SAC", Spec(**KINDS, action_low=(-1, -1), action_high=(1, 1), kinds=(WHOLE, BOXED))),
    ],
    ids=["mask", "integers", "choices", "flat choices", "discrete kinds", "continuous kinds"],
)
def test_c_export_gives_other_tasks_actions_in_their_own_units(scheme, spec):
    actor, rng, worlds = random_actor({"learning_scheme": scheme}, spec), np.random.default_rng(0), 40
    actor.export_c("robot")
    kinds = [spec.kinds[kind] for kind in spec.kind_of] or [spec]
    observation = rng.standard_normal((worlds, spec.robots, spec.observation_size), np.float32)
    allowed = (rng.random((worlds, spec.robots, spec.mask_size)) < 0.5) | (np.arange(spec.mask_size) == 1)
    for robot, kind in enumerate(kinds):
        observation[:, robot, kind.observation_size :] = 0
        allowed[:, robot] = (allowed[:, robot] | (not kind.action_mask)) & (
            np.arange(spec.mask_size) < (kind.action_count or 0)
        )
    step = Step.interruption(spec, np.arange(worlds))
    step = replace(step, observation=observation, action_mask=allowed if spec.action_mask else None)
    expected = own_actions(spec, actor.team(worlds)(step))

    for robot, kind in enumerate(kinds):
        policy = compiled("robot", f"policy_{spec.kind_of[robot]}" if spec.kinds else "policy")
        state = Team(policy, spec.robots).states[robot]
        found = np.zeros((worlds, policy.sizes["ACTION_SIZE"]), policy.action_type)
        for world, action in enumerate(found):
            assert policy.call(
                "act", state, observation[world, robot], *[allowed[world, robot]] * kind.action_mask, action
            )
        wanted = np.reshape(expected[robot], (worlds, -1)) + kind.action_start
        if spec is FLAT_DIALS:
            wanted = np.hstack(np.divmod(wanted, 4)) + np.array([-1, 5])
        np.testing.assert_allclose(found, wanted, atol=1e-5)
        assert len(np.unique(found)) > 2


def test_c_export_keeps_the_last_message_and_survives_bad_input():
    actor = transport_actor(GSP | {"learning_scheme": "RDDPG", "pooling": True, "broadcast": True})
    actor.export_c("robot")
    policy = compiled("robot")
    observation = Transport(TransportConfig(), 1).reset(0).observation[0, 1]
    message, bad = np.float32([0.5, -0.3]), np.where(np.arange(31) == 0, np.float32(np.nan), observation)

    def second_action(between):
        state, action = Team(policy, 4).states[1], np.zeros(2, np.float32)
        assert policy.call("hear", state, 2, message)
        assert policy.call("act", state, observation, action)
        between(state, action)
        assert policy.call("act", state, observation, action)
        return action.tolist()

    def mistakes(state, action):
        before = action.copy()
        assert not any(policy.call("hear", state, sender, message) for sender in (-1, 4, 2**30))
        assert not policy.call("hear", state, 2, np.float32([0, np.inf]))
        assert not policy.call("speak", state, bad, action)
        assert not policy.call("act", state, bad, action)
        assert not any(policy.call("reset", state, *numbers) for numbers in [(4, 4), (-1, 4), (0, 0), (0, 5)])
        assert (action == before).all()

    repeated = second_action(lambda state, _: policy.call("hear", state, 2, message))
    assert second_action(lambda *_: None) == second_action(mistakes) == repeated
    assert second_action(lambda state, _: policy.call("hear", state, 2, None)) != repeated


@pytest.mark.parametrize("sensors", [8, 24])
@pytest.mark.parametrize("changes", [{}, {"payload_shape": "wedge"}, *({"prox_filter_angle_deg": a} for a in (0, 75))])
def test_sensor_mask_in_torch_is_the_simulators_and_keeps_later_columns(sensors, changes):
    mask, rng = SensorMask.of(TransportConfig(**changes)), np.random.default_rng(0)
    raw = np.float32(10 ** rng.uniform(-2, 0, (2000, 7 + sensors + 2)))
    raw[:, 5] = rng.uniform(-180, 180, 2000)
    expected = raw.copy()
    expected[:, 7:-2] *= ~mask.hides(raw[:, :-2])
    for given in (raw, expected):
        np.testing.assert_array_equal(masked_readings(torch.tensor(given), *astuple(mask)[:3]), expected)


def contents(folder):
    return {path.name: path.read_bytes() for path in Path(folder).iterdir()}


def test_c_export_replaces_only_its_own_unedited_files(cli, copy_of_run):
    export = ["--load", copy_of_run("run"), "--export-only", "--export-c", "robot"]
    random_actor({}, Spec(observation_size=3, action_count=5, kinds=(MASKED,), kind_of=(0,))).export_c("robot")
    Path("robot/policy_7.c").write_text("mine")
    code, _, errors = cli(*export)
    assert (code, "--overwrite" in errors) == (2, True)
    assert cli(*export, "--overwrite")[0] == 0
    assert contents("robot").keys() == {"policy.c", "policy.h", "policy_7.c"}

    Path("robot/policy.c").write_text(Path("robot/policy.c").read_text() + "int mine;\n")
    before = contents("robot")
    code, _, errors = cli(*export, "--overwrite")
    assert (code, "policy.c is not as an export wrote it" in errors, contents("robot")) == (2, True, before)


def test_c_export_keeps_a_renamed_copy_and_the_header_of_an_edited_file():
    random_actor({}, Spec(observation_size=3, action_count=5, kinds=(MASKED,), kind_of=(0,))).export_c("robot")
    for end in "ch":
        Path(f"robot/policy_1.{end}").write_bytes(Path(f"robot/policy_0.{end}").read_bytes())
    Path("robot/policy_0.c").write_text(Path("robot/policy_0.c").read_text() + "int mine;\n")
    before = contents("robot")
    random_actor({}, MASKED).export_c("robot")
    assert contents("robot").keys() - before.keys() == {"policy.c", "policy.h"}
    assert contents("robot").items() >= before.items()


def test_c_example_refuses_a_scenario_with_other_readings_or_actions():
    transport_actor({}, {"force_sensor": True}).export_c("robot", task={"force_sensor": True, "max_ticks": 2})
    policy = compiled("robot")
    with pytest.raises(ValueError, match="takes 33 readings, and the scenario gives 31"):
        drive(policy, {"force_sensor": False}, 1)
    with pytest.raises(ValueError, match="has 9 actions, and the scenario has 25"):
        drive(policy, {"options_per_action": 5}, 1)


@pytest.mark.parametrize(("settings", "function"), [(GSP, "policy_speak"), ({"gsp": False}, "policy_act")])
def test_c_example_stops_when_the_policy_gives_no_result(settings, function):
    transport_actor(settings).export_c("robot")
    tick = Transport(TransportConfig(), 1).reset(0)
    tick.observation[0, 2, 0] = np.nan
    with pytest.raises(ValueError, match=f"{function} returned false"):
        Team(compiled("robot"), 4).act(tick.observation[0], tick.alive[0], tick.robot_states[0])


def test_c_export_fits_the_guides_firmware(copy_of_run):
    train(load=copy_of_run("run"), export_only=True, export_c=".")
    Path("firmware.c").write_text(dict(blocks(ROOT / "docs/swarm/guides/c-export.md"))["c"])
    built = subprocess.run([*STRICT_GCC, "-O2", "-c", "firmware.c", "policy.c"], capture_output=True, check=False)
    assert (built.returncode, built.stderr) == (0, b"")


def test_c_export_refuses_a_part_before_training(cli, quick):
    Path("mine.py").write_text("def loudest(readings):\n    return readings.sort().values[:, -1]\n")
    code, _, errors = cli(*quick, "--custom-message", "mine.py:loudest", "--save", "run", "--export-c", "robot")
    assert (code, "export_c: This policy cannot be written in C: loudest uses aten.sort" in errors) == (2, True)
    assert not {"run", "robot"} & {path.name for path in Path().iterdir()}


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--export-c-weights", "int8"], "without export_c"),
        (["--seeds", 1, "--export-c", "robot"], "export_c is for one run"),
        (["--export-c", "/dev/null/robot"], "export_c"),
    ],
)
def test_c_export_refuses_flags_that_cannot_work(cli, flags, message):
    code, _, errors = cli(*flags, "--dry-run")
    assert (code, message in errors) == (2, True)


@pytest.mark.parametrize(
    ("spec", "message"),
    [
        (replace(WHOLE, action_high=(4, 2**30)), "integer actions go beyond"),
        (replace(BOXED, observation_size=31, transport=True), "no sensor_mask"),
    ],
)
def test_c_export_refuses_a_spec_that_it_would_get_wrong(spec, message):
    with pytest.raises(ValueError, match=message):
        random_actor({"learning_scheme": "TD3"}, spec).export_c("robot")
    assert not Path("robot").exists()


def test_c_export_keeps_users_text_as_text():
    def predictor(steps, heard, outputs):
        module = torch.nn.Sequential(torch.nn.Flatten())
        module.add_module("é */ $@", torch.nn.Linear(steps * heard, outputs))
        return module

    def message(readings):
        return readings[:, 2].sin()

    message.__code__ = message.__code__.replace(co_qualname="*/ int x\n")
    task = {"note": "*/ #error /* ??/\n $ @ é \\", "action_repeat": "1\n#error", "x": "#define POLICY_ROBOTS 9"}
    transport_actor({"gsp": True}, parts=Parts(message=message, predictor=predictor)).export_c("robot", task=task)
    policy = compiled("robot")
    assert (policy.task, policy.sizes["ROBOTS"]) == (task, 4)
