import numpy as np
import pytest

from gsp_buffers import ReplayBuffer, Rollout, RolloutBuffer

SIZES = {"streams": 3, "agents": 2, "mask_size": 3, "memory_size": 1, "state_size": 1}


def rows_at(time, streams):
    """Arguments for `add`, from which each row's stream and time can be read."""
    agents = np.ones((len(streams), 2))
    return {
        "observation": np.reshape([[[stream, time]] * 2 for stream in streams], (-1, 2, 2)),
        "action": (time * agents).astype(int),
        "log_prob": -time * agents,
        "reward": 10 * time * agents,
        "completed": agents * (time > 0),
        "terminated": agents * [time == 2, False],
        "present": agents,
        "streams": streams,
        "action_mask": agents[..., None] * (np.arange(3) != time % 3),
        "memory": 2 * time * agents[..., None],
        "state": 3 * time * agents[:, :1],
    }


def filled(steps, length=3):
    buffer = RolloutBuffer(length, 2, **SIZES)
    for time in range(steps):
        buffer.add(**rows_at(time, [2, 0, 1]))
    return buffer


def steps_of(rollout):
    """Each stream's valid steps as (time, next time)."""
    times, valid = rollout.observation[:, :, 0, 1], rollout.valid[:, :, 0]
    return [[(times[t, w], times[t + 1, w]) for t in np.flatnonzero(valid[:, w])] for w in range(valid.shape[1])]


def test_rollout_pairs_each_action_with_the_reward_that_followed():
    assert not filled(3).full
    assert filled(4).full
    rollout = filled(4).drain()
    assert rollout.observation[:, :, 0].tolist() == [[[stream, time] for stream in range(3)] for time in range(4)]
    assert (rollout.memory[:, 1, 0, 0].tolist(), rollout.state[:, 1, 0].tolist()) == ([0, 2, 4, 6], [0, 3, 6, 9])
    assert (rollout.action[:, 1, 0].tolist(), rollout.log_prob[:, 1, 0].tolist()) == ([0, 1, 2], [0, -1, -2])
    assert rollout.reward[:, 1, 0].tolist() == [10, 20, 30]
    assert rollout.terminated[:, 1].tolist() == [[False, False], [True, False], [False, False]]
    np.testing.assert_array_equal(rollout.action_mask[:, 1, 0], ~np.eye(3, dtype=bool))
    assert (rollout.action.dtype, rollout.valid.dtype, rollout.reward.dtype) == (np.int64, bool, np.float32)


def test_rollout_keeps_continuous_actions_and_needs_no_options():
    buffer, flags = RolloutBuffer(1, 1, 2), {"completed": [[True]], "terminated": [[False]], "present": [[True]]}
    for _ in range(2):
        buffer.add([[[0]]], [[[0.5, -3]]], [[0]], reward=[[1]], **flags)
    rollout = buffer.drain()
    assert (rollout.action.tolist(), rollout.action_mask) == ([[[[0.5, -3]]]], None)
    assert (rollout.memory.shape, rollout.state.shape) == ((2, 1, 1, 0), (2, 1, 0))


def test_rollout_pads_slow_streams_and_carries_their_last_rows_on():
    buffer = RolloutBuffer(3, 2, **SIZES)
    for time, streams in enumerate([[0, 1], [0, 1], [0], [], [0]]):
        buffer.add(**rows_at(time, streams))
    first = buffer.drain()
    assert steps_of(first) == [[(0, 1), (1, 2), (2, 4)], [(0, 1)], []]
    assert first.present[:, :, 0].sum(axis=0).tolist() == [4, 2, 0]
    assert steps_of(buffer.drain()) == [[], [], []]
    buffer.add(**rows_at(5, [1, 2]))
    assert steps_of(buffer.drain()) == [[], [(1, 5)], []]


@pytest.mark.parametrize("steps", [6, 13])
def test_rollout_keeps_the_newest_steps_if_nobody_drains_it(steps):
    buffer = filled(steps)
    assert buffer.full
    assert steps_of(buffer.drain()) == [[(time, time + 1) for time in range(steps - 5, steps - 1)]] * 3
    assert not buffer.full


def test_rollout_never_joins_steps_across_overwritten_rows():
    buffer = filled(2)
    for time in range(2, 20):
        buffer.add(**rows_at(time, [0]))
    buffer.add(**rows_at(2, [1]))
    assert steps_of(buffer.drain()) == [[(time, time + 1) for time in range(6, 19)], [], []]


@pytest.mark.parametrize(("gamma", "gae_lambda"), [(0.9, 0.8), (1, 1), (0.9, 0), (0, 0.5)])
def test_rollout_advantages_match_a_naive_sum(gamma, gae_lambda):
    rng, rollout = np.random.default_rng(0), filled(13, length=12).drain()
    rollout.reward, values = rng.standard_normal((12, 3, 2), np.float32), rng.standard_normal((13, 3, 2), np.float32)
    rollout.valid, rollout.terminated = rng.random((12, 3, 2)) < 0.8, rng.random((12, 3, 2)) < 0.2
    expected = np.zeros((12, 3, 2))
    for start, *agent in np.ndindex(12, 3, 2):
        for t in range(start, 12):
            if not rollout.valid[t, *agent]:
                break
            ahead = 0 if rollout.terminated[t, *agent] else gamma * values[t + 1, *agent]
            error = rollout.reward[t, *agent] + ahead - values[t, *agent]
            expected[start, *agent] += (gamma * gae_lambda) ** (t - start) * error
            if rollout.terminated[t, *agent]:
                break
    np.testing.assert_allclose(rollout.advantages(values, gamma, gae_lambda), expected, atol=1e-5)


def test_rollout_advantages_ignore_the_values_of_absent_agents():
    rollout, values = filled(4).drain(), np.ones((4, 3, 2), np.float32)
    rollout.present[3], rollout.valid[2] = False, False
    expected, values[3] = rollout.advantages(values, 0.9, 0.9), np.nan
    np.testing.assert_array_equal(rollout.advantages(values, 0.9, 0.9), expected)


@pytest.mark.parametrize(
    ("shape", "gamma", "gae_lambda", "name"),
    [((4, 1, 1), 0.9, 0.9, "values"), ((3, 3, 2), 0.9, 0.9, "values"), ((4, 3, 2), 0.9, 95, "gae_lambda")],
)
def test_rollout_advantages_refuse_bad_arguments(shape, gamma, gae_lambda, name):
    with pytest.raises(ValueError, match=f"{name} must"):
        filled(4).drain().advantages(np.zeros(shape, np.float32), gamma, gae_lambda)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"observation": 1.0}, "observation must have shape"),
        ({"observation": np.zeros((2, 2, 3))}, r"observation must have shape \[2, 2, 2\]"),
        ({"reward": np.zeros(2)}, "reward must have shape"),
        ({"reward": [["a", "b"]] * 2}, "reward must hold real numbers"),
        ({"log_prob": [[0, 0], [0, -np.inf]]}, "log_prob must be finite, but row 1"),
        ({"state": [[np.nan], [0]]}, "state must be finite, but row 0"),
        ({"action": np.full((2, 2), 0.5)}, "action must be a whole number"),
        ({"action": np.full((2, 2), 2**24 + 1)}, "action must be a whole number"),
        ({"action_mask": None}, "action_mask must be given if, and only if, the buffer has a mask_size"),
        ({"memory": None}, "memory must be given if, and only if, the buffer has a memory_size"),
        ({"streams": [1, 1]}, "streams must be distinct"),
        ({"streams": [0, 3]}, "streams must be at least 0 and below 3"),
        ({"streams": [0]}, "one id per row"),
    ],
)
def test_rollout_bad_rows_change_nothing(changes, message, assert_same_state):
    buffer = filled(2)
    with pytest.raises(ValueError, match=message):
        buffer.add(**rows_at(2, [0, 1]) | changes)
    assert_same_state(buffer.state(), filled(2).state())


@pytest.mark.parametrize("name", ["length", "observation_size", "action_size", *SIZES])
def test_rollout_refuses_bad_sizes(name):
    with pytest.raises(ValueError, match=f"{name} must be a whole number"):
        RolloutBuffer(**{"length": 3, "observation_size": 2, name: 0})


def test_rollout_refuses_masks_for_continuous_actions():
    with pytest.raises(ValueError, match="give one of them"):
        RolloutBuffer(3, 2, 2, mask_size=3)


def test_rollout_refuses_to_drain_nothing():
    with pytest.raises(ValueError, match="empty"):
        filled(0).drain()


@pytest.mark.parametrize("steps", [0, 2, 8])
def test_rollout_resumes_from_a_file_or_a_state(steps, tmp_path, assert_same_state):
    original, restored = filled(steps), filled(1)
    original.save(tmp_path / "saved")
    restored.restore(original.state())
    rollouts = []
    for buffer in (original, restored, RolloutBuffer.load(tmp_path / "saved")):
        buffer.add(**rows_at(steps, [1]))
        rollout = buffer.drain()
        rollouts.append({name: getattr(rollout, name) for name in Rollout.__slots__} | buffer.state())
        assert_same_state(rollouts[0], rollouts[-1])


def test_rollout_refuses_another_buffers_state(assert_same_state):
    buffer = filled(2)
    for other, message in ((filled(2, length=4), "length=4"), (ReplayBuffer(10, 2), "not a RolloutBuffer")):
        with pytest.raises(ValueError, match=message):
            buffer.restore(other.state())
    assert_same_state(buffer.state(), filled(2).state())
