"""Execution is decentralised."""

from dataclasses import replace

import numpy as np
import pytest
import torch

from gsp_agents import Actor, ActorConfig, Parts, sensing

ROBOTS, STATE_SIZE = 8, 2
KINDS = [{}, {"recurrent": True}, {"attention": True}]
LEARNERS = {
    "IPPO": {"learning_scheme": "IPPO"},
    "MAPPO-lstm": {"learning_scheme": "MAPPO", "use_lstm": True, "continuous_actions": True},
    "SAC": {"learning_scheme": "SAC"},
    "QMIX": {"learning_scheme": "QMIX"},
}


@pytest.fixture
def steps(transport):
    """Three steps of two worlds, with the wheels turning."""
    environment, rng, taken = transport(continuous=True, worlds=2, num_robots=ROBOTS), np.random.default_rng(0), []
    environment.reset(0)
    for _ in range(4):
        taken.append(replace(environment.receive(), state=rng.random((2, STATE_SIZE), np.float32)))
        environment.send(np.arange(2), rng.uniform(-1, 1, (2, ROBOTS, 2)))
    return taken[1:]


@pytest.fixture
def actor_with(small, transport):
    def build(**settings):
        base = small | {"learning_scheme": "RDDPG", "gsp_message": "drive", "observation_scaling": "transport"}
        config = ActorConfig(**base | settings)
        spec = transport(config.continuous, worlds=2, num_robots=ROBOTS).spec
        actor = Actor(config, replace(spec, state_size=STATE_SIZE))
        with torch.no_grad():  # Initial outputs are so small that an influence could round to nothing.
            for weight in actor.team().policy.parameters():
                weight.normal_(0, 0.3, generator=torch.Generator().manual_seed(weight.numel()))
        return actor

    return build


def last_actions(actor, steps):
    team = actor.team()
    choices = [team.choose(step) for step in steps][-1]
    if actor.spec.action_count:  # An influence seldom changes a discrete action, so look at what decides it too.
        return np.dstack([choices.action, choices.inputs, choices.state])
    return choices.action


def changed(step, robot, entries):
    observation = step.observation.copy()
    observation[0, robot, entries] += 3
    return replace(step, observation=observation)


def affected(actor, steps, others):
    differs = (last_actions(actor, steps) != last_actions(actor, others)).any(axis=-1)
    assert not differs[1].any(), "another world was affected"
    return set(np.flatnonzero(differs[0]).tolist())


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize(
    ("settings", "hearers"),
    [
        ({}, {3}),
        ({"gsp": True, "neighbors": True}, {2, 3, 4}),
        ({"gsp": True, "neighbors": True, "neighbor_hops": 2}, {1, 2, 3, 4, 5}),
        ({"gsp": True, "broadcast": True}, set(range(ROBOTS))),
        ({"gsp": True}, set(range(ROBOTS))),
    ],
)
def test_team_robot_affects_only_those_who_hear_it(actor_with, steps, kind, settings, hearers):
    actor = actor_with(**settings, **kind)
    assert affected(actor, steps, [*steps[:2], changed(steps[2], 3, [sensing.LEFT])]) == hearers
    unspoken = [sensing.GOAL_BEARING, sensing.GOAL_DISTANCE, sensing.PROXIMITY]
    assert affected(actor, steps, [changed(step, 3, unspoken) for step in steps]) == {3}


@pytest.mark.parametrize("learner", LEARNERS)
@pytest.mark.parametrize(
    ("settings", "hearers"),
    [
        ({}, {3}),
        ({"gsp": True, "neighbors": True}, {2, 3, 4}),
        ({"gsp": True, "broadcast": True}, set(range(ROBOTS))),
        ({"gsp": True}, set(range(ROBOTS))),
        ({"raw_messages": True, "neighbors": True}, {2, 3, 4}),
        ({"gsp": True, "gsp_message": "none", "gsp_observation": True, "gsp_target": "goal"}, {3}),
    ],
)
def test_team_that_pools_acts_only_on_what_it_senses_and_hears(actor_with, steps, learner, settings, hearers):
    actor = actor_with(**LEARNERS[learner], **settings, pooling=True, compile=False)
    assert affected(actor, steps, [*steps[:2], changed(steps[2], 3, [sensing.LEFT])]) == hearers
    assert affected(actor, steps, [changed(step, 3, [sensing.GOAL_DISTANCE]) for step in steps]) == {3}
    hidden = ("label", "latest_label", "robot_states", "reward", "payload", "payload_velocity", "state")
    hidden += ("goal", "net_force", "headings")
    others = [replace(step, **{name: getattr(step, name) + 1 for name in hidden}) for step in steps]
    assert affected(actor, steps, others) == set()


@pytest.mark.parametrize("learner", LEARNERS)
@pytest.mark.parametrize("hidden", ["state", "payload"])
def test_team_state_and_payload_reach_only_centralised_critics_and_mixers(actor_with, steps, learner, hidden):
    def explored_and_learned(steps):
        actor = actor_with(**LEARNERS[learner], gsp=True, warmup=0, epsilon=0.5, rollout_length=2, compile=False)
        return [actor.act(step) for step in steps], float(actor.learn()["value_loss"])

    actions, loss = explored_and_learned(steps)
    other_actions, other_loss = explored_and_learned([replace(s, **{hidden: getattr(s, hidden) + 5}) for s in steps])
    np.testing.assert_array_equal(other_actions, actions)
    assert (other_loss != loss) == (learner in ("MAPPO-lstm", "QMIX"))


@pytest.mark.parametrize("settings", [{"gsp": True}, {"gsp": True, "broadcast": True}, {"global_knowledge": True}])
def test_team_that_pools_leaves_a_failed_robot_out(actor_with, steps, settings):
    is_third = np.arange(2 * ROBOTS).reshape(2, ROBOTS) == 3
    steps = [replace(step, alive=~is_third) for step in steps]
    others = [
        replace(changed(step, 3, [sensing.LEFT]), robot_states=step.robot_states + is_third[..., None])
        for step in steps
    ]
    assert affected(actor_with(**settings, pooling=True), steps, others) == {3}


def test_team_news_travels_one_hop_a_step(actor_with, steps):
    earlier = [steps[0], changed(steps[1], 3, [sensing.LEFT]), steps[2]]
    assert affected(actor_with(gsp=True, neighbors=True), steps, earlier) == {1, 2, 3, 4, 5}


@pytest.mark.parametrize("kind", KINDS)
def test_team_never_sees_the_global_state(actor_with, steps, kind):
    hidden = ("label", "latest_label", "robot_states", "reward", "payload", "payload_velocity")
    others = [replace(step, **{name: getattr(step, name) + 1 for name in hidden}) for step in steps]
    assert affected(actor_with(gsp=True, **kind), steps, others) == set()


def test_team_with_global_knowledge_sees_every_other_robot(actor_with, steps):
    states = steps[2].robot_states.copy()
    states[0, 3] += 1
    others = [*steps[:2], replace(steps[2], robot_states=states)]
    assert affected(actor_with(global_knowledge=True), steps, others) == set(range(ROBOTS)) - {3}


@pytest.mark.parametrize("settings", [{"gsp": True, "broadcast": True}, {"global_knowledge": True}])
@pytest.mark.parametrize(("radio", "ages"), [({"message_delay": 2}, [2]), ({"message_loss": 1}, [])])
def test_team_hears_others_only_through_the_radio(actor_with, steps, settings, radio, ages):
    actor, reaching = actor_with(**settings, **radio), []
    for age in range(3):
        others, step = list(steps), changed(steps[2 - age], 3, [sensing.LEFT])
        others[2 - age] = replace(step, robot_states=step.robot_states + (np.arange(16) == 3).reshape(2, ROBOTS, 1))
        reaching += [age] if affected(actor, steps, others) != {3} else []
    assert reaching == ages


@pytest.mark.parametrize("ablation", ["zeroed", "truth"])
def test_team_ablation_replaces_only_what_the_learner_sees(actor_with, steps, ablation):
    actor = actor_with(gsp=True, neighbors=True, gsp_prediction_scale=2)
    plain, ablated = actor.team(), actor.team(ablation=ablation)
    for step in steps:
        expected, found = plain.choose(step), ablated.choose(step)
        np.testing.assert_array_equal(found.prediction, expected.prediction)
        np.testing.assert_array_equal(found.inputs[..., :-1], expected.inputs[..., :-1])
        truth = np.tile(2 * (100 * step.latest_label).clip(-1, 1)[:, None], ROBOTS)
        assert truth.all()
        np.testing.assert_allclose(found.inputs[..., -1], truth * (ablation == "truth"), rtol=1e-6)


def test_target_velocity_is_in_each_robots_frame(actor_with, steps):
    states = np.zeros((2, ROBOTS, 4), np.float32)
    states[..., :2] = [[2, 3.6], [1.4, 3]] * (ROBOTS // 2)  # North of the payload, and west.
    moving = {"payload": np.float32([[2, 3, 1]] * 2), "payload_velocity": np.float32([[0.05, 0.02]] * 2)}
    team = actor_with(gsp=True, broadcast=True, gsp_target="velocity").team()
    label = team.target.label(replace(steps[0], robot_states=states, **moving))
    np.testing.assert_allclose(label[0, :2], [[0.2, -0.5], [-0.5, -0.2]], atol=1e-6)
    assert team.choose(steps[0]).prediction.shape == label.shape


def test_team_failed_robot_is_silent(actor_with, steps):
    alive = steps[0].alive & (np.arange(ROBOTS) != 3)
    steps = [replace(step, alive=alive) for step in steps]
    others = [changed(step, 3, [sensing.LEFT]) for step in steps]
    assert affected(actor_with(gsp=True, broadcast=True), steps, others) == {3}


@pytest.mark.parametrize("end", ["terminated", "truncated", "interrupted"])
def test_team_forgets_at_the_end_of_an_episode(actor_with, steps, end):
    actor = actor_with(gsp=True, neighbors=True, attention=True)
    after_end = last_actions(actor, [steps[0], replace(steps[1], **{end: np.array([True, False])}), steps[2]])
    np.testing.assert_array_equal(after_end[0], last_actions(actor, steps[2:])[0])
    np.testing.assert_array_equal(after_end[1], last_actions(actor, steps)[1])


@pytest.mark.parametrize(("kind", "remembers"), list(zip(KINDS, [False, True, True], strict=True)))
def test_team_predictors_with_a_window_use_it(actor_with, steps, kind, remembers):
    actor = actor_with(learning_scheme="DDPG", gsp=True, **kind)
    assert bool(affected(actor, steps, [changed(steps[0], 3, [sensing.LEFT]), *steps[1:]])) == remembers


@pytest.mark.parametrize(
    ("settings", "heard"),
    [
        ({}, [0, 1, 2, 3, 4]),
        ({"neighbors": True}, [4, 14, 3, 13, 0, 10]),
        ({"neighbors": True, "neighbor_hops": 2}, [4, 14, 3, 13, 0, 10, 2, 12, 1, 11]),
        ({"broadcast": True}, [4, 14, 0, 10, 1, 11, 2, 12, 3, 13]),
    ],
)
def test_topology_order_for_the_last_of_five_robots(small, transport, settings, heard):
    environment, parts = transport(worlds=1, num_robots=5), Parts(message=lambda readings: readings[:, 0])
    environment.reset(0)
    team, step = Actor(small | settings | {"gsp": True}, environment.spec, parts).team(), environment.receive()
    step.observation[0, :, 0], team.predictions[0, :, 0] = np.arange(5), np.arange(10, 15)
    assert team.choose(step).state[0, 4].tolist() == heard


def test_sensing_messages_worked_by_hand():
    observation = torch.zeros(2, 31)
    observation[:, sensing.LEFT], observation[:, sensing.RIGHT] = 4, 8
    observation[:, sensing.PAYLOAD_BEARING] = torch.tensor([90.0, -30.0])
    observation[:, sensing.PROXIMITY + 13], observation[:, sensing.PROXIMITY + 14] = 0.3, 0.5
    # With the payload on its left, a robot that drives forward goes around it anticlockwise.
    assert sensing.drive_message(observation).tolist() == pytest.approx([0.6, -0.3])
    assert sensing.proximity_message(observation, 60).tolist() == pytest.approx([0.8 / 8] * 2)
    assert sensing.proximity_message(observation, 30).tolist() == pytest.approx([0.8 / 4] * 2)
