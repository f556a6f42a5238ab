"""Config files with GSP-RL's keys."""

import json
from pathlib import Path

import pytest

from runkit import Layer, read_config
from swarm_app.layering import compose

SHARED = {
    "LEARNING_SCHEME": "DQN",
    "OPTIONS_PER_ACTION": 3,
    "MIN_MAX_ACTION": 1.0,
    "GSP": True,
    "RECURRENT": False,
    "ATTENTION": False,
    "GSP_INPUT_SIZE": 4,
    "GSP_OUTPUT_SIZE": 1,
    "GSP_LOOK_BACK": 2,
    "GSP_BATCH_SIZE": 8,
    "LR": "3e-05",
    "BATCH_SIZE": 8,
    "WARMUP": 10,
}
HOST = SHARED | {
    "TEST": False,
    "MODEL_NUM": 40,
    "EXP_NAME": "trial",
    "ARGOS_FILE_NAME": "arena.argos",
    "NUM_EPISODES": 2,
    "NUM_ROBOTS": 3,
    "USE_GATE": 0,
    "GATE_CURRICULUM": 1,
    "CHANCE_FAILURE": 0.5,
    "USE_PRISMS": 0,
    "RANDOM_OBJECTS": 0,
    "PORT": 50123,
    "NEIGHBORS": True,
}
GYM = SHARED | {"N_GAMES": 3, "INPUT_SIZE": 4, "OUTPUT_SIZE": 2}
SHORT = ("--max-ticks", 20, "--eval-episodes", 1, "--device", "cpu")


def written(keys, **changes):
    file = Path("config.yml")
    file.write_text("".join(f"{key}: {value}\n" for key, value in (keys | changes).items()))
    return file


def composed(keys, **flags):
    return compose(written(keys), Layer(flags, "command line"))


def named_as_idle(err):
    (warning,) = [line for line in err.splitlines() if line.startswith("warning") and "no effect" in line]
    return set(warning.partition("no effect here: ")[2].split(", "))


def test_gsp_rl_host_file_trains_and_names_its_idle_keys_once(cli):
    code, _, err = cli("--config", written(HOST), "--save", "run", *SHORT)
    assert code == 0
    assert named_as_idle(err) == {
        *("GSP_INPUT_SIZE", "GSP_OUTPUT_SIZE", "GSP_LOOK_BACK", "MODEL_NUM", "EXP_NAME", "ARGOS_FILE_NAME"),
        *("GATE_CURRICULUM", "USE_PRISMS", "RANDOM_OBJECTS", "PORT"),
    }
    stored = read_config("run/config.yaml").values
    kept = {"learning_scheme": "DQN", "num_robots": 3, "num_episodes": 2, "lr": 3e-5, "gsp": True, "neighbors": True}
    assert {key: stored[key] for key in kept} == kept

    assert cli("--config", written(HOST, NUM_EPISODES=3), "--load", "run")[0] == 0
    assert read_config("run/config.yaml").values["num_episodes"] == 3


def test_gsp_rl_test_file_evaluates_a_run_in_its_own_scenario(cli):
    assert cli("--config", written(HOST, USE_GATE=1), "--save", "run", *SHORT)[0] == 0
    file = written(HOST, TEST=True, NUM_EPISODES=5)
    code, out, err = cli("--config", file, "--load", "run")
    assert code == 0
    assert "5 held-out starts" in err
    assert "a gate" not in err
    assert "eval/success_rate" in json.loads(out)


def test_gsp_rl_example_file_trains_without_its_made_up_predictor(cli):
    code, _, err = cli("--config", written(GYM, ATTENTION=True), "--save", "run", "--eval-episodes", 1)
    assert code == 0
    assert {"GSP", "ATTENTION", "GSP_BATCH_SIZE", "MIN_MAX_ACTION"} <= named_as_idle(err)
    assert not {"N_GAMES", "INPUT_SIZE", "LR"} & named_as_idle(err)
    stored = read_config("run/config.yaml").values
    assert (stored["simulator"], stored["num_episodes"], stored["gsp"]) == ("CartPole-v1", 3, False)


@pytest.mark.parametrize(
    ("inputs", "outputs", "flags", "task"),
    [(8, 4, {}, "LunarLander-v3"), (3, 1, {}, "Pendulum-v1"), (4, 2, {"simulator": "Acrobot-v1"}, "Acrobot-v1")],
)
def test_gsp_rl_sizes_choose_the_task_unless_it_is_named(inputs, outputs, flags, task):
    assert composed(GYM | {"INPUT_SIZE": inputs, "OUTPUT_SIZE": outputs}, **flags).simulator == task


def test_gsp_rl_flags_decide_which_keys_count():
    off = HOST | {"GSP": False}
    assert not composed(off).neighbors
    assert composed(off, gsp=True).neighbors
    assert composed(HOST, use_gate=True).gate_curriculum == 1
    assert composed(GYM, num_steps=50).length == (50, "step")


def test_gsp_rl_prism_keys_choose_the_payload():
    keys = [{"TEST_PRISM": 1}, {"USE_PRISMS": 1}, {"USE_PRISMS": 1, "TEST_PRISM": 1}, {"RANDOM_OBJECTS": 1}]
    assert [composed(HOST | each).payload_shape for each in keys] == ["disc", "prism", "wedge", "random"]


def test_gsp_rl_attention_wins_over_recurrent():
    config = composed(HOST | {"RECURRENT": True, "ATTENTION": True})
    assert (config.recurrent, config.attention) == (False, True)


@pytest.mark.parametrize("name", ["argos", "ARGoS"])
def test_gsp_rl_argos_takes_the_port_and_any_payload(cli, name):
    code, out, err = cli("--config", written(HOST, USE_PRISMS=1), "--simulator", name, "--dry-run")
    assert code == 0
    assert ":50123" in out
    assert {"USE_PRISMS", "CHANCE_FAILURE"} <= named_as_idle(err)
    assert "PORT" not in named_as_idle(err)


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        (HOST | {"USE_PRISMS": 1, "SIMULATOR": "coppeliasim"}, "USE_PRISMS: the simulator coppeliasim has no prisms"),
        (GYM | {"TEST_PRISM": True, "RANDOM_OBJECTS": 2}, "config.yml: TEST_PRISM, RANDOM_OBJECTS:"),
        (HOST | {"GSP_OUTPUT_SIZE": 3}, "config.yml: GSP_OUTPUT_SIZE:"),
        (HOST | {"TEST": True}, "config.yml: TEST evaluates a trained policy: name a run folder with --load"),
        (HOST | {"TEST": "perhaps"}, "config.yml: test: should be a valid boolean"),
        (HOST | {"NUM_ROBOT": 4}, "config.yml: num_robot: unknown key; did you mean num_robots"),
        (GYM | {"INPUT_SIZE": 6}, "config.yml: INPUT_SIZE and OUTPUT_SIZE fit none of"),
        (GYM | {"N_GAMES": 0}, "config.yml: n_games: should be greater than 0"),
    ],
)
def test_gsp_rl_refusals_name_the_key(cli, keys, message):
    code, _, err = cli("--config", written(keys), "--save", "run")
    assert code == 2
    assert message in err
    assert not Path("run").exists()


def test_gsp_rl_leniency_stops_at_its_own_files(cli):
    code, _, err = cli("--config", written({"simulator": "CartPole-v1", "gsp": True}), "--dry-run")
    assert code == 2
    assert "gsp: this needs the transport task" in err
