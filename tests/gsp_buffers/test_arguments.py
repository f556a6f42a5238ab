from functools import partial

import numpy as np
import pytest

from gsp_buffers import LabelledSequenceBuffer, ReplayBuffer, SequenceBuffer

STREAM_MISTAKES = [
    ([0, 3], "below 3, but holds 3"),
    ([-1, 0], "holds -1"),
    ([1, 1], "1 is repeated"),
    ([0.0, 1.0], "integers"),
    ([True, False], "integers"),
]


@pytest.fixture(
    params=[ReplayBuffer, partial(ReplayBuffer, n_step=2), partial(SequenceBuffer, length=2)],
    ids=["plain", "n-step", "sequence"],
)
def buffer(request, numbered, assert_same_state):
    """A buffer of at least two rows, which the test must leave as it was."""
    buffer = request.param(10, 1, streams=3, priority_exponent=0.5)
    buffer.add(**numbered(2))
    buffer.add(**numbered(2))
    before = buffer.state()
    yield buffer
    assert_same_state(buffer.state(), before)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"observation": np.zeros(2)}, r"observation must have shape \[rows, 1\], not \[2\]"),
        ({"observation": [[1], [2, 3]]}, "observation must be an array with rows of one length"),
        ({"next_observation": np.zeros((1, 1))}, r"next_observation must have shape \[2, 1\]"),
        ({"next_observation": [[0], [np.inf]]}, "next_observation must be finite, but row 1"),
        ({"action": np.zeros((2, 1))}, "action must have shape"),
        ({"action": [0.5, 1]}, "whole number"),
        ({"action": [2**24 + 1, 1]}, "whole number"),
        ({"reward": 1.0}, "reward must have shape"),
        ({"reward": [np.nan, 0]}, "reward must be finite"),
        ({"reward": [None, 0]}, "reward must hold real numbers"),
        ({"terminated": [True]}, "terminated must have shape"),
        ({"truncated": False}, "truncated must have shape"),
        ({"streams": [0]}, "one id per row"),
    ],
)
def test_arguments_bad_step_is_refused(buffer, numbered, change, message):
    with pytest.raises(ValueError, match=message):
        buffer.add(**numbered(2, **change))


@pytest.mark.parametrize(("streams", "message"), STREAM_MISTAKES)
def test_arguments_bad_streams_are_refused(buffer, numbered, streams, message):
    with pytest.raises(ValueError, match=message):
        buffer.add(**numbered(2), streams=streams)
    with pytest.raises(ValueError, match=message):
        buffer.cut(streams)


@pytest.mark.parametrize(
    ("index", "errors", "message"),
    [
        ([0, 1], [5, np.nan], "finite"),
        ([0, 1], [5, -np.inf], "finite"),
        ([0, 1], [[5], [5]], "errors must have shape"),
        ([0, 9], [5, 5], "holds 9"),
    ],
)
def test_arguments_bad_priorities_are_refused(buffer, index, errors, message):
    with pytest.raises(ValueError, match=message):
        buffer.update_priorities(index, errors)


def test_arguments_bad_draw_is_refused(buffer):
    with pytest.raises(ValueError, match="batch_size"):
        buffer.sample(0)
    with pytest.raises(ValueError, match="importance_exponent"):
        buffer.sample(1, importance_exponent=-1)


def test_arguments_empty_calls_do_nothing(buffer, numbered, assert_same_state):
    before = buffer.state()
    for call in (
        lambda: buffer.add(**numbered(0), streams=[]),
        lambda: buffer.cut([]),
        lambda: buffer.cut([2]),  # The one stream that has taken no step.
        lambda: buffer.update_priorities([], []),
    ):
        call()
        assert_same_state(buffer.state(), before)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"inputs": np.ones((2, 2))}, "inputs must have shape"),
        ({"labels": np.ones((2, 2))}, "labels must have shape"),
        ({"labels": [0, np.nan]}, "finite"),
        ({"ended": True}, "ended must have shape"),
        *[({"streams": streams}, message) for streams, message in STREAM_MISTAKES],
    ],
)
@pytest.mark.parametrize("length", [1, 3])
def test_arguments_bad_labelled_step_is_refused(assert_same_state, length, change, message):
    buffer = LabelledSequenceBuffer(10, 1, length=length, streams=3)
    before = buffer.state()
    with pytest.raises(ValueError, match=message):
        buffer.add(**{"inputs": np.ones((2, 1)), "labels": np.ones((2, 1)), "ended": [False, False]} | change)
    assert_same_state(buffer.state(), before)


@pytest.mark.parametrize("make", [partial(ReplayBuffer, n_step=2), partial(SequenceBuffer, length=2)])
def test_arguments_more_rows_than_streams_are_refused(numbered, make):
    with pytest.raises(ValueError, match="got 3 rows for a buffer with streams=2"):
        make(10, 1, streams=2).add(**numbered(3))


@pytest.mark.parametrize(
    "make", [ReplayBuffer, partial(SequenceBuffer, length=2), partial(LabelledSequenceBuffer, length=2)]
)
def test_arguments_empty_buffer_cannot_be_sampled(make):
    with pytest.raises(ValueError, match="empty"):
        make(10, 1).sample(1)


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("capacity", 0),
        ("capacity", 1e5),
        ("observation_size", -1),
        ("action_size", 0),
        ("gamma", 1.5),
        ("gamma", "0.9"),
        ("n_step", 0),
        ("streams", 0),
        ("priority_exponent", np.nan),
    ],
)
def test_arguments_bad_setting_is_named(name, value):
    with pytest.raises(ValueError, match=name):
        ReplayBuffer(**{"capacity": 10, "observation_size": 1, name: value})
