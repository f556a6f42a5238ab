import numpy as np
import pytest

from swarm_sim import Transport, TransportConfig

from .scenes import scene


def started(continuous=False, **settings):
    sim = Transport(TransportConfig(**settings), 1, continuous=continuous)
    sim.reset(0)
    return sim


@pytest.mark.parametrize("dtype", [np.int64, np.int32, np.uint8, np.uint64])
def test_actions_table_is_left_major(dtype):
    tick = started(num_robots=9).step(np.arange(9, dtype=dtype)[None])
    expected = [((k // 3 - 1) * 0.1, (k % 3 - 1) * 0.1) for k in range(9)]
    np.testing.assert_allclose(tick.observation[0, :, 2:4], expected)


def test_actions_more_options_divide_the_same_range():
    sim = started(options_per_action=5)
    assert sim.action_count == 25
    tick = sim.step([[0, 8, 12, 24]])
    np.testing.assert_allclose(tick.observation[0, :, 2:4], [(-0.1, -0.1), (-0.05, 0.05), (0, 0), (0.1, 0.1)])


def test_actions_are_clipped_and_wheels_are_clamped():
    sim, _ = scene(wheels=[(0, 0), (1, 1), (9.8, -9.8), (10, -10)], min_max_action=0.5)
    tick = sim.step([[(7, -7), (0.25, -0.25), (0.5, -0.5), (-0.5, 0.5)]])
    np.testing.assert_allclose(tick.observation[0, :, 2:4], [(0.5, -0.5), (1.25, 0.75), (10, -10), (9.5, -9.5)])


@pytest.mark.parametrize(
    ("continuous", "actions", "message"),
    [
        (False, [0, 0, 0, 0], r"shape \(1, 4\)"),
        (False, [[0, 0, 0, 9]], "from 0 to 8"),
        (False, [[0, -1, 0, 0]], "from 0 to 8"),
        (False, [[0.0, 1.0, 2.0, 3.0]], "integers"),
        (True, [[0, 0, 0, 0]], r"shape \(1, 4, 2\)"),
        (True, np.full((1, 4, 2), np.nan), "finite"),
        (True, np.full((1, 4, 2), np.inf), "finite"),
        (True, np.full((1, 4, 2), "fast"), "finite"),
    ],
)
def test_actions_mistakes_change_nothing(continuous, actions, message):
    sim = started(continuous, max_ticks=1)
    sim.step(np.zeros((1, 4, 2) if continuous else (1, 4), int))
    before = sim.state()
    with pytest.raises(ValueError, match=message):
        sim.step(actions)
    np.testing.assert_equal(sim.state(), before)
