"""Above 10 robots, a simulator may list wheel speeds in the order of the robots' names."""

from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, suppress

import numpy as np
import pytest

from gsp_agents import ExperimentOver, OpenOptions
from gsp_agents.simulators.argos import ArgosSimulator
from swarm_zmq import Handshake, SimulatorEnd

from .fake_argos import PATIENCE

BY_NAME = [0, 1, 10, 11, 12, 2, 3, 4, 5, 6, 7, 8, 9]
BY_NUMBER = sorted(BY_NAME)
ROBOTS = len(BY_NAME)
WHEELS, TRUE_WHEELS = [2, 3], [0, 1]
# As in the published experiment, the wheels are not the trainer's while the robots drive in and grip.
GRIPPING = [10, 10, 7, 7, 7, 7, 7, 0]
TICKS, EPISODES = 30, 2


def simulate(port, orders, size, failing):
    """A program for each order, one after the other. Each robot also observes its true speeds, in other columns."""
    for order in orders:
        with SimulatorEnd([port], Handshake(robots=ROBOTS, observation_size=size), timeout=PATIENCE) as end:
            state, wheels = end.blank_state(), np.zeros((ROBOTS, 2))
            for tick in list(range(TICKS + 1)) * EPISODES:
                if tick < len(GRIPPING):
                    wheels[:] = GRIPPING[tick]
                state.observations[:, WHEELS], state.observations[:, TRUE_WHEELS] = wheels[order], wheels
                state.failures[2], state.episode_done = failing and tick > 3, tick == TICKS
                end.send(0, state)
                (reply,) = end.receive()
                if reply.actions is not None:
                    wheels = np.clip(wheels + reply.actions[:, :2], -10, 10)
            if order is orders[-1]:
                end.finish(0)


def observed(ports, *orders, size=31, failing=False, continuous=False, **settings):
    """Every observation that an actor gets while it acts at random. Each port has its own list of orders."""
    rng, seen = np.random.default_rng(0), []
    simulator = ArgosSimulator(port=ports[: len(orders)], **settings)
    with ThreadPoolExecutor(len(orders)) as threads:
        runs = [threads.submit(simulate, port, each, size, failing) for port, each in zip(ports, orders, strict=False)]
        environment = simulator.connect(OpenOptions(worlds=len(orders), continuous=continuous))
        with closing(environment), suppress(ExperimentOver):
            while True:
                step = environment.receive()
                seen.extend(step.observation[~step.interrupted])
                shape = step.alive.shape
                actions = rng.uniform(-1, 1, (*shape, 2)) if continuous else rng.integers(9, size=shape)
                environment.send(step.world_ids, actions)
        for run in runs:
            run.result()
    seen = np.array(seen)
    assert (seen[:, BY_NAME][..., TRUE_WHEELS] != seen[..., TRUE_WHEELS]).any()
    return seen


@pytest.mark.parametrize("order", [BY_NAME, BY_NUMBER], ids=["by-name", "by-number"])
@pytest.mark.parametrize(
    "settings",
    [{}, {"action_repeat": 20}, {"continuous": True, "min_max_action": 20}, {"failing": True}, {"size": 15}],
    ids=str,
)
def test_wheel_order_gives_every_robot_its_own_speeds_from_the_first_step(ports, order, settings):
    seen = observed(ports, [order], **settings)
    np.testing.assert_array_equal(seen[..., WHEELS], seen[..., TRUE_WHEELS])


def test_wheel_order_is_found_for_each_port_and_again_after_a_restart(ports):
    seen = observed(ports, [BY_NAME, BY_NUMBER], [BY_NUMBER, BY_NAME])
    np.testing.assert_array_equal(seen[..., WHEELS], seen[..., TRUE_WHEELS])


def test_wheel_order_leaves_other_robots_observations_as_sent(ports):
    seen = observed(ports, [BY_NAME], size=5)
    np.testing.assert_array_equal(seen[..., WHEELS], seen[:, BY_NAME][..., TRUE_WHEELS])
