"""Messages, targets and the ways in which a learner takes a prediction."""

import numpy as np
import pytest
import torch
from safetensors.numpy import load_file

from gsp_agents import Actor, ActorConfig, Parts
from gsp_agents.messages import message_of
from gsp_agents.targets import Target

GOAL = {"gsp": True, "gsp_target": "goal", "gsp_message": "goal", "neighbors": True}


@pytest.fixture
def step_of(transport):
    """The spec, and the step after some random driving."""

    def take(**scenario):
        environment, rng = transport(continuous=True, **scenario), np.random.default_rng(0)
        environment.reset(0)
        for _ in range(8):
            environment.receive()
            environment.send(np.arange(3), rng.uniform(-1, 1, (3, 4, 2)))
        return environment.spec, environment.receive()

    return take


def said(name, spec, step):
    readings = torch.as_tensor(step.observation).flatten(0, 1)
    return message_of(ActorConfig(gsp_message=name), spec, Parts(), readings).view(3, 4, -1).numpy()


def along_the_arena(radial, step):
    """As complex numbers."""
    arms = (step.robot_states[..., :2] - step.payload[:, None, :2]) @ [1, 1j]
    return radial @ [1, 1j] * arms / abs(arms)


def test_goal_message_and_label_point_from_the_payload_to_the_goal(step_of):
    spec, step = step_of(informed_robots=1, bearing_bias=30)
    way = (4.5 - step.payload[:, :2] @ [1, 1j])[:, None].repeat(4, axis=1)
    knows = step.observation[..., 0] > 0
    assert knows.sum(axis=1).tolist() == [1, 1, 1]
    np.testing.assert_allclose(along_the_arena(said("goal", spec, step), step), knows * way / abs(way), atol=1e-4)
    label = Target(ActorConfig(gsp_target="goal"), spec, Parts()).label(step)
    np.testing.assert_allclose(along_the_arena(label, step), way / abs(way), atol=1e-5)


def test_bearing_label_is_the_way_to_the_goal_as_an_unbiased_robot_senses_it(step_of):
    spec, step = step_of()
    label = Target(ActorConfig(gsp_target="bearing"), spec, Parts()).label(step) @ [1, 1j]
    goal, payload = (
        step.observation[..., at] * np.exp(1j * np.radians(step.observation[..., at + 1])) for at in (0, 4)
    )
    np.testing.assert_allclose(label, (goal - payload) / abs(goal - payload), atol=1e-4)


def test_force_label_is_the_mean_of_the_force_messages(step_of):
    spec, step = step_of(force_sensor=True, wheel_traction=8)
    label = along_the_arena(Target(ActorConfig(gsp_target="force"), spec, Parts()).label(step), step)
    messages = said("force", spec, step)
    unclipped = (abs(messages) < 1).all(axis=(1, 2))
    assert abs(label[unclipped]).max() > 0.05
    mean = along_the_arena(messages, step).mean(axis=1, keepdims=True).repeat(4, axis=1)
    np.testing.assert_allclose(label[unclipped], mean[unclipped], atol=0.01)


@pytest.mark.parametrize(
    ("settings", "received"),
    [
        (GOAL, 2 * 4 * 4),
        (GOAL | {"message_bits": 8}, 2 * 4),
        ({"raw_messages": True, "gsp_message": "goal", "broadcast": True, "message_bits": 8}, 3 * 2),
        (GOAL | {"gsp_message": "none", "neighbors": False, "gsp_observation": True}, 0),
    ],
)
def test_bytes_heard(swarm, settings, received):
    loop = swarm(**settings)
    loop.run(30)
    assert loop.actor.bytes_heard == received


def test_messages_of_8_bits_are_all_that_a_listener_gets(step_of, small):
    spec, step = step_of()
    settings = small | {"learning_scheme": "DDPG", "raw_messages": True, "gsp_message": "goal", "neighbors": True}
    exact, rounded = (
        Actor(settings | {"message_bits": bits}, spec).team().choose(step).inputs[..., -6:] for bits in (32, 8)
    )
    np.testing.assert_allclose(exact[:, 0], said("goal", spec, step)[:, [0, 3, 1]].reshape(3, 6), atol=1e-6)
    np.testing.assert_allclose(rounded, np.round(exact * 127) / 127, atol=1e-6)
    assert abs(rounded - exact).max() > 1e-3


def test_own_message_may_have_several_numbers(step_of, small):
    spec, step = step_of()
    settings = small | {"learning_scheme": "DDPG", "raw_messages": True}
    actor = Actor(settings, spec, Parts(message=lambda readings: readings[:, 2:4]))
    np.testing.assert_array_equal(
        actor.team().choose(step).inputs[:, 0, -8:], step.observation[..., 2:4].reshape(3, 8)
    )


def test_placebo_is_fresh_noise_whatever_is_predicted(step_of, small):
    spec, step = step_of()
    team = Actor(
        small | GOAL | {"learning_scheme": "DDPG", "gsp_placebo": True, "gsp_prediction_scale": 1}, spec
    ).team()
    noise = np.stack([team.choose(step).inputs[..., -2:] for _ in range(100)])
    assert noise.std(axis=0) == pytest.approx(3**-0.5, abs=0.1)
    assert abs(noise).max() <= 1


def test_dueling_head_lets_a_prediction_reorder_the_actions_but_not_shift_them(swarm):
    policy = swarm(**GOAL, dueling=True).actor.policy
    inputs = torch.randn(5, policy.sizes.inputs, generator=torch.Generator().manual_seed(0))
    before, after = (policy.head.q(torch.cat([inputs[:, :-2], inputs[:, -2:] + shift], dim=1)) for shift in (0, 3))
    torch.testing.assert_close(after.mean(dim=1), before.mean(dim=1))
    assert (after - before).abs().max() > 0.01


@pytest.mark.parametrize(
    "settings",
    [
        {"learning_scheme": "DDQN", "dueling": True, "attention": True},
        {"learning_scheme": "MAPPO", "rollout_length": 6, "use_lstm": True, "normalize_observations": True},
    ],
)
def test_end_to_end_alone_trains_the_predictor_and_resumes_exactly(swarm, tmp_path, settings):
    def weights_after(steps, *loops):
        for loop in loops:
            loop.run(steps)
        return [torch.nn.utils.parameters_to_vector(loop.actor.policy.predictor.parameters()) for loop in loops]

    settings = GOAL | settings | {"gsp_lr": 1e-30, "weight_decay": 0}
    apart, joint, resumed = (swarm(**settings, gsp_end_to_end=on) for on in (False, True, True))
    before, after = weights_after(0, apart, joint), weights_after(54, apart, joint)
    assert [bool((new - old).abs().max() > 1e-5) for old, new in zip(before, after, strict=True)] == [False, True]
    joint.actor.save(tmp_path / "actor")
    joint.save(tmp_path / "loop")
    resumed.restore(tmp_path / "loop")
    resumed.actor.restore(tmp_path / "actor")
    for name, loop in {"joint": joint, "resumed": resumed}.items():
        loop.run(90)
        loop.actor.save(tmp_path / name)
    np.testing.assert_equal(load_file(tmp_path / "resumed"), load_file(tmp_path / "joint"))


def test_end_to_end_learner_recomputes_the_inputs_that_it_acted_on(step_of, small):
    spec, step = step_of()
    settings = small | GOAL | {"learning_scheme": "IPPO", "recurrent": True}
    apart, joint = (Actor(settings | {"gsp_end_to_end": on}, spec) for on in (False, True))
    apart.policy.load_state_dict(joint.policy.state_dict())
    acted_on, stored = (actor.team().choose(step).inputs for actor in (apart, joint))
    np.testing.assert_allclose(joint._learner.from_stored(torch.as_tensor(stored)).detach(), acted_on, atol=1e-6)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        (GOAL | {"gsp_message": "force"}, "Set force_sensor"),
        (GOAL | {"neighbors": False}, "predicts the goal in its own frame"),
        ({"gsp": True, "gsp_message": "none"}, "Set gsp_observation"),
        ({"raw_messages": True, "gsp_message": "none"}, "Choose a message"),
        (GOAL | {"gsp_end_to_end": True, "learning_scheme": "TD3"}, "gsp_end_to_end: it needs"),
        (GOAL | {"gsp_end_to_end": True, "gsp_placebo": True}, "Set one of them"),
    ],
)
def test_settings_that_cannot_work_are_refused(swarm, settings, message):
    with pytest.raises(ValueError, match=message):
        swarm(**settings)
