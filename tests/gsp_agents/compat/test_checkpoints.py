"""Files in GSP-RL's layouts are written here from random arrays, and run by numpy alone."""

import errno
import os
from collections import OrderedDict

import numpy as np
import pytest
import torch
from numpy.testing import assert_allclose

from gsp_agents.compat import checkpoints


class Files:
    def __init__(self, folder):
        self.path, self.rng, self.arrays = folder / "Episode_10", np.random.default_rng(2), {}

    def linear(self, name, inputs, outputs):
        weight = self.rng.normal(0, inputs**-0.5, (outputs, inputs))
        return {f"{name}.weight": weight, f"{name}.bias": self.rng.normal(0, 0.1, outputs)}

    def write(self, name, arrays, **options):
        self.arrays[name] = arrays
        state = OrderedDict((key, torch.tensor(array, dtype=torch.float32)) for key, array in arrays.items())
        torch.save(state, f"{self.path}_{name}", **options)
        return arrays

    def mlp(self, name, last, inputs, outputs, widths=(400, 300)):
        layers = self.linear("fc1", inputs, widths[0]) | self.linear("fc2", *widths)
        return self.write(name, layers | self.linear(last, widths[1], outputs))

    def q(self, name="DQN", inputs=5):
        return self.mlp(name, "fc3", inputs, 2, (64, 128))

    def actor_critic(self, pattern, critics, last, inputs, outputs):
        for target in ("", "target_"):
            self.mlp(pattern.format(f"{target}actor"), "mu", inputs, outputs)
            for critic in critics:
                self.mlp(pattern.format(target + critic), last, inputs + outputs, 1)


@pytest.fixture(params=["cpu", "cuda:0"])
def files(request, tmp_path, monkeypatch):
    """All that marks a file as saved on a GPU is the tag on each storage."""
    monkeypatch.setattr(torch.serialization, "location_tag", lambda storage: request.param)
    files = Files(tmp_path)
    yield files
    if request.param != "cpu":
        with pytest.raises(RuntimeError, match="CUDA"):
            torch.load(next(tmp_path.iterdir()))


def linear(arrays, name, x):
    return x @ arrays[f"{name}.weight"].T + arrays[f"{name}.bias"]


def mlp(arrays, last, x):
    return linear(arrays, last, linear(arrays, "fc2", linear(arrays, "fc1", x).clip(0)).clip(0))


def lstm_from_rest(arrays, x):
    """With no state before it, the forget gate and the recurrent weights drop out."""
    x = linear(arrays, "embedding", x)
    for layer in range(2):
        gates = (
            x @ arrays[f"ee.weight_ih_l{layer}"].T + arrays[f"ee.bias_ih_l{layer}"] + arrays[f"ee.bias_hh_l{layer}"]
        )
        into, _, cell, out = np.split(gates, 4, axis=-1)
        x = np.tanh(np.tanh(cell) / (1 + np.exp(-into))) / (1 + np.exp(-out))
    return linear(arrays, "meta_layer", x)


def attention(arrays, window):
    def norm(name, x):
        unit = (x - x.mean(1, keepdims=True)) / np.sqrt(x.var(1, keepdims=True) + 1e-5)
        return unit * arrays[f"layers.0.{name}.weight"] + arrays[f"layers.0.{name}.bias"]

    def two_layers(name, x):
        return linear(arrays, f"{name}.2", linear(arrays, f"{name}.0", x).clip(0))

    x = two_layers("word_embedding", window) + arrays["position_embedding.weight"]
    heads = []
    for head in np.split(x, 8, axis=1):
        shares = np.exp(head @ head.T / 16)
        heads.append(shares / shares.sum(1, keepdims=True) @ head)
    x = norm("norm1", x + linear(arrays, "layers.0.attention.fc_out", np.hstack(heads)))
    x = norm("norm2", x + two_layers("layers.0.feed_forward", x))
    return np.tanh(linear(arrays, "fc_out", x.ravel()))


def output(network, *inputs):
    return network(*(torch.tensor(each, dtype=torch.float32) for each in inputs)).detach().numpy()


@pytest.mark.parametrize("scheme", ["DQN", "DDQN"])
def test_checkpoints_q_layout_gives_the_reference(make, files, scheme):
    arrays, actor = files.q(scheme, 4), make(scheme)
    actor.load_model(files.path)
    states = files.rng.normal(size=(50, 4))
    values = mlp(arrays, "fc3", states)
    assert set(values.argmax(1)) == {0, 1}
    assert [actor.choose_action(state, actor.networks, test=True) for state in states] == values.argmax(1).tolist()
    for key in ("q_eval", "q_next"):
        assert_allclose(output(actor.networks[key], states), values, atol=1e-5)


@pytest.mark.parametrize(
    ("scheme", "critics", "last"),
    [("DDPG", {"critic": "critic_1"}, "q"), ("TD3", {"critic_1": "critic_1", "critic_2": "critic_2"}, "q1")],
)
def test_checkpoints_actor_critic_layout_gives_the_reference(make, files, scheme, critics, last):
    files.actor_critic("{}_7_" + scheme, critics.values(), last, 4, 2)
    actor = make(scheme)
    actor.load_model(files.path)
    states, actions = files.rng.normal(size=(9, 4)), files.rng.normal(size=(9, 2))
    chosen = [actor.choose_action(state, actor.networks, test=True) for state in states]
    assert_allclose(chosen, 2 * np.tanh(mlp(files.arrays[f"actor_7_{scheme}"], "mu", states)), atol=1e-5)
    expected = 2 * np.tanh(mlp(files.arrays[f"target_actor_7_{scheme}"], "mu", states))
    assert_allclose(output(actor.networks["target_actor"], states), expected, atol=1e-5)
    for target in ("", "target_"):
        for key, name in critics.items():
            expected = mlp(files.arrays[f"{target}{name}_7_{scheme}"], last, np.hstack([states, actions]))
            assert_allclose(output(actor.networks[target + key], states, actions), expected, atol=1e-5)


def test_checkpoints_mlp_predictor_keeps_the_policys_bound_through_a_save(make, files):
    files.q()
    files.actor_critic("{}_7_DDPG_intention", ["critic_1"], "q", 3, 1)
    gsp_input = files.rng.normal(size=(9, 3)) * 3
    expected = 2 * np.tanh(mlp(files.arrays["actor_7_DDPG_intention"], "mu", gsp_input))
    assert abs(expected).max() > 0.5
    for _ in range(2):
        actor = make("DQN", "mlp")
        actor.load_model(files.path)
        assert_allclose([actor.choose_action(row, actor.gsp_networks, True) for row in gsp_input], expected, atol=1e-5)
        actor.save_model(files.path)


def test_checkpoints_one_networks_file_decides_its_bound(make, tmp_path):
    Files(tmp_path).mlp("actor_7_DDPG_intention", "mu", 3, 1)
    network = make("DQN", "mlp").gsp_networks["actor"]
    network.save_checkpoint(tmp_path / "ours", True)
    for name, bound in {"Episode_10": 2.0, "ours": 0.5}.items():
        network.load_checkpoint(tmp_path / name, True)
        assert network.min_max_action == bound


def test_checkpoints_recurrent_layout_gives_the_reference(make, files):
    files.q()
    files.actor_critic("recurrent_{}_7_DDPG_intention", ["critic"], "q", 5, 1)
    encoder = files.linear("embedding", 3, 6) | files.linear("meta_layer", 8, 5)
    for layer, inputs in enumerate([6, 8]):
        shapes = {"weight_ih": (32, inputs), "weight_hh": (32, 8), "bias_ih": 32, "bias_hh": 32}
        encoder |= {f"ee.{name}_l{layer}": files.rng.normal(size=shape) for name, shape in shapes.items()}
    files.write("recurrent_Enviroment_Encoder_intention", encoder)
    actor = make("DQN", "recurrent")
    actor.load_model(files.path)
    window = files.rng.normal(size=(3, 3))
    top = files.arrays["recurrent_actor_7_DDPG_intention"]
    expected = 2 * np.tanh(mlp(top, "mu", lstm_from_rest(encoder, window)))[:, None]
    assert_allclose(actor.choose_action(window.tolist(), actor.gsp_networks, True), expected, atol=1e-5)


def test_checkpoints_attention_layout_gives_the_reference(make, files):
    files.q()
    arrays = {"position_embedding.weight": files.rng.normal(size=(3, 256))}
    for name, sizes in {
        "word_embedding.0": (3, 256),
        "word_embedding.2": (256, 1),
        "layers.0.attention.fc_out": (256, 256),
        "layers.0.feed_forward.0": (256, 1024),
        "layers.0.feed_forward.2": (1024, 256),
        "fc_out": (768, 1),
    }.items():
        arrays |= files.linear(name, *sizes)
    for name in ("values", "keys", "query"):
        arrays[f"layers.0.attention.{name}.weight"] = files.rng.normal(size=(32, 32))
    for name in ("norm1.weight", "norm1.bias", "norm2.weight", "norm2.bias"):
        arrays[f"layers.0.{name}"] = files.rng.normal(0, 0.7, 256)
    files.write("Attention_Encoder", arrays)
    actor = make("DQN", "attention")
    actor.load_model(files.path)
    steps = np.vstack([np.zeros((2, 3)), files.rng.normal(size=(6, 3))])
    found = [actor.choose_action(row, actor.gsp_networks) for row in steps[2:]]
    assert_allclose(found, [[0.5 * attention(arrays, steps[at : at + 3])] for at in range(6)], atol=1e-5)


def test_checkpoints_from_before_torchs_zip_format_load(make, tmp_path):
    files, actor = Files(tmp_path), make("DQN")
    arrays = files.write("DQN", files.q(inputs=4), _use_new_zipfile_serialization=False)
    actor.load_model(str(files.path))
    assert_allclose(actor.networks["q_eval"].fc3.bias.detach(), arrays["fc3.bias"], atol=1e-6)


class Trap:
    def __init__(self, folder):
        self.folder = folder

    def __reduce__(self):
        return os.mkdir, (str(self.folder),)


def changed(changes):
    return lambda file: torch.save(torch.load(file) | changes, file)


def flip_a_weights_bit(file):
    whole = bytearray(file.read_bytes())
    whole[whole.index(torch.load(file)["fc2.weight"].numpy().tobytes())] ^= 1
    file.write_bytes(whole)


def with_extras(**extras):
    def rewrite(file):
        state = torch.load(file)
        state._metadata["gsp_agents"] |= extras
        torch.save(state, file)

    return rewrite


@pytest.mark.parametrize(
    ("corrupt", "message"),
    [
        (lambda file: torch.save({"fc1.weight": Trap(file.parent / "sprung")}, file), "could run code"),
        (lambda file: file.unlink(), "is missing"),
        (lambda file: file.write_bytes(b""), "cut short"),
        (lambda file: file.write_bytes(file.read_bytes()[:5000]), "cut short"),
        (flip_a_weights_bit, "damaged"),
        (lambda file: torch.save([1, 2], file), "not a state dict"),
        (changed({"q.bias": torch.zeros(3)}), r"q.bias is \(3,\) in it, and \(1,\) here"),
        (changed({"q.bias": torch.tensor([np.nan])}), "NaN or infinite values in q.bias"),
        (changed({"ln1.weight": torch.ones(400)}), "layers that this network lacks: ln1"),
        (with_extras(format_version=checkpoints.FORMAT_VERSION + 1), "newer than this release"),
        (with_extras(progress={"epsilon": -1}), "damaged training state"),
        (with_extras(moments={0: {"step": torch.zeros(())}}), "optimizer that does not fit"),
    ],
)
def test_checkpoints_bad_file_is_named_and_changes_nothing(make, weights, tmp_path, corrupt, message):
    make("DDPG").save_model(tmp_path / "m")
    corrupt(tmp_path / "m_target_critic_1_7_DDPG")
    actor = make("DDPG")
    before = weights(actor)
    with pytest.raises((ValueError, FileNotFoundError), match=f"m_target_critic_1_7_DDPG .*{message}"):
        actor.load_model(tmp_path / "m")
    torch.testing.assert_close(weights(actor), before, rtol=0, atol=0)
    assert not (tmp_path / "sprung").exists()


@pytest.mark.parametrize(("scheme", "predictor"), [("DDQN", "attention"), ("DDPG", "mlp"), ("TD3", None)])
def test_checkpoints_resumed_actor_learns_like_an_unbroken_one(make, fill, weights, tmp_path, scheme, predictor):
    unbroken, resumed = fill(make(scheme, predictor)), fill(make(scheme, predictor))
    for _ in range(3):  # The next update copies the Q network to its target, which no file holds.
        unbroken.learn()
    unbroken.save_model(tmp_path / "new" / "m")
    resumed.load_model(tmp_path / "new" / "m")
    for actor in (unbroken, resumed):
        np.random.seed(5)
        actor.learn()
        actor.learn()
    torch.testing.assert_close(weights(resumed), weights(unbroken), rtol=0, atol=0)
    assert resumed.epsilon == unbroken.epsilon


@pytest.mark.parametrize(("scheme", "predictor"), [("RDDPG", None), ("DQN", "recurrent")])
def test_checkpoints_keep_the_trained_encoder_and_not_its_target(make, fill, tmp_path, scheme, predictor):
    saved, loaded = fill(make(scheme, predictor)), make(scheme, predictor)
    saved.learn()
    saved.save_model(tmp_path / "m")
    loaded.load_model(tmp_path / "m")
    ours, theirs = (actor.gsp_networks or actor.networks for actor in (saved, loaded))
    assert not torch.equal(ours["actor"].ee.meta_layer.bias, ours["target_actor"].ee.meta_layer.bias)
    torch.testing.assert_close(theirs["actor"].state_dict(), ours["actor"].state_dict(), rtol=0, atol=0)


def test_checkpoints_of_actors_that_share_a_path_stay_apart(make, tmp_path):
    actors = [make("DQN", id=number) for number in range(3)]
    for actor in actors * 2:
        actor.save_model(tmp_path / "m")
    assert sorted(file.name for file in tmp_path.iterdir()) == ["m_DQN", "m_DQN_1", "m_DQN_2"]
    for actor in actors:
        twin = make("DQN", id=actor.id)
        twin.load_model(tmp_path / "m")
        assert torch.equal(twin.networks["q_eval"].fc1.weight, actor.networks["q_eval"].fc1.weight)


def test_checkpoints_failed_save_leaves_the_old_files(make, tmp_path, monkeypatch):
    make("DDPG").save_model(tmp_path / "m")
    before = {file: file.read_bytes() for file in tmp_path.iterdir()}
    syncs = [os.fsync, os.fsync]

    def until_full(descriptor):
        if not syncs:
            raise OSError(errno.ENOSPC, "No space left on device")
        syncs.pop()(descriptor)

    monkeypatch.setattr(os, "fsync", until_full)
    with pytest.raises(OSError, match=r"No space .*m_critic_1_7_DDPG"):
        make("DDPG").save_model(tmp_path / "m")
    diverged = make("DDPG")
    diverged.networks["critic"].q.bias.detach()[0] = np.nan
    with pytest.raises(FloatingPointError, match=r"q\.bias"):
        diverged.save_model(tmp_path / "m")
    assert {file: file.read_bytes() for file in tmp_path.iterdir()} == before
