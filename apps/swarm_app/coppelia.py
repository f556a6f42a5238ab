"""Running CoppeliaSim instances as the trainer's worlds."""

import itertools
import logging
from collections.abc import Callable, Collection, Iterator
from concurrent.futures import FIRST_COMPLETED, Future, ThreadPoolExecutor, wait
from typing import Any

import numpy as np

from gsp_agents import Step
from gsp_agents.environment import Array
from runkit import UsageError
from swarm_app.builtin import step_of, transport_spec
from swarm_app.config import SwarmConfig
from swarm_app.coppelia_world import CoppeliaWorld
from swarm_app.outside import SimulatorError
from swarm_sim import Tick, TransportConfig
from swarm_sim.actions import WheelActions
from swarm_sim.episode import Episode, draw_episode
from swarm_zmq.coppeliasim import client_class

logger = logging.getLogger(__name__)

_POLL_SECONDS = 0.1


def check_coppelia_settings(config: SwarmConfig) -> None:
    """All that needs no simulator."""
    try:
        TransportConfig.check_scenario(config)
        client_class()
    except (ValueError, ModuleNotFoundError) as error:
        raise UsageError(str(error)) from None


class CoppeliaWorlds:
    """One world for each port. Each is stepped on a thread, so that a slow one holds up no other, nor learning."""

    given_up = ""  # The loss of any instance ends the run.

    def __init__(self, config: SwarmConfig, should_stop: Callable[[], bool]) -> None:
        self.spec = transport_spec(config, len(config.ports), continuous=config.continuous)
        self._should_stop, self._closing = should_stop, False
        self._actions = WheelActions(config, 1, config.continuous)
        self._episodes = _episodes(config)
        self._ended = np.zeros(self.spec.worlds, bool)
        self._threads = ThreadPoolExecutor(self.spec.worlds, "coppeliasim")
        self._busy: dict[Future[Tick], int] = {}
        logger.info("Waiting for CoppeliaSim at %s:%s", config.host, ",".join(map(str, config.ports)))
        self._worlds = [
            self._threads.submit(CoppeliaWorld, config, port, lambda: self._closing) for port in config.ports
        ]
        try:
            opening = set(self._worlds)
            while opening:
                opening -= self._await_any(opening)
        except BaseException:
            self.close()
            raise
        for index, world in enumerate(self._worlds):
            self._busy[self._threads.submit(world.result().begin, next(self._episodes))] = index

    def send(self, world_ids: Array, actions: Array) -> None:
        for index, increments in zip(world_ids.tolist(), self._actions.decode(actions), strict=True):
            world = self._worlds[index].result()
            if self._ended[index]:
                self._busy[self._threads.submit(world.begin, next(self._episodes))] = index
            else:
                self._busy[self._threads.submit(world.step, increments)] = index

    def receive(self) -> Step:
        if not self._busy:
            raise RuntimeError("every world is waiting for its actions")
        ready = sorted(self._await_any(self._busy), key=self._busy.__getitem__)
        ids = np.array([self._busy.pop(future) for future in ready])
        rows = Tick._make(map(np.concatenate, zip(*(future.result() for future in ready), strict=True)))
        self._ended[ids] = rows.terminated | rows.truncated
        return step_of(ids, rows)

    def close(self) -> None:
        if self._closing:
            return
        self._closing = True
        wait(self._worlds)
        wait(self._busy)
        with self._threads:
            closed = [self._threads.submit(world.result().close) for world in self._worlds if not world.exception()]
        for future in closed:
            future.result()

    def _await_any(self, futures: Collection[Future[Any]]) -> set[Future[Any]]:
        """Those that have finished, all without an error."""
        while not (done := wait(futures, _POLL_SECONDS, FIRST_COMPLETED).done):
            if self._should_stop():
                raise InterruptedError("the wait for CoppeliaSim was stopped")
        try:
            for future in done:
                future.result()
        except (ConnectionError, TimeoutError) as error:
            raise SimulatorError(str(error)) from None
        return done


def _episodes(config: SwarmConfig) -> Iterator[Episode]:
    """An evaluation meets the built-in simulator's held-out starts, in order. A resumed run repeats no start."""
    seed = config.eval_seed if config.eval_only else None if config.load else config.seed
    for number in itertools.count():
        stream = np.random.SeedSequence(seed, spawn_key=(config.eval_only, number, 0))
        yield draw_episode(config, np.random.default_rng(stream), config.gate_min)
