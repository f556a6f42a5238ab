import numpy as np
import pytest

from gsp_buffers import ReplayBuffer


def expected_transitions(steps, n, gamma):
    for step in steps:
        span = step.episode.steps[step.place : step.place + n]
        if len(span) == n or step.episode.over:
            total = sum(gamma**k * later.reward for k, later in enumerate(span))
            discount = 0.0 if span[-1].terminated else gamma ** len(span)
            yield tuple(step.observation), np.hstack([step.action, total, span[-1].next_observation, discount])


def held(buffer):
    return set(buffer.sample(2000).observation[:, 0].tolist())


@pytest.mark.parametrize("action_size", [None, 2])
@pytest.mark.parametrize(("n", "gamma"), [(1, 0.9), (2, 1.0), (3, 0.9), (3, 0.0), (8, 0.99)])
def test_replay_n_step_matches_plain_python(make_traffic, n, gamma, action_size):
    buffer = ReplayBuffer(1000, 3, action_size, gamma=gamma, n_step=n, streams=6, seed=0)
    traffic = make_traffic(6, action_size)
    traffic.feed(buffer, 120)
    expected = dict(expected_transitions(traffic.steps, n, gamma))

    batch = buffer.sample(8000)
    rows = np.column_stack([batch.action, batch.reward, batch.next_observation, batch.discount])
    found = dict(zip(map(tuple, batch.observation.tolist()), rows, strict=True))
    assert len(buffer) == len(expected)
    assert found.keys() == expected.keys()
    np.testing.assert_allclose([found[key] for key in expected], list(expected.values()), rtol=1e-6, atol=1e-6)


@pytest.mark.parametrize(
    ("ending", "discounts"),
    [("truncated", [0.25, 0.25, 0.5]), ("cut", [0.25, 0.25, 0.5]), ("terminated", [0.25, 0, 0])],
)
def test_replay_bootstraps_a_time_out_but_not_a_termination(numbered, ending, discounts):
    buffer = ReplayBuffer(10, 1, gamma=0.5, n_step=2, seed=0)
    buffer.add(**numbered(1, 0, reward=[1]))
    buffer.add(**numbered(1, 1, reward=[2]))
    buffer.add(**numbered(1, 2, reward=[4], **({} if ending == "cut" else {ending: [True]})))
    buffer.cut([0])
    buffer.add(**numbered(1, 100, reward=[1000]))

    batch = buffer.sample(100)
    step = batch.observation[:, 0].astype(int)
    assert len(buffer) == 3
    assert (batch.reward == np.array([2, 4, 4])[step]).all()
    assert (batch.next_observation[:, 0] == np.array([2, 3, 3])[step]).all()
    assert (batch.discount == np.array(discounts)[step]).all()


@pytest.mark.parametrize("priority_exponent", [0.0, 0.6])
@pytest.mark.parametrize("sizes", [[4], [10], [7, 7], [25], [3, 25, 0, 4], [1] * 13])
def test_replay_keeps_the_newest_rows(numbered, sizes, priority_exponent):
    buffer = ReplayBuffer(10, 1, priority_exponent=priority_exponent, seed=0)
    total = 0
    for size in sizes:
        buffer.add(**numbered(size, total))
        total += size
    assert len(buffer) == min(total, 10)
    assert held(buffer) == set(range(max(total - 10, 0), total))


def test_replay_flush_may_exceed_the_capacity(numbered):
    buffer = ReplayBuffer(2, 1, n_step=5, seed=0)
    for step in range(4):
        buffer.add(**numbered(1, step))
    buffer.cut([0])
    assert held(buffer) == {2, 3}


@pytest.mark.parametrize("priority_exponent", [0.0, 0.6])
def test_replay_draws_the_last_row_as_often_as_the_others(numbered, priority_exponent):
    buffer = ReplayBuffer(100, 1, priority_exponent=priority_exponent, seed=0)
    buffer.add(**numbered(3))
    np.testing.assert_allclose(np.bincount(buffer.sample(10_000).index) / 10_000, [1 / 3] * 3, atol=0.02)


@pytest.mark.parametrize(
    ("action_size", "shape", "dtype"), [(None, (5,), np.int64), (1, (5, 1), np.float32), (2, (5, 2), np.float32)]
)
def test_replay_batch_is_typed_and_the_callers_own(numbered, assert_same_state, action_size, shape, dtype):
    buffer = ReplayBuffer(10, 1, action_size)
    step = numbered(5, action=np.full(shape, 3))
    buffer.add(**step)
    batch = buffer.sample(5)
    before = buffer.state()

    floats = [batch.observation, batch.reward, batch.next_observation, batch.discount]
    assert (batch.action.shape, batch.action.dtype, batch.weight) == (shape, dtype, None)
    assert [array.dtype for array in floats] == [np.float32] * 4
    for array in [*floats, batch.action, batch.index, *step.values()]:
        array[...] = -1
    assert_same_state(buffer.state(), before)


def test_replay_seed_decides_the_draws(numbered):
    def draws(seed):
        buffer = ReplayBuffer(100, 1, seed=seed)
        buffer.add(**numbered(100))
        return buffer.sample(20).index.tolist()

    assert draws(1) == draws(1) != draws(2)


def test_replay_take_gives_the_named_slots(numbered):
    buffer = ReplayBuffer(4, 1)
    for number in range(6):
        buffer.add(**numbered(1, number))
    assert buffer.take([3, 0, 1, 0]).observation[:, 0].tolist() == [3, 4, 5, 4]
    with pytest.raises(ValueError, match="below 4"):
        buffer.take([4])
