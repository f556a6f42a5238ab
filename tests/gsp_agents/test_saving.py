"""Saves and exports that fail, and files that are damaged."""

import errno
import json
import math
import os
import re
import resource
from contextlib import contextmanager

import numpy as np
import pytest
import torch
from safetensors import safe_open
from safetensors.numpy import load_file, save_file

from gsp_agents import Actor, Head, Learner, Parts, Spec, TrainingLoop, Update, onnx_export, storage
from gsp_buffers import ReplayBuffer

EXPORTED = ("policy.onnx", "message.onnx", "policy.json")


@contextmanager
def room_for(size):
    """Writes fail past this many bytes of a file, as on a full disk."""
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (size, limits[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)


def contents(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir()}


@pytest.fixture
def quick_graphs(monkeypatch):
    """The conversion takes seconds, and has its own tests. These graphs are 1,000 bytes an output."""
    monkeypatch.setattr(onnx_export, "_convert", lambda graph, inputs, outputs, pooled: bytes(1000 * len(outputs)))


def test_full_disk_names_the_file_and_leaves_the_earlier_one(swarm, tmp_path):
    loop = swarm()
    for name, saver in {"actor": loop.actor, "loop": loop}.items():
        saver.save(tmp_path / name)
        before = contents(tmp_path)
        loop.run(loop.actor.steps + 15)
        with pytest.raises(OSError, match="too large") as failure, room_for(1500):
            saver.save(tmp_path / name)
        assert (failure.value.errno, failure.value.filename) == (errno.EFBIG, str(tmp_path / name))
        assert contents(tmp_path) == before


@pytest.mark.usefixtures("quick_graphs")
def test_export_replaces_a_policy_whole_or_not_at_all(swarm, tmp_path):
    plain, predicting = swarm().actor, swarm(gsp=True).actor
    plain.export_onnx(tmp_path)
    before = contents(tmp_path)
    with pytest.raises(OSError, match="too large") as raised, room_for(1500):
        predicting.export_onnx(tmp_path)
    assert (raised.value.errno, raised.value.filename) == (errno.EFBIG, str(tmp_path / "policy.onnx"))
    assert contents(tmp_path) == before
    predicting.export_onnx(tmp_path)
    assert contents(tmp_path).keys() == set(EXPORTED)
    plain.export_onnx(tmp_path)
    assert contents(tmp_path) == before


def test_saved_file_is_as_readable_as_any_other(swarm, tmp_path):
    swarm().actor.save(tmp_path / "actor")
    (tmp_path / "other").touch()
    assert (tmp_path / "actor").stat().st_mode == (tmp_path / "other").stat().st_mode


@pytest.mark.usefixtures("quick_graphs")
@pytest.mark.parametrize("value", [math.nan, math.inf])
def test_weight_that_is_not_finite_replaces_nothing(swarm, tmp_path, value):
    actor = swarm().actor
    actor.save(tmp_path / "actor")
    actor.export_onnx(tmp_path)
    before = contents(tmp_path)
    next(actor.policy.parameters()).detach()[0, 0] = value
    for write in (lambda: actor.save(tmp_path / "actor"), lambda: actor.export_onnx(tmp_path)):
        with pytest.raises(FloatingPointError, match=r"layers\.0\.weight are no longer finite"):
            write()
    assert contents(tmp_path) == before


class Still(Head):
    def __init__(self):
        super().__init__()
        self.weight = torch.nn.Parameter(torch.ones(()))

    def forward(self, inputs, memory):
        return torch.zeros(len(inputs), dtype=int), memory


class Careless(Learner):
    """Its loss is infinite, and still attached to its graph."""

    def __init__(self, config, inputs, spec, device):
        super().__init__(device)
        self.head = Still()

    def update(self, batch, number, lr_share=1.0):
        return Update({"loss": self.head.weight * math.inf}, self.head.weight * torch.ones(len(batch.index)))


def test_loss_keeps_no_graph_and_is_not_saved_unless_finite(small, transport, tmp_path):
    environment = transport()
    actor = Actor(small | {"priority_exponent": 0.5}, environment.spec, Parts(learner=Careless))
    loop = TrainingLoop(actor, environment)
    loop.run(30)
    assert not actor.learn()["loss"].requires_grad
    with pytest.raises(FloatingPointError, match="train/loss is no longer finite"):
        loop.save(tmp_path / "loop")
    assert not contents(tmp_path)


def test_flipped_bit_anywhere_is_refused_or_changes_no_value(tmp_path):
    path, groups = tmp_path / "file", {"a": {"x": np.float32([1, 2]), "y": np.array(3)}, "b": {"z": np.ones(2, bool)}}
    storage.write(path, "thing", {"steps": 12}, groups)
    whole, refusals = path.read_bytes(), []
    for place in range(len(whole)):
        path.write_bytes(whole[:place] + bytes([whole[place] ^ 1]) + whole[place + 1 :])
        try:
            header, found = storage.read(path, "thing")
        except ValueError as error:
            refusals.append(str(error))
        else:
            np.testing.assert_equal((header["steps"], found), (12, groups))
    assert len(refusals) > 0.9 * len(whole)
    assert all(refusal.startswith(str(path)) for refusal in refusals)


@pytest.mark.parametrize("damage", ["empty", "cut short", "flipped bit"])
def test_damaged_actor_is_named_and_changes_nothing(swarm, tmp_path, damage):
    loop, actor, path = swarm(), swarm().actor, tmp_path / "damaged"
    loop.run(30)
    loop.actor.save(path)
    whole = bytearray(path.read_bytes())
    whole[len(whole) // 2] ^= damage == "flipped bit"
    path.write_bytes(whole[: {"empty": 0, "cut short": -1}.get(damage)])
    actor.save(tmp_path / "before")
    with pytest.raises(ValueError, match=re.escape(f"{path} is damaged")):
        actor.restore(path)
    actor.save(tmp_path / "after")
    assert (tmp_path / "after").read_bytes() == (tmp_path / "before").read_bytes()


def test_actor_without_checksums_loads_only_in_format_1(small, tmp_path):
    actor, path = Actor(small, Spec(observation_size=4, action_count=2)), tmp_path / "actor"
    actor.save(path)
    with safe_open(path, "numpy") as file:
        header = json.loads(file.metadata()["gsp_agents"])
    del header["checksums"]
    save_file(load_file(path), path, {"gsp_agents": json.dumps(header)})
    with pytest.raises(ValueError, match="is damaged: it has no checksums"):
        Actor.load(path, device="cpu")
    save_file(load_file(path), path, {"gsp_agents": json.dumps(header | {"format_version": 1})})
    assert Actor.load(path, device="cpu").config == actor.config


def test_folder_in_place_of_a_file_is_named(tmp_path):
    with pytest.raises(IsADirectoryError, match=tmp_path.name):
        Actor.load(tmp_path)


@pytest.mark.usefixtures("quick_graphs")
@pytest.mark.parametrize("name", EXPORTED)
def test_export_replaces_no_file_that_it_did_not_write(swarm, tmp_path, name):
    (tmp_path / name).write_text('{"Version": "mine"}')
    before = contents(tmp_path)
    with pytest.raises(FileExistsError, match=f"{name} is not part of an exported policy"):
        swarm(gsp=True).actor.export_onnx(tmp_path)
    assert contents(tmp_path) == before


@pytest.mark.usefixtures("quick_graphs")
def test_export_deletes_no_file_that_it_did_not_write(swarm, tmp_path):
    (tmp_path / "message.onnx").write_text("mine")
    for _ in range(2):
        swarm().actor.export_onnx(tmp_path)
    assert (tmp_path / "message.onnx").read_text() == "mine"


def test_save_keeps_a_private_file_private_and_replaces_no_pipe(swarm, tmp_path):
    os.mkfifo(tmp_path / "pipe")
    (tmp_path / "private").touch(0o600)
    for saver in (swarm().actor, ReplayBuffer(10, 1)):
        saver.save(tmp_path / "private")
        with pytest.raises(FileExistsError, match=r"Not a regular file.*pipe"):
            saver.save(tmp_path / "pipe")
        assert ((tmp_path / "private").stat().st_mode & 0o777, (tmp_path / "pipe").is_fifo()) == (0o600, True)
