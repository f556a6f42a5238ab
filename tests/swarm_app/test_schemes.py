"""IPPO, MAPPO, SAC and QMIX through the command line."""

import json
import re

import numpy as np
import pytest

from coppelia_server import StandIn, transport_model
from runkit import Checkpoints, UsageError, read_metrics
from swarm_app import train

from .test_argos import meanwhile, saved_actor, skip  # noqa: F401
from .test_defaults import composed
from .test_runs import outcome

PPO = {"rollout_length": 7, "ppo_epochs": 1}
REPLAY = {"warmup": 16, "learn_every": 4, "mem_size": 500}
LEARNERS = {
    "IPPO": {"learning_scheme": "IPPO", "continuous_actions": True, **PPO},
    "MAPPO": {"learning_scheme": "MAPPO", "use_lstm": True, "sequence_length": 3, **PPO},
    "SAC": {"learning_scheme": "SAC", **REPLAY},
    "QMIX": {"learning_scheme": "QMIX", "eps_dec": 0.05, **REPLAY},
}
SMALL = {"hidden_sizes": [8, 8], "batch_size": 32, "eval_episodes": 2, "device": "cpu"}
TRANSPORT = SMALL | {"num_worlds": 4, "max_ticks": 100, "gsp_batch_size": 8, "compile": False}
TRANSPORT |= {"lr_decay_steps": 1000, "log_interval": 40, "eval_interval": 40}


def flags(settings):
    words = []
    for key, value in settings.items():
        flag = ("--no-" if value is False else "--") + key.replace("_", "-")
        words += [flag, *([] if isinstance(value, bool) else value if isinstance(value, list) else [value])]
    return words


@pytest.mark.parametrize(
    ("learner", "hearing"),
    [
        ("IPPO", {}),
        ("MAPPO", {"broadcast": True, "num_robots": [2, 5]}),
        ("SAC", {"gsp": False, "global_knowledge": True}),
        ("QMIX", {"neighbors": True, "global_knowledge": True, "num_robots": [3, 4], "mixer_size": 256}),
    ],
)
def test_scheme_resumes_exactly_and_carries_over_to_other_teams(cli, learner, hearing):
    settings = TRANSPORT | LEARNERS[learner] | hearing
    if not settings.get("gsp", True):
        del settings["gsp_batch_size"]
    whole = train(**settings, num_steps=80, save="whole")
    assert cli(*flags(settings), "--num-steps", 40, "--save", "halves")[0] == 0
    assert cli("--load", "halves", "--num-steps", 80)[0] == 0
    np.testing.assert_equal(outcome("halves"), outcome("whole"))
    assert "train/value_loss" in whole.metrics[-1]

    number, unit = re.search(r"of ([\d.,]+) ([kM])B", whole.plan["Disk"]).groups()
    taken = sum(file.stat().st_size for file in Checkpoints("whole").read(80)[0].iterdir())
    assert taken <= float(number.replace(",", "")) * {"k": 1e3, "M": 1e6}[unit]

    scores = json.loads(cli("--load", "whole", "--eval-only", "--num-robots", 7)[1])
    code, _, log = cli("--fine-tune", "whole", "--num-robots", 7, "--num-steps", 40, "--save", "tuned")
    before, after = read_metrics("tuned")
    assert (code, before["eval/return"]) == (0, scores["eval/return"])
    assert re.findall("no effect .*: (.*)", log) == ["eps_dec"] * (learner == "QMIX")
    assert after["train/updates"]


def test_scheme_by_default_fits_any_number_of_robots_unless_it_does_not_pool(cli, copy_of_run):
    copy_of_run("pooled", "--num-steps", 100)
    for robots in (2, 9):
        assert cli("--load", "pooled", "--eval-only", "--num-robots", robots)[0] == 0
    train(**TRANSPORT, pooling=False, num_steps=8, save="published")
    code, _, errors = cli("--load", "published", "--eval-only", "--num-robots", 6)
    assert (code, "does not fit" in errors, "trained with 4 robot(s)" in errors) == (2, True, True)


@pytest.mark.parametrize("learner", LEARNERS)
def test_scheme_trains_at_argos_ports_of_different_paces_though_one_dies(cli, ports, meanwhile, skip, caplog, learner):  # noqa: F811
    def script(counter):
        fast, slow, dying = (counter(port, name) for name, port in enumerate(ports))
        dying.play(4)
        while True:
            fast.play(3)
            slow.play(1)
            if "Going on without it" not in caplog.text:
                skip(3)

    meanwhile(script)
    settings = SMALL | LEARNERS[learner] | {"simulator": "argos", "port": ports, "simulator_timeout": 20}
    code, _, errors = cli(*flags(settings), "--num-steps", 150, "--eval-interval", 75, "--save", "run")
    assert (code, f"saved, but it lost the simulator at tcp://127.0.0.1:{ports[2]}" in errors) == (1, True), errors
    rows = [row for row in read_metrics("run") if "eval/return" in row]
    assert [(row["eval/episodes"], row["eval/return"]) for row in rows] == [(2, -9)] * 2
    assert saved_actor().updates > rows[0]["train/updates"] > 0


@pytest.mark.parametrize("learner", LEARNERS)
def test_scheme_trains_and_resumes_in_coppeliasim(cli, learner):
    settings = SMALL | LEARNERS[learner] | {"simulator": "coppeliasim", "action_repeat": 1, "max_ticks": 5}
    with StandIn(transport_model()) as server:
        settings |= {"port": server.port, "eval_episodes": 1, "gsp_learning_frequency": 1, "compile": False}
        assert cli(*flags(settings), "--num-steps", 12, "--save", "run")[0] == 0
        assert cli("--load", "run", "--num-steps", 26)[0] == 0
    assert {"train/value_loss", "train/predictor_loss", "eval/return"} <= read_metrics("run")[-1].keys()


@pytest.mark.parametrize(
    ("scheme", "settings", "said"),
    [
        ("TD3", {"continuous_actions": False}, "always continuous"),
        ("QMIX", {"continuous_actions": True}, "always discrete"),
        ("SAC", {"use_lstm": True}, "only under IPPO or MAPPO"),
        ("SAC", {"noise": 0.5}, "samples its actions"),
        ("SAC", {"options_per_action": 5}, "actions are continuous"),
        ("IPPO", {"min_max_action": 0.5}, "actions are discrete"),
        ("IPPO", {"warmup": 5}, "has no replay"),
        ("IPPO", {"tau": 0.5}, "no target networks"),
        ("IPPO", {"sequence_length": 4}, "without RDDPG or use_lstm"),
        ("MAPPO", {"sequence_length": 9, "use_lstm": True, "rollout_length": 8}, "beyond rollout_length"),
        ("MAPPO", {"mixer_size": 8}, "only under QMIX"),
        ("QMIX", {"target_entropy": 1}, "only under SAC"),
        ("QMIX", {"rollout_length": 8}, "learns from replay"),
    ],
)
def test_scheme_refuses_a_setting_that_it_would_ignore(scheme, settings, said):
    with pytest.raises(UsageError, match=f"{next(iter(settings))} has no effect .*{said}"):
        composed(learning_scheme=scheme, **settings)


def test_scheme_refuses_a_first_temperature_for_a_trained_one():
    train(**TRANSPORT, **LEARNERS["SAC"], num_steps=8, initial_temperature=0.5, save="run")
    assert composed(fine_tune="run").initial_temperature == 0.5
    with pytest.raises(UsageError, match="initial_temperature has no effect with fine_tune"):
        composed(fine_tune="run", initial_temperature=0.7)


@pytest.mark.parametrize("scheme", ["MAPPO", "SAC"])
@pytest.mark.parametrize(("task", "actions"), [("CartPole-v1", "discrete"), ("Pendulum-v1", "continuous")])
def test_scheme_takes_the_actions_that_a_task_has(scheme, task, actions):
    settings = {"simulator": task, "learning_scheme": scheme, "dry_run": True}
    assert train(**settings).plan["Task"].endswith(f"{actions} actions")
    with pytest.raises(UsageError, match=f"continuous_actions: this task has only {actions} actions"):
        train(**settings, continuous_actions=actions == "discrete")


def test_scheme_is_described_by_the_plan():
    settings = {"use_lstm": True, "num_worlds": 8, "rollout_length": 20, "num_steps": 9000, "hidden_sizes": [8, 4]}
    plan = train(learning_scheme="MAPPO", global_knowledge=True, dry_run=True, **settings).plan
    assert plan["Learner"] == "MAPPO, layers of 8 and 4, with an LSTM"
    assert plan["Training"] == "9,000 steps in 8 world(s), an update every 160"
    assert plan["Prediction"].endswith("all robots, pooled, with pooled global knowledge")
    assert "epsilon" not in plan["Schedule"]
