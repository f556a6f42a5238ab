"""Each update beside a plain one written from its paper, in float64 with torch.optim.Adam."""

from copy import deepcopy
from itertools import count

import numpy as np
import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from gsp_agents import ActorConfig, Spec, cuda_graphs
from gsp_agents.actions import in_task_units
from gsp_agents.learners import build_learner
from gsp_agents.learners.rddpg import n_step_targets
from gsp_buffers import Batch, Sequences

CPU = torch.device("cpu")
INPUTS, ROWS = 5, 12


def learner_for(small, scheme, seed=3, device=CPU, **settings):
    config = ActorConfig(**small | {"learning_scheme": scheme, "weight_decay": 0.01, "tau": 0.25} | settings)
    actions = {"action_low": (-1, -1), "action_high": (1, 1)} if config.continuous else {"action_count": 3}
    torch.manual_seed(0)
    learner = build_learner(
        config, INPUTS, Spec(observation_size=INPUTS, **actions), device, np.random.default_rng(seed)
    )
    with torch.no_grad():  # Targets unlike their sources, or taking one for the other would pass.
        for name, weight in learner.named_parameters():
            weight.add_(0.3 * torch.randn_like(weight) if "target" in name else 0.1 * torch.randn_like(weight))
    return config, learner


def batch_for(config, weighted=False, seed=1):
    rng = np.random.default_rng(seed)
    normal = lambda *shape: rng.standard_normal(shape, np.float32)  # noqa: E731
    return Batch(
        observation=normal(ROWS, INPUTS),
        action=np.tanh(normal(ROWS, 2)) if config.continuous else rng.integers(3, size=ROWS),
        reward=3 * normal(ROWS),
        next_observation=normal(ROWS, INPUTS),
        discount=np.resize(np.float32([0.9, 0.0, 0.81]), ROWS),
        weight=rng.random(ROWS, np.float32) if weighted else None,
        index=np.arange(ROWS),
    )


def columns(batch):
    names = ("observation", "action", "reward", "next_observation", "discount")
    return [torch.tensor(getattr(batch, name), dtype=torch.float64) for name in names]


def mlp(network, *inputs):
    value = torch.cat(inputs, dim=-1)
    for index, layer in enumerate(network.layers):
        value = (value.clamp(min=0) if index else value) @ layer.weight.T + layer.bias
    return value


def adam(lr, *networks):
    return torch.optim.Adam([weight for each in networks for weight in each.parameters()], lr, weight_decay=0.01)


def descend(optimizer, loss, clip=None):
    optimizer.zero_grad()
    loss.backward()
    if clip:
        torch.nn.utils.clip_grad_norm_(optimizer.param_groups[0]["params"], clip)
    optimizer.step()


@torch.no_grad()
def blend(target, source, share):
    for old, new in zip(target.parameters(), source.parameters(), strict=True):
        old.copy_((1 - share) * old + share * new)


def assert_same_weights(learner, reference):
    torch.testing.assert_close(
        dict(learner.named_parameters()), dict(reference.named_parameters()), check_dtype=False, rtol=0, atol=2e-5
    )


@pytest.mark.parametrize(("scheme", "target"), [("DQN", 1 + 0.5 * 7), ("DDQN", 1 + 0.5 * 3)])
def test_dqn_target_worked_by_hand(small, scheme, target):
    _, learner = learner_for(small, scheme)
    with torch.no_grad():
        for network, values in ((learner.head.q, [1.0, 2.0, 0.0]), (learner.target, [7.0, 3.0, 5.0])):
            network.layers[-1].weight.zero_()
            network.layers[-1].bias.copy_(torch.tensor(values))
    states = np.zeros((2, INPUTS), np.float32)
    batch = Batch(states, np.array([0, 1]), np.float32([1, 1]), states, np.float32([0.5, 0]), None, np.arange(2))
    assert learner.update(batch, 1).errors.tolist() == [target - 1, 1 - 2]


@pytest.mark.parametrize("scheme", ["DQN", "DDQN"])
@pytest.mark.parametrize("robust", [False, True])
@pytest.mark.parametrize("weighted", [False, True])
def test_dqn_updates_match_the_paper(small, scheme, robust, weighted):
    clip = 0.1 if robust else None
    config, learner = learner_for(small, scheme, replace_target_counter=2, huber=robust, max_grad_norm=clip)
    batch, reference = batch_for(config, weighted), deepcopy(learner).double()
    state, action, reward, next_obs, discount = columns(batch)
    q, rows, optimizer = reference.head.q, torch.arange(ROWS), adam(config.lr / 2, reference.head)
    for number in (1, 2, 3):
        chosen = mlp(q if scheme == "DDQN" else reference.target, next_obs).argmax(dim=1)
        error = reward + discount * mlp(reference.target, next_obs)[rows, chosen] - mlp(q, state)[rows, action.long()]
        huber = torch.where(error.abs() < 1, error**2 / 2, error.abs() - 0.5)
        loss = ((huber if robust else error**2) * (torch.tensor(batch.weight) if weighted else 1)).mean()
        descend(optimizer, loss, clip)
        blend(reference.target, q, 1 if number == 2 else 0)
        metrics, errors = learner.update(batch, number, 0.5)
        np.testing.assert_allclose(errors, error.detach(), atol=1e-4)
        assert float(metrics["value_loss"]) == pytest.approx(loss.item(), rel=1e-4)
        assert_same_weights(learner, reference)


@pytest.mark.parametrize("scheme", ["DDPG", "TD3"])
@pytest.mark.parametrize("passes", ["written out", "autograd"])
def test_ddpg_updates_match_the_paper(small, scheme, passes):
    config, learner = learner_for(small, scheme, lr=3e-3)
    if passes == "autograd":  # As for a recurrent or attention predictor.
        learner._actor = learner._target_actor = None
    batch, reference, rng, td3 = (
        batch_for(config),
        deepcopy(learner).double(),
        np.random.default_rng(3),
        scheme == "TD3",
    )
    state, action, reward, next_obs, discount = columns(batch)
    actor, critics = reference.head.actor, reference.critics
    actor_adam, critic_adam = adam(1e-3 if td3 else 3e-3, actor), adam(2e-3 if td3 else 3e-3, critics)
    assert len(critics) == (2 if td3 else 1)
    for number in (1, 2, 3, 4):
        next_action = mlp(reference.target_actor, next_obs).tanh()
        if td3:
            noise = torch.tensor(0.2 * rng.standard_normal((ROWS, 2), np.float32)).clamp(-0.5, 0.5)
            next_action = (next_action + noise).clamp(-1, 1)
        next_values = torch.cat([mlp(critic, next_obs, next_action) for critic in reference.target_critics], dim=1)
        target = reward + discount * next_values.amin(dim=1)
        errors = [target - mlp(critic, state, action)[:, 0] for critic in critics]
        descend(critic_adam, sum((error**2).mean() for error in errors))
        if not td3 or number % 2 == 0:
            descend(actor_adam, -mlp(critics[0], state, mlp(actor, state).tanh()).mean())
            blend(reference.target_actor, actor, 0.25)
            blend(reference.target_critics, critics, 0.25)
        np.testing.assert_allclose(learner.update(batch, number).errors, errors[0].detach(), atol=1e-4)
        assert_same_weights(learner, reference)


class Tape(TorchDispatchMode):
    """What a CUDA graph does: the same operations on the same memory, with Python's numbers fixed as they were."""

    def __init__(self):
        super().__init__()
        self.calls = []

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        assert "item" not in str(function)
        assert "local_scalar" not in str(function)
        self.calls.append((function, args, kwargs or {}, result := function(*args, **kwargs or {})))
        return result

    @classmethod
    def capture(cls, run):
        with cls() as tape:
            result = run()
        replays = count()

        def replay():
            # Here capturing has run the step, which stands for its first replay.
            for function, args, kwargs, written in tape.calls if next(replays) else []:
                if torch.is_tensor(fresh := function(*args, **kwargs)) and fresh.data_ptr() != written.data_ptr():
                    written.copy_(fresh)
            return result

        return replay


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
@pytest.mark.parametrize("scheme", ["DQN", "DDQN", "DDPG", "TD3"])
def test_captured_updates_equal_plain_ones(small, scheme, device, monkeypatch):
    settings = {"device": torch.device(device), "replace_target_counter": 3, "max_grad_norm": 2, "huber": True}
    (config, plain), (_, captured) = (learner_for(small, scheme, cuda_graphs=on, **settings) for on in (False, True))
    if device == "cpu":
        monkeypatch.setattr(cuda_graphs, "capture", Tape.capture)
        captured._graphs = cuda_graphs.CudaGraphs(CPU)
    expected, actual = (
        [learner.update(batch_for(config, True, seed=number), number, 1 / number) for number in range(1, 16)]
        for learner in (plain, captured)
    )
    assert len(captured._graphs._captured) == (1 if scheme == "DDPG" else 2)
    torch.testing.assert_close(actual, expected)
    assert_same_weights(captured, plain)


def remembered(head, sequence):
    """An LSTM written out, a step at a time."""
    encoder, features = head.encoder, []
    state = [(torch.zeros(8).double(),) * 2] * encoder.lstm.num_layers
    for inputs in sequence:
        value = encoder.embedding(inputs)
        for depth, (weight, recurrent, bias, recurrent_bias) in enumerate(encoder.lstm.all_weights):
            hidden, cell = state[depth]
            admit, keep, candidate, show = (weight @ value + recurrent @ hidden + bias + recurrent_bias).chunk(4)
            cell = keep.sigmoid() * cell + admit.sigmoid() * candidate.tanh()
            value = show.sigmoid() * cell.tanh()
            state[depth] = (value, cell)
        features.append(torch.cat([inputs, encoder.read_out(value)]))
    return features


def test_rddpg_update_matches_a_step_by_step_one(small):
    config, learner = learner_for(small, "RDDPG", gamma=0.9)
    reference, rng, lengths, from_start = deepcopy(learner).double(), np.random.default_rng(0), [6, 3, 6], [0, 1, 1]
    terminated = np.zeros((3, 6), bool)
    terminated[1, 2] = True
    batch = Sequences(
        observation=rng.standard_normal((3, 7, INPUTS), np.float32),
        action=rng.random((3, 6, 2), np.float32),
        reward=rng.standard_normal((3, 6), np.float32),
        terminated=terminated,
        mask=np.arange(6) < np.array(lengths)[:, None],
        starts_episode=np.array(from_start, bool),
        weight=None,
        index=np.arange(3),
    )
    head, errors, seen = reference.head, [], []
    for row, length in enumerate(lengths):
        sequence = torch.tensor(batch.observation[row]).double()
        online, slow = remembered(head, sequence), remembered(reference.target_head, sequence)
        for t in range(0 if from_start[row] else config.burn_in, length):
            ahead = mlp(reference.target_critic, slow[t + 1], mlp(reference.target_head.actor, slow[t + 1]).tanh())
            target = float(batch.reward[row, t]) + (0 if terminated[row, t] else 0.9 * ahead)
            errors.append(target - mlp(reference.critic, online[t], torch.tensor(batch.action[row, t]).double()))
            seen.append(online[t].detach())
    loss, seen = (torch.cat(errors) ** 2).mean(), torch.stack(seen)
    descend(adam(config.lr, reference.critic, head.encoder), loss)
    descend(adam(config.lr, head.actor), -mlp(reference.critic, seen, mlp(head.actor, seen).tanh()).mean())
    blend(reference.target_head, head, 0.25)
    blend(reference.target_critic, reference.critic, 0.25)
    assert float(learner.update(batch, 1).metrics["value_loss"]) == pytest.approx(loss.item(), rel=1e-5)
    assert_same_weights(learner, reference)


@torch.no_grad()
def test_rddpg_acts_with_the_memory_it_trains_with(small):
    _, learner = learner_for(small, "RDDPG")
    head, sequences = learner.head, torch.randn(4, 9, INPUTS)
    memory, actions = torch.zeros(4, head.memory_size), []
    for inputs in sequences.unbind(1):
        action, memory = head(inputs, memory)
        actions.append(action)
    torch.testing.assert_close(torch.stack(actions, dim=1), head.actor(head.features(sequences)))
    assert not torch.allclose(actions[-1], head(sequences[:, -1], torch.zeros_like(memory))[0], atol=1e-5)


def test_rddpg_n_step_targets_worked_by_hand():
    reward, next_value = torch.tensor([[1.0, 2, 4, 8]] * 2), torch.tensor([[16.0, 32, 64, 128]] * 2)
    discount = torch.tensor([[0.5, 0.5, 0.5, 0], [0.5, 0.5, 0.5, 0.5]])
    real = torch.tensor([[True] * 4, [True, True, False, False]])
    targets = n_step_targets(reward, discount, next_value, real, 3)
    assert targets[0].tolist() == [1 + 1 + 1 + 8, 2 + 2 + 2, 4 + 4, 8]
    assert targets[1, :2].tolist() == [1 + 1 + 8, 2 + 16]


@pytest.mark.parametrize("bound", [0.1, 10])
def test_td3_target_noise_differs_by_row_and_follows_the_bound(small, bound):
    spec = Spec(observation_size=INPUTS, action_low=(-bound,), action_high=(bound,))
    learner = build_learner(ActorConfig(**small, learning_scheme="TD3"), INPUTS, spec, CPU, np.random.default_rng(0))
    rows = torch.zeros(4000, INPUTS)
    noisy = learner.target_action(rows.T, torch.from_numpy(learner.target_noise((1, 4000)))).T
    noisy, plain = (in_task_units(a.numpy(), spec) for a in (noisy, learner.target_actor(rows)))
    assert (noisy - plain).std() == pytest.approx(0.2 * bound, rel=0.05)
    assert np.abs(noisy - plain).max() == pytest.approx(0.5 * bound, rel=1e-3)


@pytest.mark.parametrize(
    ("scheme", "pairs"),
    [
        ("DQN", {"target": "head.q"}),
        ("TD3", {"target_actor": "head.actor", "target_critics": "critics"}),
        ("RDDPG", {"target_head": "head", "target_critic": "critic"}),
    ],
)
def test_learners_start_with_separate_targets_equal_to_their_sources(small, scheme, pairs):
    actions = {"action_count": 3} if scheme == "DQN" else {"action_low": (-1,), "action_high": (1,)}
    config, spec = ActorConfig(**small, learning_scheme=scheme), Spec(observation_size=INPUTS, **actions)
    learner = build_learner(config, INPUTS, spec, CPU, np.random.default_rng(0))
    for names in pairs.items():
        for target, source in zip(*(learner.get_submodule(name).parameters() for name in names), strict=True):
            assert torch.equal(target, source)
            assert target.data_ptr() != source.data_ptr()


def test_ddpg_default_layers_and_initial_weights():
    spec = Spec(observation_size=31, action_low=(-1, -1), action_high=(1, 1))
    learner = build_learner(ActorConfig(learning_scheme="DDPG"), 31, spec, CPU, np.random.default_rng(0))
    weights = [layer.weight.detach() for layer in learner.head.actor.layers]
    assert [tuple(weight.shape) for weight in weights] == [(400, 31), (300, 400), (2, 300)]
    assert [float(weight.abs().max()) for weight in weights] == pytest.approx([31**-0.5, 400**-0.5, 3e-3], rel=0.03)
