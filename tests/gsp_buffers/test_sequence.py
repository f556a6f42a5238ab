import numpy as np
import pytest

from gsp_buffers import SequenceBuffer


def padded(values, length):
    array = np.array(values, np.float32)
    return np.concatenate([array, np.zeros((length - len(array), *array.shape[1:]), np.float32)])


@pytest.mark.parametrize(
    ("capacity", "length", "action_size"), [(1000, 4, None), (40, 4, 2), (13, 8, None), (3, 4, None), (40, 1, 1)]
)
def test_sequence_windows_match_plain_python(make_traffic, capacity, length, action_size):
    buffer = SequenceBuffer(capacity, 3, action_size, length=length, streams=6, seed=0)
    traffic = make_traffic(6, action_size)
    for _ in range(4):
        traffic.feed(buffer, 15)
        kept = {tuple(step.next_observation): step for step in traffic.steps[-capacity:]}
        batch = buffer.sample(3000)
        _, distinct = np.unique(batch.index, return_index=True)
        assert len(distinct) == len(kept) == len(buffer)

        for row in distinct:
            last = kept.pop(tuple(batch.observation[row, batch.mask[row].sum()]))
            alive = {id(step) for step in traffic.steps[-capacity:]}
            window = [step for step in last.episode.steps[: last.place + 1][-length:] if id(step) in alive]
            observations = [window[0].observation] + [step.next_observation for step in window]
            assert np.array_equal(batch.observation[row], padded(observations, length + 1))
            for name in ("action", "reward", "terminated"):
                expected = padded([getattr(step, name) for step in window], length)
                assert np.array_equal(getattr(batch, name)[row], expected), name
            assert np.array_equal(batch.mask[row], np.arange(length) < len(window))
            assert batch.starts_episode[row] == (window[0].place == 0)


def test_sequence_window_never_crosses_the_wrap_or_an_episode(numbered):
    buffer = SequenceBuffer(1000, 1, length=4, seed=0)
    for episode in range(3):
        for step in range(999 if episode < 2 else 500):
            buffer.add(**numbered(1, 10_000 * episode + step, truncated=[step == 998]))

    batch = buffer.sample(20_000)
    observation = batch.observation[..., 0]
    assert len(np.unique(batch.index)) == 1000
    assert (np.diff(observation)[batch.mask] == 1).all()
    assert (batch.starts_episode == (observation[:, 0] == 20_000)).all()
    assert not batch.terminated.any()


def test_sequence_draws_the_last_row_as_often_as_the_others(numbered):
    buffer = SequenceBuffer(100, 1, length=4, seed=0)
    for step in range(3):
        buffer.add(**numbered(1, step))
    lengths = buffer.sample(10_000).mask.sum(axis=1)
    np.testing.assert_allclose(np.bincount(lengths) / 10_000, [0, 1 / 3, 1 / 3, 1 / 3], atol=0.02)


def test_sequence_priority_belongs_to_the_windows_last_step(numbered):
    buffer = SequenceBuffer(100, 1, length=2, priority_exponent=1.0, seed=0)
    for step in range(5):
        buffer.add(**numbered(1, step))
    buffer.update_priorities(np.arange(5), [0, 0, 0, 1e6, 0])

    batch = buffer.sample(50)
    assert (batch.observation[..., 0] == [2, 3, 4]).all()
    assert (batch.index == 3).all()
    assert (batch.weight == 1).all()


def test_sequence_batch_is_typed_and_the_callers_own(numbered, assert_same_state):
    buffer = SequenceBuffer(10, 1, length=3)
    buffer.add(**numbered(1))
    batch = buffer.sample(2)
    before = buffer.state()

    arrays = [batch.observation, batch.action, batch.reward, batch.terminated, batch.mask, batch.starts_episode]
    assert [array.dtype for array in arrays] == [np.float32, np.int64, np.float32, bool, bool, bool]
    for array in arrays:
        array[...] = 7
    assert_same_state(buffer.state(), before)
