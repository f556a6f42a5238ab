from copy import deepcopy

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn.functional import mse_loss

from gsp_agents.compat import DQN, Hyperparameters

GAMMA, TAU, RATE = 0.9, 0.25, 0.05


def prepared(networks):
    """Make every network differ, and step by plain gradients. The result is a copy, for the reference to train."""
    modules = {key: each for key, each in networks.items() if isinstance(each, nn.Module)}
    for module in modules.values():
        for weight in module.parameters():
            weight.data += torch.randn_like(weight) * 0.05
        module.optimizer = torch.optim.SGD(module.parameters(), RATE)
    return deepcopy(modules)


def sgd_step(loss, *networks):
    weights = [weight for network in networks for weight in network.parameters()]
    for weight, gradient in zip(weights, torch.autograd.grad(loss, weights), strict=True):
        weight.data -= RATE * gradient


def soft_update(copies):
    for key in [key for key in copies if f"target_{key}" in copies]:
        for target, weight in zip(copies[f"target_{key}"].parameters(), copies[key].parameters(), strict=True):
            target.data = (1 - TAU) * target.data + TAU * weight.data


def assert_same(networks, copies):
    for key, copy in copies.items():
        torch.testing.assert_close(networks[key].state_dict(), copy.state_dict(), atol=1e-5, rtol=1e-4)


@pytest.mark.parametrize(
    ("scheme", "loss_of"), [("DQN", nn.MSELoss()), ("DDQN", nn.MSELoss()), ("DQN", nn.HuberLoss())]
)
def test_actor_q_update_is_the_textbooks(make, fill, scheme, loss_of):
    actor = fill(make(scheme))
    actor.networks["q_eval"].loss = loss_of
    actor.networks["learn_step_counter"] = 1
    copies = prepared(actor.networks)
    state, action, reward, next_state, done = actor.sample_memory(actor.networks)  # All that is stored.
    best = copies["q_eval" if scheme == "DDQN" else "q_next"](next_state).argmax(1)
    target = reward + GAMMA * ~done * copies["q_next"](next_state)[range(12), best]
    loss = loss_of(copies["q_eval"](state)[range(12), action.long()], target.detach())
    sgd_step(loss, copies["q_eval"])
    assert actor.learn() == pytest.approx(loss.item(), rel=1e-5)
    assert_same(actor.networks, copies)
    assert actor.epsilon == pytest.approx(0.99)

    actor.learn()
    assert_same(actor.networks, {"q_next": copies["q_next"]})
    due = deepcopy(actor.networks["q_eval"])
    actor.learn()
    assert_same(actor.networks, {"q_next": due})


@pytest.mark.parametrize(("scheme", "critics"), [("DDPG", ["critic"]), ("TD3", ["critic_1", "critic_2"])])
def test_actor_critic_update_is_the_textbooks(make, fill, monkeypatch, scheme, critics):
    monkeypatch.setattr("gsp_agents.learners.ddpg.TARGET_NOISE", 0.0)
    actor = fill(make(scheme))
    copies = prepared(actor.networks)
    copies["target_actor"].mu.bias.data += 1  # Its actions pass 1, within the bound of 2.
    actor.networks["target_actor"].mu.bias.data += 1
    state, action, reward, next_state, done = actor.sample_memory(actor.networks)
    for update in (1, 2):
        values = [copies[f"target_{key}"](next_state, copies["target_actor"](next_state)) for key in critics]
        target = reward + GAMMA * ~done * torch.cat(values, 1).amin(1).detach()
        for key in critics:
            sgd_step(mse_loss(copies[key](state, action)[:, 0], target), copies[key])
        expected = (0, 0)
        if scheme == "DDPG" or update == 2:
            loss = -copies[critics[0]](state, copies["actor"](state)).mean()
            sgd_step(loss, copies["actor"])
            soft_update(copies)
            expected = pytest.approx(loss.item(), rel=1e-4)
        assert actor.learn() == expected
        assert_same(actor.networks, copies)


def test_actor_recurrent_predictors_update_is_ddpgs_even_if_robots_take_turns(make, monkeypatch):
    actor = make("DQN", "recurrent")
    networks, rng = actor.gsp_networks, np.random.default_rng(0)
    gsp_input = rng.normal(size=(11, 3))
    for step, at in enumerate([0, 1, 2, 5, 3, 6, 7, 9, 8]):
        actor.store_gsp_transition(gsp_input[at], rng.random(), rng.normal(), gsp_input[at + 1], step == 5)
    sample, copies = actor.sample_memory(networks), prepared(networks)
    monkeypatch.setattr(actor, "sample_memory", lambda networks: sample)
    state, action, reward, next_state, done = (field.flatten(0, 1) for field in sample)
    next_features = copies["target_actor"].ee(next_state)
    value = copies["target_critic"].critic(next_features, copies["target_actor"].actor(next_features))
    target = reward + GAMMA * ~done * value.flatten().detach()
    features = copies["critic"].ee(state).detach()
    sgd_step(mse_loss(copies["critic"](state, action[:, None]).flatten(), target), copies["critic"])
    sgd_step(-copies["critic"].critic(features, copies["actor"].actor(features)).mean(), copies["actor"].actor)
    actor.learn_gsp()
    assert_same(networks, copies)


def test_actor_attention_predicts_held_out_labels(make):
    actor, rng = make("None", "attention", GSP_BATCH_SIZE=16), np.random.default_rng(0)
    for gsp_input in rng.uniform(-1, 1, (600, 3)):
        actor.store_gsp_transition(gsp_input, 0.3 * gsp_input[0], 0, 0, 0)
    for _ in range(150):
        actor.learn_gsp()
    held_out = rng.uniform(-1, 1, (50, 3))
    predictions = [actor.choose_action(gsp_input, actor.gsp_networks).item() for gsp_input in held_out]
    assert np.corrcoef(predictions, held_out[:, 0])[0, 1] > 0.8


@pytest.mark.parametrize("predictor", [None, "mlp", "recurrent", "attention"])
@pytest.mark.parametrize("scheme", ["DQN", "DDQN", "DDPG", "TD3", "RDDPG"])
def test_actor_learn_moves_every_network_once_there_is_a_batch(make, fill, weights, scheme, predictor):
    actor = fill(make(scheme, predictor), 9)
    before = weights(actor)
    assert actor.learn() is None
    fill(actor)
    for _ in range(4):
        assert np.isfinite(actor.learn()).all()
    moved = {tuple(name.split(".")[:2]) for name, now in weights(actor).items() if not torch.equal(now, before[name])}
    assert moved == {tuple(name.split(".")[:2]) for name in before}
    assert actor.networks["learn_step_counter"] == 4


def test_actor_predictor_learns_when_due_from_less_than_the_policys_batch(make, fill):
    actor = fill(make("DQN", "mlp", GSP_LEARNING_FREQUENCY=3))
    actor.gsp_networks["replay"].mem_ctr = 0
    for _ in range(6):
        actor.store_gsp_transition([1, 2, 3], 0.1, -1, [1, 2, 3], False)
    for _ in range(7):
        actor.learn()
    assert actor.gsp_networks["learn_step_counter"] == 3


@pytest.mark.parametrize("scheme", ["DDPG", "TD3", "RDDPG"])
def test_actor_targets_start_as_copies(make, scheme):
    networks = make(scheme).networks
    assert_same(networks, {key: networks[f"target_{key}"] for key in networks if f"target_{key}" in networks})


def test_actor_init_weights_draws_every_layer_afresh(make):
    network = make("DDPG").networks["critic"]
    before = deepcopy(network)
    network.init_weights(0.5)
    assert not any(map(torch.equal, network.parameters(), before.parameters()))
    assert 0.45 < network.q.weight.abs().max() <= 0.5


@pytest.mark.parametrize("key", ["actor", "critic"])
@pytest.mark.parametrize("again", [False, True])
def test_actor_ddpg_hidden_weights_are_bounded_by_the_layers_outputs(make, key, again):
    network = make("DDPG").networks[key]
    if again:
        network.init_weights(3e-3)
    for layer, outputs in ((network.fc1, 400), (network.fc2, 300)):
        assert layer.weight.abs().max().item() == pytest.approx(1 / np.sqrt(outputs), rel=0.01)


def test_actor_explores_by_epsilon(make):
    actor, state = make("DQN"), np.ones(4)
    greedy = actor.choose_action(state, actor.networks, test=True)
    actor.epsilon = 0.4
    assert np.mean([actor.choose_action(state, actor.networks) != greedy for _ in range(1000)]) == pytest.approx(
        0.2, abs=0.05
    )


@pytest.mark.parametrize("scheme", ["DDPG", "TD3"])
def test_actor_noise_is_each_actions_own_and_bounded(make, scheme):
    actor, state = make(scheme), np.ones(4)
    plain = actor.choose_action(state, actor.networks, test=True)
    noise = np.array([actor.choose_action(state, actor.networks) for _ in range(500)]) - plain
    np.testing.assert_allclose(np.cov(noise.T), 0.01 * np.eye(2), atol=0.003)
    actor.noise = 100
    assert abs(np.array([actor.choose_action(state, actor.networks) for _ in range(9)])).max() == 2


def test_actor_td3_warms_up_without_its_actor_unless_tested(make):
    actor, state = make("TD3", WARMUP=2, NOISE=0), np.ones(4)
    plain = actor.choose_action(state, actor.networks, test=True)
    assert plain.all()
    np.testing.assert_array_equal(
        [actor.choose_action(state, actor.networks) for _ in range(3)], [[0, 0]] * 2 + [plain]
    )


def test_actor_new_predictor_has_its_own_bound(make):
    actor = make("DQN", "mlp")
    actor.gsp_networks["actor"].mu.bias.data += 50
    assert actor.choose_action([0, 0, 0], actor.gsp_networks, test=True) == [0.5]


def test_actor_rddpg_policy_remembers_its_window(make):
    actor = make("RDDPG")
    first, second = (actor.choose_action([[past] * 4, [1] * 4], actor.networks, test=True) for past in (-9, 9))
    assert first.shape == (2, 1, 2)
    assert not np.array_equal(first[-1], second[-1])
    assert actor.choose_action([1] * 4, actor.networks).shape == (2,)


def test_actor_attention_windows_are_each_robots_own(make):
    actor, steps = make("DQN", "attention"), np.random.normal(size=(4, 3))
    alone = [actor.choose_action(step, actor.gsp_networks) for step in steps]
    actor.reset_attention_windows()
    for step, expected in zip(steps, alone, strict=True):
        actor.choose_action(-step, actor.gsp_networks)
        assert actor.choose_action(step, actor.gsp_networks, robot=1) == expected


def test_actor_copy_and_replaced_network_learn_on_their_own(make, fill, weights):
    actor = fill(make("DQN"))
    actor.learn()
    before, twin = weights(actor), deepcopy(actor)
    twin.learn()
    assert not torch.equal(twin.networks["q_eval"].fc1.weight, before["policy.q_eval.fc1.weight"])
    torch.testing.assert_close(weights(actor), before, rtol=0, atol=0)

    actor.networks["q_eval"] = new = DQN(0, 0.1, 4, 2)
    fresh = new.fc1.weight.clone()
    actor.learn()
    assert not torch.equal(new.fc1.weight, fresh)


def test_actor_refuses_a_loss_that_it_would_get_wrong(make, fill):
    actor = fill(make("DQN"))
    actor.networks["q_eval"].loss = nn.HuberLoss(delta=5)
    with pytest.raises(TypeError, match=r"loss other than .* needs its own learn method"):
        actor.learn()


def test_actor_trains_a_subclass_through_its_own_forward_pass(make):
    class Squashed(DQN):
        def forward(self, state):
            return super().forward(state).tanh()

    actor, state = make("DQN"), np.float32([1, -2, 3, 4])
    actor.networks["q_eval"] = Squashed(0, 0.1, 4, 2)
    actor.networks["learn_step_counter"] = 1
    reference = prepared(actor.networks)["q_eval"]
    for _ in range(12):
        actor.store_agent_transition(state, 1, 2.0, state, True)
    actor.learn()
    sgd_step((reference(torch.tensor(state))[1] - 2) ** 2, reference)
    torch.testing.assert_close(actor.networks["q_eval"].state_dict(), reference.state_dict())


def test_actor_mistakes_are_named(make):
    with pytest.raises(ValueError, match="not 'PPO'"):
        make("PPO")
    with pytest.raises(ValueError, match="gamma"):
        make("DQN", GAMMA=2)
    actor = make("DQN")
    with pytest.raises(ValueError, match="gsp=True"):
        actor.choose_action([0], actor.gsp_networks)


def test_actor_config_takes_numbers_as_text_and_the_callers_keys(config):
    assert Hyperparameters(config | {"EPS_DEC": "3e-05", "MY_KEY": object()}).eps_dec == 3e-5
    del config["TAU"], config["LR"]
    with pytest.raises(KeyError, match="lacks TAU, LR"):
        Hyperparameters(config)
