"""The examples, copied out of the repository and named in the config."""

import json
import shutil
from pathlib import Path

import numpy as np
import onnxruntime
import pytest
import torch

from gsp_agents import Actor, Parts
from runkit import Checkpoints, read_metrics
from swarm_app import train
from swarm_app.user_code import named_callable

from .test_runs import ROOT, outcome

PARTS = {
    "reward": "reward.py:progress",
    "observation": "observation.py:compass",
    "message": "target.py:own_speed",
    "target": "target.py:payload_speed",
    "predictor": "predictor.py:Convolution",
    "learner": "learner.py:Dueling",
}
ALL = [word for part, name in PARTS.items() for word in (f"--custom-{part}", f"mine/{name}")]
TASK = ["--simulator", "pettingzoo:mine/task.py:Rendezvous"]
LEARNING = "--lr 3e-3 --gamma 0.9 --warmup 200 --eps-dec 0.005 --replace-target-counter 50 --learn-every 4".split()  # noqa: SIM905
CONSTANT = ["--lr-decay-steps", "none"]


@pytest.fixture(autouse=True)
def mine(in_scratch_folder, monkeypatch):
    monkeypatch.syspath_prepend("nowhere")  # Restores sys.path afterwards.
    shutil.copytree(ROOT / "examples" / "own_parts", "mine")


def actor_file(run):
    return Checkpoints(run).read(Checkpoints(run).steps()[-1])[0] / "actor.safetensors"


def own(*names):
    return Parts(**{name: named_callable(name, f"mine/{PARTS[name]}") for name in names})


def test_own_reward_is_learned_from_and_the_tasks_is_reported(cli, quick):
    idle = [
        *quick,
        "--warmup",
        10_000,
        "--n-step",
        1,
        "--no-gsp",
        "--observation-scaling",
        "none",
        "--reward-scale",
        1,
    ]
    cli(*idle, "--save", "plain")
    weight = ["--custom-arguments", '{"reward": {"weight": 5000}}']
    assert cli(*idle, "--custom-reward", "mine/reward.py:progress", *weight, "--save", "own")[0] == 0
    assert outcome("own")[0] == outcome("plain")[0]
    plain = Actor.load(actor_file("plain"))._experience.buffer.sample(500)
    ours = Actor.load(actor_file("own"), parts=own("reward"))._experience.buffer.sample(500)
    gained = plain.observation[:, 6] - plain.next_observation[:, 6]
    assert np.abs(gained).max() > 0.005
    np.testing.assert_allclose(ours.reward, plain.reward + 5000 * gained, atol=1e-3)


def test_own_parts_together_resume_exactly_and_export(cli, quick):
    flags = [*quick, *ALL, "--neighbors", "--gsp-horizon", 2, "--message-loss", 0.2, "--message-delay", 1]
    assert cli(*flags, "--save", "unbroken", "--export-onnx", "policy")[0] == 0
    cli(*flags, "--save", "broken", "--num-steps", 200)
    assert cli("--load", "broken", "--num-steps", 400)[0] == 0
    np.testing.assert_equal(outcome("broken"), outcome("unbroken"))

    with pytest.raises(ValueError, match="Pass them again: reward, observation, message, target, predictor, learner"):
        Actor.load(actor_file("broken"))
    policy = Actor.load(actor_file("broken"), parts=own(*PARTS)).policy
    assert policy.head.layers[0].in_features == 4 + 1
    given = {"observation": 10 * torch.randn(50, 31), "heard": torch.randn(50, 6), "state": torch.randn(50, 30)}
    expected = policy(given["observation"], given["heard"], None, given["state"])
    feed = {name: tensor.numpy() for name, tensor in given.items()}
    action, prediction, _ = onnxruntime.InferenceSession("policy/policy.onnx").run(None, feed)
    np.testing.assert_array_equal(action, expected.action)
    np.testing.assert_allclose(prediction, expected.prediction.detach()[:, 0], atol=1e-5)
    (message,) = onnxruntime.InferenceSession("policy/message.onnx").run(None, {"observation": feed["observation"]})
    np.testing.assert_allclose(message, feed["observation"][:, 2:4].sum(axis=1) / 20, atol=1e-6)


def test_own_predictor_and_learner_learn_in_a_task_of_ones_own(cli):
    Path("spread.py").write_text(
        "def offset(readings): return readings[:, 0]\n"
        "def farthest_right(step): return -step.observation[..., 0].min(axis=1)\n"
    )
    gsp = ["--gsp", "--custom-message", "spread:offset", "--custom-target", "spread.py:farthest_right"]
    gsp += ["--gsp-learning-frequency", 1, "--gsp-prediction-scale", 1, "--gsp-batch-size", 64]
    code, _, _ = cli(
        *TASK, *LEARNING, *gsp, *ALL[-4:], "--num-worlds", 4, "--num-steps", 1600, *CONSTANT, "--save", "run"
    )
    assert code == 0
    at_random = json.loads(cli(*TASK, "--eval-only", "--baseline", "random")[1])
    last = read_metrics("run")[-1]
    assert at_random["eval/success_rate"] < 0.3 < 0.9 < last["eval/success_rate"]
    assert last["gsp/r2"] > 0.6


def test_callbacks_add_a_curve_and_end_the_run(cli):
    callbacks = ["--callbacks", "mine/callbacks.py:weights", "mine/callbacks.py:good_enough"]
    schedule = ["--num-steps", 50_000, "--log-interval", 250, "--eval-interval", 500, "--eval-episodes", 20]
    assert cli(*TASK, *LEARNING, *callbacks, *schedule, "--save", "run")[0] == 0
    *earlier, last = rows = read_metrics("run")[1:]
    assert len({row["policy/weight_norm"] for row in rows}) == len(rows)
    assert all(row.get("eval/success_rate", 0) < 0.95 for row in earlier)
    assert last["eval/success_rate"] >= 0.95
    assert Checkpoints("run").steps()[-1] == last["step"] < 50_000


def test_callback_that_ends_a_run_between_evaluations_gets_one(cli, quick):
    Path("soon.py").write_text("def now(actor, metrics, folder): return (folder / 'config.yaml').is_file()")
    assert cli(*quick, "--callbacks", "soon.py:now", "--save", "run")[0] == 0
    assert Checkpoints("run").steps() == [100]
    assert "eval/return" in read_metrics("run")[-1]


def test_public_pettingzoo_task_is_learned():
    recipe, scoring = ROOT / "recipes/pursuit.yaml", {"eval_only": True, "eval_episodes": 40, "eval_seed": 7}
    quicker = {"num_steps": 3000, "lr_decay_steps": 3000, "warmup": 400, "eps_dec": 1e-3, "lr": 2e-3}
    run = train(recipe, **quicker, eval_episodes=1, device="cpu").folder
    (trained,), (at_random,) = train(load=run, **scoring).metrics, train(recipe, baseline="random", **scoring).metrics
    assert trained["eval/return"] > at_random["eval/return"] + 1.5


@pytest.mark.parametrize(
    ("flag", "source", "code", "said"),
    [
        ("--custom-reward", "def parts(observation, action, step): ...", 2, "did you mean parts?"),
        ("--custom-reward", "def part(step): ...", 2, "cannot be called with (observation, action, step)"),
        ("--custom-reward", "import no_such_library", 2, "custom_reward: cannot import bad.py: ModuleNotFoundError"),
        ("--custom-reward", "def part(o, a, step): return step.reward[:, 0]", 1, "Your reward gave the shape (4,)"),
        ("--custom-reward", "def part(o, a, step): return step.reward * float('nan')", 1, "Your reward gave NaN"),
        ("--custom-observation", "def part(x): return x.numpy()", 2, "Your observation should give a float32 tensor"),
        ("--custom-observation", "def part(x): return x / x", 1, "Your observation gave NaN"),
        ("--custom-message", "def part(x): return x[None]", 2, "Your message should give a float32 tensor [robots]"),
        ("--custom-target", "def part(step): return step.payload", 2, "Your target gave the shape (4, 3)"),
        ("--custom-target", "def part(step): return step.label * float('nan')", 1, "Your target gave NaN"),
        ("--custom-predictor", "import torch\npart = lambda s, h, o: torch.nn.Linear(h, o)", 2, "shape (3, 5, 1)"),
        ("--custom-learner", "def part(config, inputs, spec, device): ...", 2, "should be a gsp_agents.Learner"),
        ("--callbacks", "def part(): ...", 2, "cannot be called with (actor, metrics, folder)"),
    ],
)
def test_faulty_part_is_named(cli, quick, flag, source, code, said):
    Path("bad.py").write_text(source)
    exit_code, _, errors = cli(*quick, flag, "bad.py:part", "--save", "run")
    assert (exit_code, said in errors) == (code, True), errors
    assert code == 1 or not Path("run").exists()
