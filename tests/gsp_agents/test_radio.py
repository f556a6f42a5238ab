import numpy as np
import pytest

from gsp_agents import ActorConfig
from gsp_agents.communication import Radio, ring_neighbors

WORLDS = np.arange(200)


def heard_over_time(steps, **settings):
    """[steps, worlds, robots, (itself, its two neighbours)], when each message is its step's number, from 1."""
    radio = Radio(ActorConfig(**settings), ring_neighbors(4, np.array([0, -1, 1])), len(WORLDS), 1)
    rng = np.random.default_rng(0)
    said = [np.full((len(WORLDS), 4, 1), step + 1.0) for step in range(steps)]
    return radio, np.array([radio.transmit(WORLDS, outgoing, rng)[..., 0] for outgoing in said])


@pytest.mark.parametrize("delay", [0, 1, 3])
def test_radio_delays_all_but_a_robots_own_message(delay):
    _, heard = heard_over_time(6, message_delay=delay)
    now = np.arange(1, 7)[:, None, None, None]
    assert (heard[..., :1] == now).all()
    assert (heard[..., 1:] == np.maximum(now - delay, 0)).all()


def test_radio_loses_each_link_apart_and_repeats_what_came_last():
    _, heard = heard_over_time(30, message_loss=0.3, message_delay=2)
    assert (heard[-1, ..., 0] == 30).all()
    fresh = heard[3:, ..., 1:] == np.arange(2, 29)[:, None, None, None]
    assert (fresh | (heard[3:, ..., 1:] == heard[2:-1, ..., 1:])).all()
    assert fresh.mean() == pytest.approx(0.7, abs=0.01)
    both_hear_robot_1 = fresh[:, :, 0, 1] & fresh[:, :, 2, 0]
    assert both_hear_robot_1.mean() == pytest.approx(0.49, abs=0.02)


def test_radio_carries_nothing_into_the_next_episode():
    radio, _ = heard_over_time(5, message_loss=0.5, message_delay=1)
    radio.reset(WORLDS[:100])
    heard = radio.transmit(WORLDS, np.ones((200, 4, 1)), np.random.default_rng(0))[:, :, 1:]
    assert not heard[:100].any()
    assert heard[100:].mean() > 3
