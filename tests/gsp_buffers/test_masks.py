import pytest

from gsp_buffers import ReplayBuffer

MASKS = [[1, 0, 0], [0, 1, 1], [0, 0, 1], [0, 0, 0]]


def add(buffer, time, **mask):
    buffer.add([[time]], [0], [1], [[time + 1]], [False], [time == 3], **mask)


@pytest.mark.parametrize("n_step", [1, 2, 3])
def test_masks_follow_the_next_observation_through_a_save(tmp_path, n_step):
    buffer = ReplayBuffer(10, 1, gamma=0.5, n_step=n_step, mask_size=3)
    for time, mask in enumerate(MASKS):
        add(buffer, time, next_action_mask=[mask])
        buffer.save(tmp_path / "buffer")
        buffer = ReplayBuffer.load(tmp_path / "buffer")
    batch, lasts = buffer.take(range(4)), [min(time + n_step - 1, 3) for time in range(4)]
    # The last step allows nothing, so nothing is bootstrapped from it.
    assert batch.next_action_mask.tolist() == [[1, 1, 1] if last == 3 else MASKS[last] for last in lasts]
    assert batch.discount.tolist() == [0 if last == 3 else 0.5**n_step for last in lasts]


@pytest.mark.parametrize(("size", "mask"), [(3, None), (None, [[1, 0, 1]]), (3, [[1, 0]])])
def test_masks_that_do_not_fit_the_buffer_are_refused(size, mask):
    buffer = ReplayBuffer(10, 1, mask_size=size)
    with pytest.raises(ValueError, match="next_action_mask"):
        add(buffer, 0, next_action_mask=mask)
    assert len(buffer) == 0
