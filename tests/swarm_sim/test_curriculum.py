import numpy as np
import pytest

from swarm_sim import Transport, TransportConfig

from .scenes import coast


def gated(kind, worlds, held_out=False):
    config = TransportConfig(use_gate=True, gate_min=8.2, gate_curriculum=kind, max_ticks=1)
    sim = Transport(config, worlds, continuous=True)
    sim.reset(0, held_out=held_out)
    return sim


def play(sim, successes=0):
    """Ends an episode in every world, and returns the gap of the next."""
    for world in range(successes):
        sim.place(world, payload=(4, 0, 0))
    assert coast(sim).terminated.sum() == successes
    coast(sim)
    walls = sim.layout(0).gate_walls
    assert walls[1, 1] - walls[0, 3] == pytest.approx(min(sim.gate_gap, 9.8))
    return sim.gate_gap


def test_curriculum_zero_starts_at_the_final_gap():
    assert play(gated(0, 1)) == 8.2


def test_curriculum_one_narrows_every_fifty_episodes_over_all_worlds():
    sim = gated(1, 25)
    assert [play(sim) for _ in range(10)] == [10, 9.5, 9.5, 9, 9, 8.5, 8.5, 8.2, 8.2, 8.2]
    sim.reset(0)
    assert sim.gate_gap == 10


def test_curriculum_two_needs_sixteen_of_twenty_at_each_gap():
    sim = gated(2, 10)
    assert [play(sim, successes) for successes in (10, 5, 10, 6, 10, 10, 0, 0)] == [10, 10, 10, 9.5, 9.5, 9, 9, 9]


@pytest.mark.parametrize("kind", [1, 2])
def test_curriculum_held_out_episodes_use_the_final_gap(kind):
    assert play(gated(kind, 2, held_out=True)) == 8.2


@pytest.mark.parametrize("kind", [1, 2])
def test_curriculum_is_part_of_the_state(kind):
    sim, copy = gated(kind, 15), gated(kind, 15)
    for _ in range(5):
        play(sim, 14)
    copy.restore(sim.state())
    np.testing.assert_array_equal([play(copy, 14) for _ in range(4)], [play(sim, 14) for _ in range(4)])
