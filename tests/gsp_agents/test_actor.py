import json
from dataclasses import replace

import numpy as np
import pytest
import torch
from safetensors import safe_open
from safetensors.numpy import load_file, save_file

from gsp_agents import Actor, ActorConfig, Spec, StepError, evaluate, storage

SCHEMES = ["DQN", "DDQN", "DDPG", "TD3", "RDDPG"]
PREDICTORS = {"none": {}} | {
    f"{kind}-{training}": {"gsp": True, "gsp_message": "drive", "gsp_training": training, **flags}
    for kind, flags in {"mlp": {}, "lstm": {"recurrent": True}, "attention": {"attention": True}}.items()
    for training in ("regression", "ddpg")
}
DISCRETE = Spec(observation_size=4, action_count=2)
CONTINUOUS = Spec(observation_size=4, action_low=(0.0,), action_high=(3.0,))


def saved(actor, path):
    actor.save(path)
    with safe_open(path, "numpy") as file:
        return json.loads(file.metadata()["gsp_agents"]), load_file(path)


@pytest.mark.parametrize("predictor", PREDICTORS)
@pytest.mark.parametrize("scheme", SCHEMES)
def test_actor_trains_every_weight_and_resumes_exactly(swarm, tmp_path, scheme, predictor):
    settings = {"learning_scheme": scheme, "n_step": 3, "priority_exponent": 0.6, "replace_target_counter": 5}
    settings |= {"weight_decay": 0, "neighbors": True, **PREDICTORS[predictor]}
    unbroken, resumed = swarm(**settings), swarm(**settings)
    _, initial = saved(unbroken.actor, tmp_path / "initial")
    unbroken.run(54)
    unbroken.actor.save(tmp_path / "actor")
    unbroken.save(tmp_path / "loop")
    resumed.restore(tmp_path / "loop")
    resumed.actor.restore(tmp_path / "actor")
    for loop in (unbroken, resumed):
        loop.run(90)

    final = saved(unbroken.actor, tmp_path / "unbroken")
    np.testing.assert_equal(saved(resumed.actor, tmp_path / "resumed"), final)
    metrics = unbroken.take_metrics()
    assert resumed.take_metrics() == metrics
    assert ("train/predictor_loss" in metrics) == (predictor != "none")
    assert not [key for key in initial if key.startswith("trained/") and np.array_equal(initial[key], final[1][key])]


def test_actor_survives_five_round_trips(swarm, tmp_path):
    loop = swarm(gsp=True, attention=True, n_step=2, eps_dec=3e-3)
    loop.run(60)
    actor, first = loop.actor, saved(loop.actor, tmp_path / "first")
    for _ in range(5):
        actor.save(tmp_path / "again")
        actor = Actor.load(tmp_path / "again", device="cpu")
    assert (actor.config, actor.spec) == (loop.actor.config, loop.actor.spec)
    assert actor.epsilon == loop.actor.epsilon == pytest.approx(1 - 3e-3 * actor.updates)
    assert actor.updates > 0
    np.testing.assert_equal(saved(actor, tmp_path / "last"), first)


@pytest.mark.gpu
@pytest.mark.parametrize("scheme", SCHEMES)
@pytest.mark.parametrize(("source", "target"), [("cuda", "cpu"), ("cpu", "cuda")])
def test_actor_moves_between_devices(swarm, tmp_path, scheme, source, target):
    loop = swarm(learning_scheme=scheme, gsp=True, recurrent=True, device=source)
    loop.run(60)
    _, before = saved(loop.actor, tmp_path / "actor")
    moved = Actor.load(tmp_path / "actor", device=target)
    np.testing.assert_equal(saved(moved, tmp_path / "moved")[1], before)
    assert moved.learn()["value_loss"].device.type == target


def test_actor_saved_on_a_gpu_loads_on_a_cpu(small, tmp_path):
    Actor(small, DISCRETE).save(tmp_path / "actor")
    header, groups = storage.read(tmp_path / "actor", "actor")
    header["config"]["device"] = "cuda:7"
    storage.write(tmp_path / "actor", "actor", header, groups)
    assert Actor.load(tmp_path / "actor", device="cpu").device.type == "cpu"


def test_actor_policy_carries_over_to_more_robots(swarm, transport, tmp_path):
    loop = swarm(gsp=True, neighbors=True)
    loop.run(60)
    _, trained = saved(loop.actor, tmp_path / "actor")
    larger = Actor(loop.actor.config, transport(num_robots=8).spec)
    larger.restore_policy(tmp_path / "actor")
    _, taken = saved(larger, tmp_path / "larger")
    assert all(np.array_equal(taken[key], trained[key]) for key in trained if key.startswith("policy/"))
    assert evaluate(larger.team(), transport(num_robots=8)).steps.tolist() == [12] * 3


def test_actor_refuses_files_that_do_not_fit(small, tmp_path):
    actor, path = Actor(small, DISCRETE), tmp_path / "actor"
    header, arrays = saved(actor, path)
    with pytest.raises(ValueError, match="does not fit these settings"):
        Actor(small | {"hidden_sizes": [4]}, DISCRETE).restore(path)
    save_file(arrays, path, {"gsp_agents": json.dumps(header | {"format_version": 3})})
    with pytest.raises(ValueError, match="format 3, newer"):
        Actor.load(path)
    path.write_bytes(path.read_bytes()[:-9])
    with pytest.raises(ValueError, match="damaged"):
        Actor.load(path)
    save_file(arrays, path)
    with pytest.raises(ValueError, match="not a saved actor"):
        Actor.load(path)


def test_actor_is_unchanged_by_a_restore_that_fails(swarm, tmp_path):
    settings = {"learning_scheme": "RDDPG", "gsp": True, "gsp_training": "ddpg"}
    other, actor = swarm(**settings, gamma=0.5), swarm(**settings).actor
    other.run(30)
    other.actor.save(tmp_path / "other")
    before = saved(actor, tmp_path / "before")
    with pytest.raises(
        ValueError, match=r"other does not fit .* gamma"
    ):  # Only the second of the two buffers depends on it.
        actor.restore(tmp_path / "other")
    np.testing.assert_equal(saved(actor, tmp_path / "after"), before)


@pytest.mark.parametrize(
    ("change", "said"),
    [
        ({"observation": np.zeros((3, 31))}, r"observation has the shape \(3, 31\), not \(3, 4, 31\)"),
        ({"reward": np.zeros(3)}, "reward has the shape"),
        ({"observation": np.full((3, 4, 31), np.nan)}, "observation is NaN"),
        ({"reward": np.full((3, 4), np.inf)}, "reward is NaN or infinite"),
        ({"world_ids": np.array([0, 1, 3])}, "made for 3 world"),
    ],
)
def test_actor_refuses_a_step_it_cannot_use(small, transport, change, said):
    environment = transport()
    environment.reset(0)
    actor, step = Actor(small, environment.spec), replace(environment.receive(), **change)
    for policy in (actor.act, actor.team()):
        with pytest.raises(StepError, match=said):
            policy(step)


def test_actor_takes_anything_in_an_interrupted_row(small, transport):
    environment = transport()
    environment.reset(0)
    step = environment.receive()
    step.observation[1], step.interrupted[1] = np.nan, True
    assert Actor(small | {"gsp": True}, environment.spec).act(step).shape == (3, 4)


def test_actor_team_too_small_for_an_evaluation_says_what_to_do(small, transport):
    with pytest.raises(ValueError, match=r"use team\(5\)"):
        evaluate(Actor(small, transport().spec).team(), transport(worlds=5))


def test_actor_reads_a_config_a_dict_and_yaml_alike(tmp_path):
    (tmp_path / "actor.yaml").write_text("LEARNING_SCHEME: dqn\nLr: 3e-05\n", encoding="utf-8-sig")
    expected = ActorConfig(learning_scheme="DQN", lr=0.00003)
    for source in (expected, {"LEARNING_SCHEME": "DQN", "lr": "3e-05"}, tmp_path / "actor.yaml"):
        assert Actor(source, DISCRETE).config == expected


@pytest.mark.parametrize(
    ("settings", "spec", "named"),
    [
        ({"learning_scheme": "A2C"}, DISCRETE, "learning_scheme"),
        ({"learning_scheme": "SAC", "continuous_actions": True}, DISCRETE, "only discrete actions"),
        ({"learning_scheme": "IPPO", "continuous_actions": False}, CONTINUOUS, "only continuous actions"),
        ({"learning_scheme": "TD3"}, DISCRETE, "needs continuous actions"),
        ({}, CONTINUOUS, "needs discrete actions"),
        ({"gsp": True}, DISCRETE, "gsp"),
        ({"LR": 1, "lr": 2}, DISCRETE, "twice"),
        ({"gama": 1}, DISCRETE, "gama"),
        ({"device": "cuda:99"}, DISCRETE, "no cuda:99"),
    ],
)
def test_actor_refuses_settings_by_name(settings, spec, named):
    with pytest.raises(ValueError, match=named):
        Actor(settings, spec)


def test_actor_has_its_own_seed_and_leaves_the_callers_alone(small, tmp_path):
    before = torch.get_rng_state()
    weights = [
        saved(Actor(small | {"seed": seed}, DISCRETE), tmp_path / "actor")[1]["policy/head.q.layers.0.weight"]
        for seed in (1, 1, 2)
    ]
    assert torch.equal(torch.get_rng_state(), before)
    assert np.array_equal(weights[0], weights[1])
    assert not np.array_equal(weights[0], weights[2])


def test_actor_explores_when_training_and_never_in_a_team(small, transport):
    environment = transport(continuous=True, worlds=200, min_max_action=0.1)
    actor = Actor(
        small | {"learning_scheme": "TD3", "warmup": 0, "observation_scaling": "transport"}, environment.spec
    )
    environment.reset(0)
    step = environment.receive()
    plain = actor.team()(step)
    np.testing.assert_array_equal(actor.team()(step), plain)
    assert (actor.act(step) - plain).std() == pytest.approx(0.1 * 0.1, rel=0.1)


def test_actor_updates_a_predictor_whose_buffer_is_below_its_batch(swarm):
    loop = swarm(gsp=True, gsp_batch_size=400)
    loop.run(24)
    assert np.isfinite(loop.take_metrics()["train/predictor_loss"])


def test_actor_learns_while_its_predictor_waits_for_a_first_label(swarm):
    loop = swarm(gsp=True, gsp_horizon=10, warmup=0)
    loop.run(15)
    early = loop.take_metrics()
    loop.run(45)
    assert ("train/value_loss" in early, "train/predictor_loss" in early) == (True, False)
    assert "train/predictor_loss" in loop.take_metrics()
