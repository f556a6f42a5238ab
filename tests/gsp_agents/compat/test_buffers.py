import numpy as np
import pytest
from numpy.testing import assert_array_equal

from gsp_agents.compat import AttentionSequenceReplayBuffer, ReplayBuffer, SequenceReplayBuffer


def numbered(buffer, numbers, done=(), **robot):
    for number in numbers:
        buffer.store_transition([number, 0], number, -number, [number + 1, 0], number in done, **robot)
    return buffer


def chunks(buffer):
    return {tuple(chunk) for chunk in buffer.sample_buffer(300)[0][..., 0].astype(int).tolist()}


@pytest.mark.parametrize(
    ("kind", "shape", "dtype"), [("Discrete", (5,), np.int64), ("Continuous", (5, 1), np.float32)]
)
def test_buffers_replay_gives_the_newest_rows_once_each(kind, shape, dtype):
    buffer = numbered(ReplayBuffer(5, 2, 1, kind), range(8), done=[6])
    state, action, reward, next_state, done = buffer.sample_buffer(5)
    assert (buffer.mem_ctr, buffer.mem_size, sorted(state[:, 0])) == (8, 5, [3, 4, 5, 6, 7])
    assert (action.shape, action.dtype, state.dtype, done.dtype) == (shape, dtype, np.float32, bool)
    assert_array_equal([action.ravel(), -reward, next_state[:, 0] - 1], [state[:, 0]] * 3)
    assert_array_equal(done, state[:, 0] == 6)
    assert_array_equal(buffer.reward_memory, [-5, -6, -7, -3, -4])


def test_buffers_follow_numpys_global_seed():
    buffer, draws = numbered(ReplayBuffer(50, 2, 1, "Discrete"), range(50)), []
    for seed in (1, 1, 2):
        np.random.seed(seed)
        draws.append(buffer.sample_buffer(10)[1].tolist())
    assert draws[0] == draws[1] != draws[2]


def test_buffers_take_no_write_that_would_be_lost():
    buffer = numbered(ReplayBuffer(5, 2, 1, "Discrete"), range(3))
    with pytest.raises(ValueError, match="read-only"):
        buffer.reward_memory[0] = 1
    with pytest.raises(ValueError, match="only be set to 0"):
        buffer.mem_ctr = 2
    buffer.mem_ctr = 0
    assert numbered(buffer, [9]).sample_buffer(1)[1] == [9]
    with pytest.raises(ValueError, match="cannot sample 2 from a buffer of 1"):
        buffer.sample_buffer(2)


@pytest.mark.parametrize(
    ("step", "message"),
    [
        (([1, 2, 3], 0, 0, [1, 2], False), r"state should be 2 number\(s\), but has the shape \(3,\)"),
        (([1, 2], 0, np.nan, [1, 2], False), "reward must be finite"),
    ],
)
def test_buffers_refuse_a_bad_step(step, message):
    buffer = ReplayBuffer(5, 2, 1, "Discrete")
    with pytest.raises(ValueError, match=message):
        buffer.store_transition(*step)
    assert buffer.mem_ctr == 0


def test_buffers_chunks_stay_in_one_episode_and_keep_its_end():
    buffer = numbered(SequenceReplayBuffer(9, 2, 1, 3), range(10), done=[4, 6])
    assert chunks(buffer) == {(0, 1, 2), (2, 3, 4), (7, 8, 9)}
    state, next_state, action, reward, done = buffer.get_current_sequence()
    assert_array_equal([state[:, 0], next_state[:, 0] - 1, action[:, 0], -reward], [[7, 8, 9]] * 4)
    assert (state.dtype, done.tolist()) == (np.float64, [False] * 3)


def test_buffers_chunks_keep_robots_apart_over_the_wrap():
    buffer = SequenceReplayBuffer(3, 2, 1, 2)
    for step in range(5):
        numbered(buffer, [step])
        numbered(buffer, [100 + step], robot="other")
    assert chunks(buffer) == {(100, 101), (2, 3), (102, 103)}


def test_buffers_attention_chunk_has_its_last_label():
    buffer = AttentionSequenceReplayBuffer(2, 3)
    for number in range(7):
        buffer.store_transition([number, 0], number / 2)
    states, labels = buffer.sample_buffer(40)
    assert chunks(buffer) == {(0, 1, 2), (3, 4, 5)}
    assert_array_equal(labels, states[:, -1, 0] / 2)
