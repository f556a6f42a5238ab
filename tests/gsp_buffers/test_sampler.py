import numpy as np
import pytest

from gsp_buffers import ReplayBuffer
from gsp_buffers.sum_tree import SumTree


def priorities(buffer):
    return buffer.state()["priorities"]


@pytest.mark.parametrize("capacity", [1000, 5000, 100_001])  # trees of one, two and three levels
def test_sampler_frequencies_and_weights_follow_the_formula(numbered, capacity):
    buffer = ReplayBuffer(capacity, 1, priority_exponent=0.6, seed=0)
    buffer.add(**numbered(capacity))
    loud = [0, 1, 7, 8, 300, capacity // 2, capacity - 1]
    errors = np.ones(capacity)
    errors[loud] = np.array([1, -2, 3, 4, -5, 6, 7]) * (capacity / 10) ** (1 / 0.6)
    buffer.update_priorities(np.arange(capacity), errors)
    chance = (np.abs(errors) + 1e-6) ** 0.6
    chance /= chance.sum()

    batch = buffer.sample(100_000, importance_exponent=0.4)
    weight = (capacity * chance[batch.index]) ** -0.4
    np.testing.assert_allclose(np.bincount(batch.index)[loud] / 100_000, chance[loud], atol=0.005)
    np.testing.assert_allclose(batch.weight, weight / weight.max(), rtol=1e-6)
    assert batch.weight.dtype == np.float32
    assert (batch.observation[:, 0] == batch.index).all()


def test_sampler_gives_new_rows_the_largest_priority_seen(numbered):
    buffer = ReplayBuffer(4, 1, priority_exponent=0.5)
    buffer.add(**numbered(3))
    buffer.update_priorities([0, 1], [100, 16])
    buffer.update_priorities([0], [4])
    np.testing.assert_allclose(priorities(buffer), [2, 4, 1], rtol=1e-6)
    buffer.add(**numbered(2))
    np.testing.assert_allclose(priorities(buffer), [10, 4, 1, 10], rtol=1e-6)


def test_sampler_keeps_the_largest_error_of_a_repeated_row(numbered):
    buffer = ReplayBuffer(5000, 1, priority_exponent=1.0)
    buffer.add(**numbered(2))
    buffer.update_priorities([0, 1, 0, 1, 0], [2, 0.5, -9, 0.25, 3])
    np.testing.assert_allclose(priorities(buffer), [9, 0.5], rtol=1e-5)


def test_sampler_still_draws_rows_with_no_error(numbered):
    buffer = ReplayBuffer(10, 1, priority_exponent=1.0, seed=0)
    buffer.add(**numbered(3))
    buffer.update_priorities([0, 1, 2], [0, 0, 0])
    batch = buffer.sample(100)
    assert set(batch.index.tolist()) == {0, 1, 2}
    assert (batch.weight == 1).all()


def test_sampler_without_priorities_ignores_updates(numbered, assert_same_state):
    buffer = ReplayBuffer(10, 1)
    buffer.add(**numbered(3))
    before = buffer.state()
    buffer.update_priorities([0], [5.0])
    assert_same_state(buffer.state(), before)


def test_sum_tree_does_not_drift():
    rng, tree, half = np.random.default_rng(0), SumTree(40_002), 20_001
    tree.fill(slice(0, half), 1.0)
    for _ in range(400):
        tree.update(rng.integers(half, size=250), 10 ** rng.uniform(-6, 12, 250))
    assert tree._levels[-1].sum() == pytest.approx(tree.leaves.sum(), rel=1e-14)

    # Any rounding left behind by the large weights would swamp these.
    tree.update(np.arange(half), np.full(half, 1e-6))
    assert tree._levels[-1].sum() == pytest.approx(half * 1e-6, rel=1e-14)
    assert tree.draw(200_000, rng).max() == half - 1


@pytest.mark.parametrize(("chance", "leaf"), [(0.0, 777), (np.nextafter(1, 0), 20_000)])
def test_sum_tree_skips_empty_leaves_at_the_extreme_random_numbers(chance, leaf):
    class Constant:
        def random(self, shape):
            return np.full(shape, chance)

    tree = SumTree(100_000)
    tree.update(np.array([777, 5000, 20_000]), np.array([0.1, 0.7, 0.3]))
    assert tree.draw(1, Constant()) == [leaf]
