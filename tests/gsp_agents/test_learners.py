"""Each update beside a plain one written from its paper, in float64 with torch.optim.Adam."""

from copy import deepcopy
from dataclasses import replace
from itertools import count

import numpy as np
import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from gsp_agents import ActorConfig, Spec
from gsp_agents.actions import in_task_units
from gsp_agents.compiled import Compiled, cuda_graph
from gsp_agents.learners import build_learner
from gsp_agents.learners.rddpg import n_step_targets
from gsp_agents.networks import ByKind, Mlp, by_kind
from gsp_agents.schemes import SCHEMES
from gsp_agents.stores.teams import TeamBatch
from gsp_buffers import Batch, Rollout, Sequences

CPU = torch.device("cpu")
INPUTS, ROWS, ROBOTS, STATE = 5, 12, 3, 2
ACTIONS = {
    "discrete": {"action_count": 3},
    "masked": {"action_count": 3, "action_mask": True},
    "continuous": {"action_low": (-1, -1), "action_high": (1, 1)},
    "multi": {"action_low": (0, 0), "action_high": (2, 1), "integer_actions": True, "choices": ((0, 3), (0, 2))},
}

compiled_or_not = pytest.mark.parametrize("compiled", [False, True], ids=["torch", "compiled"])


def learner_for(small, scheme, actions=None, *, seed=3, device=CPU, kinds=0, **settings):
    common = {"learning_scheme": scheme, "weight_decay": 0.01, "tau": 0.25, "compile": False}
    config = ActorConfig(**small | common | settings)
    actions = ACTIONS[actions or ("continuous" if config.continuous else "discrete")]
    spec = Spec(robots=ROBOTS, observation_size=INPUTS, state_size=STATE, **actions)
    if kinds:
        spec = replace(spec, kinds=(spec,) * kinds, kind_of=tuple(robot % kinds for robot in range(ROBOTS)))
    torch.manual_seed(0)
    learner = build_learner(config, INPUTS, spec, device, np.random.default_rng(seed))
    with torch.no_grad():  # Targets unlike their sources, or taking one for the other would pass.
        for name, weight in learner.named_parameters():
            weight.add_(0.3 * torch.randn_like(weight) if "target" in name else 0.1 * torch.randn_like(weight))
    return config, learner


def random_actions(rng, actions, *shape):
    """And a mask that allows them, or None."""
    if actions == "continuous":
        return np.tanh(rng.standard_normal((*shape, 2), np.float32)), None
    if actions == "multi":
        return np.float32((2 * rng.integers([3, 2], size=(*shape, 2)) + 1) / [3, 2] - 1), None
    action = rng.integers(3, size=shape)
    return action, (rng.random((*shape, 3)) < 0.5) | np.eye(3, dtype=bool)[action] if actions == "masked" else None


def batch_for(config, weighted=False, seed=1, actions=None):
    """What the scheme's store gives."""
    rng, actions = np.random.default_rng(seed), actions or ("continuous" if config.continuous else "discrete")
    normal = lambda *shape: rng.standard_normal(shape, np.float32)  # noqa: E731
    sampled = {"weight": rng.random(ROWS, np.float32) if weighted else None, "index": np.arange(ROWS)}
    if config.scheme.storage == "rollouts":
        return rollout_for(config, rng, actions)
    if config.scheme.storage == "sequences":
        action, (terminated, starts) = random_actions(rng, actions, ROWS, 6)[0], rng.random((2, ROWS, 6)) < 0.3
        mask = np.arange(6) <= rng.integers(6, size=(ROWS, 1))
        return Sequences(normal(ROWS, 7, INPUTS), action, normal(ROWS, 6), terminated, mask, starts[:, 0], **sampled)
    shape = (ROWS, ROBOTS) if config.scheme.storage == "teams" else (ROWS,)
    action, mask = random_actions(rng, actions, *shape)
    sampled |= {
        "observation": normal(*shape, INPUTS),
        "action": action,
        "reward": 3 * normal(ROWS),
        "next_observation": normal(*shape, INPUTS),
        "next_action_mask": random_actions(rng, actions, *shape)[1],
        "discount": np.resize(np.float32([0.9, 0.0, 0.81]), ROWS),
    }
    if config.scheme.storage == "transitions":
        return Batch(**sampled, action_mask=mask)
    present, next_present = rng.random((2, *shape)) < 0.7
    present[:, 1], next_present[:, 2], next_present[1] = True, True, False
    states = {"state": normal(ROWS, STATE), "next_state": normal(ROWS, STATE)}
    return TeamBatch(**sampled, **states, present=present, next_present=next_present)


def rollout_for(config, rng, actions):
    """Five steps of two worlds. An episode terminates and one times out, and a robot joins and one fails."""
    normal = lambda *shape: rng.standard_normal(shape, np.float32)  # noqa: E731
    present, terminated = np.ones((6, 2, ROBOTS), bool), np.zeros((5, 2, ROBOTS), bool)
    present[:3, 0, 1] = present[3:, 1, 2] = False
    valid = present[:-1] & present[1:]
    terminated[0, 0], valid[1, 0], valid[3, 1] = True, False, False
    action, mask = random_actions(rng, actions, 5, 2, ROBOTS)
    return Rollout(
        observation=normal(6, 2, ROBOTS, INPUTS),
        present=present,
        memory=normal(6, 2, ROBOTS, config.use_lstm * 2 * config.recurrent_num_layers * config.recurrent_hidden_size),
        state=normal(6, 2, STATE * config.scheme.is_centralised),
        action=action,
        log_prob=0.3 * normal(5, 2, ROBOTS) - 1.3,
        action_mask=mask,
        reward=2 + 3 * normal(5, 2, ROBOTS),
        terminated=terminated,
        valid=valid,
    )


def columns(batch):
    names = ("observation", "action", "reward", "next_observation", "discount")
    return [torch.tensor(getattr(batch, name), dtype=torch.float64) for name in names]


def mlp(network, *inputs):
    value = torch.cat(inputs, dim=-1)
    for index, layer in enumerate(network.layers):
        value = (value.clamp(min=0) if index else value) @ layer.weight.T + layer.bias
    return value


def team_encoding(encoder, inputs, state):
    """Of each robot, from the inputs of those that are present."""
    own = [(encoder.first(each) + encoder.state(state)).relu() for each in inputs]
    return [(encoder.second(each) + encoder.team(sum(own) / len(own))).relu() for each in own]


@torch.no_grad()
def fix_outputs(network, values):
    network.layers[-1].weight.zero_()
    network.layers[-1].bias.copy_(torch.tensor(values))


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
    fix_outputs(learner.head.q, [1.0, 2.0, 0.0])
    fix_outputs(learner.target, [7.0, 3.0, 5.0])
    states = np.zeros((2, INPUTS), np.float32)
    batch = Batch(states, np.array([0, 1]), np.float32([1, 1]), states, np.float32([0.5, 0]), None, np.arange(2))
    assert learner.update(batch, 1).errors.tolist() == [target - 1, 1 - 2]


@pytest.mark.parametrize("scheme", ["DQN", "DDQN"])
@pytest.mark.parametrize(("robust", "weighted"), [(False, False), (True, False), (False, True), (True, True)])
@compiled_or_not
def test_dqn_updates_match_the_paper(small, scheme, robust, weighted, compiled):
    clip = 0.1 if robust else None
    settings = {"replace_target_counter": 2, "huber": robust, "max_grad_norm": clip, "compile": compiled}
    config, learner = learner_for(small, scheme, **settings)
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
@compiled_or_not
def test_ddpg_updates_match_the_paper(small, scheme, compiled):
    config, learner = learner_for(small, scheme, lr=3e-3, compile=compiled)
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

    @classmethod
    def _should_skip_dynamo(cls):
        return False  # Skipping it would import it, which takes seconds.

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        waits = {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape} & set(function.tags)
        assert not waits, f"{function} reads a value back"
        assert "lift_fresh" not in str(function), "a tensor is built from host data"
        self.calls.append((function, args, kwargs or {}, result := function(*args, **kwargs or {})))
        return result

    @classmethod
    def capture(cls, run):
        def refuse(*_, **__):
            raise AssertionError("this reads a value back")

        with pytest.MonkeyPatch.context() as patch, cls() as tape:
            for name in ("tolist", "numpy", "cpu"):  # On a CPU, these reach no operation that the tape sees.
                patch.setattr(torch.Tensor, name, refuse)
            result = run()
        replays = count()

        @torch.no_grad()
        def replay():
            # Here capturing has run the step, which stands for its first replay.
            for function, args, kwargs, written in tape.calls if next(replays) else []:
                if torch.Tag.inplace_view in function.tags:
                    continue
                for fresh, old in zip(tree_leaves(function(*args, **kwargs)), tree_leaves(written), strict=False):
                    if torch.is_tensor(fresh) and fresh.data_ptr() != old.data_ptr():
                        old.data.copy_(fresh)
            return result

        return replay


@pytest.mark.parametrize(
    "step",
    [
        lambda x: x * x.sum().item(),
        lambda x: x * x.tolist()[0],
        lambda x: x[x > 0],
        lambda x: x if x.any() else -x,
        lambda x: x + torch.tensor([1.0, 2.0]),
        lambda x: x + torch.from_numpy(np.ones(2)),
        lambda x: x[[1, 0]],
    ],
)
def test_tape_refuses_what_a_cuda_graph_would(step):
    values = torch.ones(2)
    with pytest.raises(AssertionError, match=r"reads a value back|host data"):
        Tape.capture(lambda: step(values))


class Taped(Compiled):
    """Takes a GPU's path on the CPU."""

    def _trace(self, arguments):
        given = list(map(self._tensor, arguments))
        return cuda_graph.CudaGraph(lambda: self._function(*given), list(filter(torch.is_tensor, given)))


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
@pytest.mark.parametrize(
    ("scheme", "actions", "extra"),
    [
        *((scheme, None, {}) for scheme in SCHEMES),
        ("DDQN", "masked", {"kinds": 2}),
        ("SAC", "masked", {}),
        ("QMIX", "masked", {}),
        ("IPPO", "multi", {}),
        ("IPPO", "continuous", {"kinds": 2}),
        ("MAPPO", "masked", {"use_lstm": True, "sequence_length": 3}),
    ],
)
def test_captured_updates_equal_plain_ones(small, scheme, actions, extra, device, monkeypatch):
    settings = {"device": torch.device(device), "replace_target_counter": 3, "max_grad_norm": 2, "huber": True}
    settings |= {"n_step": 2, "ppo_epochs": 1, "batch_size": 30} | extra
    (config, plain), (_, captured) = (
        learner_for(small, scheme, actions, cuda_graphs=on, **settings) for on in (False, True)
    )
    if device == "cpu":
        monkeypatch.setattr(torch.backends.mkldnn, "enabled", False)  # Its LSTM's workspace cannot be replayed.
        captured._compiled = Taped(captured._step, CPU, enabled=True)
    capture, captures = Tape.capture if device == "cpu" else cuda_graph.capture, []
    monkeypatch.setattr(cuda_graph, "capture", lambda run: captures.append(run) or capture(run))
    expected, actual = (
        [learner.update(batch_for(config, True, number, actions), number, 1 / number) for number in range(1, 11)]
        for learner in (plain, captured)
    )
    assert len(captures) == (2 if scheme == "TD3" else 1)
    torch.testing.assert_close(actual, expected)
    assert_same_weights(captured, plain)


@pytest.mark.parametrize("scheme", SCHEMES)
def test_learners_copy_learns_as_the_original_does(small, scheme):
    config, learner = learner_for(small, scheme, replace_target_counter=1)
    twin = deepcopy(learner)
    for each in (learner, twin):
        for number in (1, 2):
            each.update(batch_for(config), number)
    torch.testing.assert_close(twin.state_dict(), learner.state_dict(), rtol=0, atol=0)


@pytest.mark.parametrize(("scheme", "compiled"), [*((scheme, False) for scheme in SCHEMES), ("DDQN", True)])
@pytest.mark.parametrize("kind", [0, 1])
def test_learners_rows_of_a_kind_move_only_its_own_weights(small, scheme, compiled, kind):
    config, learner = learner_for(small, scheme, kinds=2, weight_decay=0, update_actor_iter=1, compile=compiled)
    batch, before = batch_for(config), deepcopy(learner)
    for inputs in (batch.observation, getattr(batch, "next_observation", batch.observation)):
        inputs[..., :2] = np.eye(2)[kind]
    learner.update(batch, 1)
    names = [name for name, each in learner.named_modules() if isinstance(each, ByKind) and "target" not in name]
    assert len(names) == {"DQN": 1, "DDQN": 1, "QMIX": 1, "MAPPO": 1, "TD3": 3, "SAC": 3}.get(scheme, 2)
    for name in names:
        pairs = zip(before.get_submodule(name), learner.get_submodule(name), strict=True)
        moved = [not all(map(torch.equal, old.parameters(), new.parameters())) for old, new in pairs]
        assert moved == [kind == 0, kind == 1], name


def test_networks_by_kind_give_each_row_its_kinds_output():
    networks, kinds, actions = by_kind(3, Mlp, 5 + 2, [8], 4), [2, 0, 0, 1], torch.randn(4, 2)
    inputs = torch.cat([torch.eye(3)[kinds], torch.randn(4, 2)], dim=1)
    expected = [mlp(networks[kind], *row) for kind, *row in zip(kinds, inputs, actions, strict=True)]
    torch.testing.assert_close(networks(inputs, actions), torch.stack(expected))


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


@compiled_or_not
def test_rddpg_update_matches_a_step_by_step_one(small, compiled):
    config, learner = learner_for(small, "RDDPG", gamma=0.9, compile=compiled)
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
def test_td3_target_noise_follows_the_bound(small, bound):
    spec = Spec(observation_size=INPUTS, action_low=(-bound,), action_high=(bound,))
    learner = build_learner(ActorConfig(**small, learning_scheme="TD3"), INPUTS, spec, CPU, np.random.default_rng(0))
    rows = torch.zeros(4000, INPUTS)
    noisy = learner.target_action(rows, torch.randn(4000, 1, generator=torch.Generator().manual_seed(0)))
    noisy, plain = (in_task_units(a.numpy(), spec) for a in (noisy, learner.target_actor(rows)))
    assert (noisy - plain).std() == pytest.approx(0.2 * bound, rel=0.05)
    assert np.abs(noisy - plain).max() == pytest.approx(0.5 * bound, rel=1e-3)


@pytest.mark.parametrize(
    ("scheme", "pairs"),
    [
        ("DQN", {"target": "head.q"}),
        ("TD3", {"target_actor": "head.actor", "target_critics": "critics"}),
        ("RDDPG", {"target_head": "head", "target_critic": "critic"}),
        ("SAC", {"target_critics": "critics"}),
        ("QMIX", {"target": "head.q", "target_mixer": "mixer"}),
    ],
)
def test_learners_start_with_separate_targets_equal_to_their_sources(small, scheme, pairs):
    actions = {"action_count": 3} if scheme in ("DQN", "QMIX") else {"action_low": (-1,), "action_high": (1,)}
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
