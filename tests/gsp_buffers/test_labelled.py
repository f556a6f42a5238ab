import numpy as np
import pytest

from gsp_buffers import LabelledSequenceBuffer


@pytest.mark.parametrize(("capacity", "length"), [(1000, 5), (20, 5), (3, 5), (20, 2), (20, 1)])
def test_labelled_returns_true_windows_even_after_their_start_is_overwritten(make_traffic, capacity, length):
    buffer = LabelledSequenceBuffer(capacity, 3, length=length, streams=6, seed=0)
    traffic = make_traffic(6)
    for _ in range(4):
        traffic.feed(buffer, 15)
        expected = {}
        for step in traffic.steps[-capacity:]:
            seen = [[0, 0, 0]] * length + [earlier.observation for earlier in step.episode.steps[: step.place + 1]]
            expected[float(np.float32(step.reward))] = seen[-length:]

        inputs, labels = buffer.sample(3000)
        assert len(buffer) == len(expected)
        assert dict(zip(labels[:, 0].tolist(), inputs.tolist(), strict=True)) == expected


def test_labelled_takes_wide_labels_and_bulk_rows():
    buffer = LabelledSequenceBuffer(100, 1, 2, length=1, seed=0)
    numbers = np.arange(3.0)[:, None]
    buffer.add(numbers, numbers * [2, 3], np.zeros(3, bool))

    batch = buffer.sample(10_000)
    assert (batch.inputs.shape, batch.inputs.dtype, batch.labels.dtype) == ((10_000, 1, 1), np.float32, np.float32)
    assert (batch.labels == batch.inputs[:, 0] * [2, 3]).all()
    np.testing.assert_allclose(np.bincount(batch.inputs.ravel().astype(int)) / 10_000, [1 / 3] * 3, atol=0.02)
