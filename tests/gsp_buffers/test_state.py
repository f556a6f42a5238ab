import dataclasses
import errno
import os
from functools import partial

import numpy as np
import pytest

from gsp_buffers import LabelledSequenceBuffer, ReplayBuffer, SequenceBuffer

BUFFERS = {
    "plain": partial(ReplayBuffer, 50, 3, streams=6),
    "n-step": partial(ReplayBuffer, 50, 3, gamma=0.99997, n_step=3, streams=6, priority_exponent=0.6),
    "deep tree": partial(ReplayBuffer, 100_000, 3, streams=6, priority_exponent=0.6),
    "sequence": partial(SequenceBuffer, 50, 3, length=4, streams=6, priority_exponent=0.9),
    "labelled": partial(LabelledSequenceBuffer, 50, 3, length=4, streams=6),
    "single inputs": partial(LabelledSequenceBuffer, 50, 3, length=1, streams=6),
}


@pytest.fixture(params=BUFFERS)
def make_buffer(request):
    return BUFFERS[request.param]


@pytest.fixture
def used(make_buffer, make_traffic):
    buffer = make_buffer(seed=0)
    make_traffic(6).feed(buffer, 10)
    return buffer


def learn(buffer):
    batch = buffer.sample(33)
    if isinstance(buffer, LabelledSequenceBuffer):
        return tuple(batch)
    buffer.update_priorities(batch.index, 3 * np.sin(batch.index))
    return dataclasses.astuple(batch)


@pytest.mark.parametrize("through", ["file", "state"])
def test_state_five_round_trips_equal_an_unbroken_run(make_buffer, make_traffic, assert_same_state, tmp_path, through):
    unbroken, resumed = make_buffer(seed=1), make_buffer(seed=1)
    ours, theirs = make_traffic(6), make_traffic(6)
    for _ in range(5):  # the first trip is of an empty buffer, the last of one that has wrapped
        if through == "file":
            resumed.save(tmp_path / "buffer")
            resumed = type(resumed).load(tmp_path / "buffer")
        else:
            state, resumed = resumed.state(), make_buffer(seed=2)
            make_traffic(6, seed=3).feed(resumed, 30)
            resumed.restore(state)
        assert repr(resumed) == repr(unbroken)
        for _ in range(3):
            ours.feed(unbroken, 4)
            theirs.feed(resumed, 4)
            np.testing.assert_equal(learn(resumed), learn(unbroken))
    assert_same_state(resumed.state(), unbroken.state())


def test_state_keeps_continuous_actions(numbered, tmp_path):
    buffer = ReplayBuffer(10, 1, 2)
    buffer.add(**numbered(1, action=[[0.5, -0.25]]))
    buffer.save(str(tmp_path / "new" / "buffer.npz"))
    assert ReplayBuffer.load(tmp_path / "new" / "buffer.npz").sample(1).action.tolist() == [[0.5, -0.25]]


def test_state_without_a_copy_is_the_same_and_shares_the_rows(used, assert_same_state):
    assert_same_state(used.state(copy=False), used.state())
    assert np.shares_memory(used.state(copy=False)["rows"], used.state(copy=False)["rows"])


def test_state_is_a_detached_copy_fit_for_safetensors(used, make_buffer, make_traffic, assert_same_state):
    safetensors = pytest.importorskip("safetensors.numpy")
    state = used.state()
    stored = safetensors.load(safetensors.save(state))
    assert len(state["rows"]) == len(used)
    assert all(array.flags.c_contiguous for array in state.values())

    other = make_buffer()
    other.restore(state)
    for buffer in (used, other):
        make_traffic(6, seed=1).feed(buffer, 30)
    assert_same_state(state, stored)


def test_state_with_any_entry_missing_or_misshapen_changes_nothing(used, make_buffer, assert_same_state):
    state, target = used.state(), make_buffer()
    before = target.state()
    for name, array in state.items():
        with pytest.raises(ValueError, match=name):
            target.restore({key: value for key, value in state.items() if key != name})
        with pytest.raises(ValueError, match="saved"):
            target.restore(state | {name: array[:-1]})
    assert_same_state(target.state(), before)


@pytest.mark.parametrize(
    ("kind", "name", "value", "message"),
    [
        ("plain", "version", 3, "version is 3, newer"),
        ("plain", "written", -1, "out of range"),
        ("n-step", "priorities", np.nan, "out of range"),
        ("n-step", "priorities", 0, "out of range"),
        ("n-step", "pending_count", 3, "out of range"),
        ("sequence", "latest", 10_000, "out of range"),
    ],
)
def test_state_with_impossible_values_is_refused(make_traffic, kind, name, value, message):
    buffer = BUFFERS[kind]()
    make_traffic(6).feed(buffer, 10)
    state = buffer.state()
    state[name][0] = value
    with pytest.raises(ValueError, match=message):
        buffer.restore(state)


@pytest.mark.parametrize(
    "change",
    [
        {"capacity": 11},
        {"observation_size": 2},
        {"action_size": 1},
        {"gamma": 0.5},
        {"n_step": 2},
        {"streams": 2},
        {"priority_exponent": 0.5},
    ],
)
def test_state_with_other_settings_is_refused(change):
    settings = {"capacity": 10, "observation_size": 1}
    [(name, value)] = change.items()
    with pytest.raises(ValueError, match=f"{name}={value}, but this one has"):
        ReplayBuffer(**settings).restore(ReplayBuffer(**settings | change).state())


def test_state_file_of_another_kind_is_refused(tmp_path):
    ReplayBuffer(10, 1).save(tmp_path / "buffer")
    with pytest.raises(ValueError, match="is a ReplayBuffer, not a SequenceBuffer"):
        SequenceBuffer.load(tmp_path / "buffer")


@pytest.mark.parametrize("damage", ["empty", "cut short", "flipped bit", "text", "one array", "pickle"])
def test_state_damaged_file_is_refused_by_name(numbered, tmp_path, damage):
    buffer, path = ReplayBuffer(1000, 1), tmp_path / "buffer.npz"
    buffer.add(**numbered(1000))
    buffer.save(path)
    whole = path.read_bytes()
    middle = len(whole) // 2
    with path.open("wb") as file:
        match damage:
            case "cut short":
                file.write(whole[:middle])
            case "flipped bit":
                file.write(whole[:middle] + bytes([whole[middle] ^ 1]) + whole[middle + 1 :])
            case "text":
                file.write(b"capacity: 1000")
            case "one array":
                np.save(file, np.zeros(3))
            case "pickle":
                np.savez(file, **buffer.state() | {"rows": np.array([{}])})
    with pytest.raises(ValueError, match=r"buffer\.npz: it is damaged"):
        ReplayBuffer.load(path)


def test_state_file_survives_a_failed_save(numbered, tmp_path, monkeypatch):
    def full_disk(descriptor):
        raise OSError(errno.ENOSPC, "no space left")

    buffer, path = ReplayBuffer(10, 1), tmp_path / "buffer.npz"
    buffer.save(path)
    buffer.add(**numbered(3))
    monkeypatch.setattr(os, "fsync", full_disk)
    with pytest.raises(OSError, match=r"no space left: .*buffer\.npz"):
        buffer.save(path)
    assert len(ReplayBuffer.load(path)) == 0
    assert list(tmp_path.iterdir()) == [path]
