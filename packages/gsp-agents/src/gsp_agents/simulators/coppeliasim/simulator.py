"""Running CoppeliaSim instances as the worlds of an environment."""

import itertools
import logging
from collections.abc import Callable, Collection, Iterator, Mapping
from concurrent.futures import FIRST_COMPLETED, Future, ThreadPoolExecutor, wait
from typing import Any, ClassVar

import numpy as np

from gsp_agents.environment import Array, Spec, Step
from gsp_agents.simulators.coppeliasim.config import CoppeliaConfig
from gsp_agents.simulators.coppeliasim.world import CoppeliaWorld
from gsp_agents.simulators.external import ExternalSimulator, SimulatorError
from gsp_agents.simulators.registry import OpenOptions
from gsp_agents.simulators.transport import TransportSimulator, step_from_tick, transport_spec
from swarm_sim import ConditionsConfig, Episode, Tick, TransportConfig, WheelActions, draw_episode
from swarm_zmq import CoppeliaConnection, import_coppelia_client

logger = logging.getLogger(__name__)

_POLL_SECONDS = 0.1


class CoppeliaSimulator(TransportSimulator, ExternalSimulator, CoppeliaConfig):
    default_port = 23000
    unsupported = tuple(ConditionsConfig.model_fields)
    ignored = ("gate_curriculum", "max_num_robot_failures", "chance_failure")
    unlabelled_targets = ("force",)
    # Its steps are the slowest of all, so it updates after every one.
    training_defaults: ClassVar[Mapping[str, Any]] = {"num_steps": 50_000, "learn_every": 1.0, "mem_size": 400_000}

    def check(self, *, continuous: bool) -> None:
        import_coppelia_client()

    def connect(self, options: OpenOptions) -> "CoppeliaEnvironment":
        return CoppeliaEnvironment(self, options)

    def expected_spec(self, *, continuous: bool, saved: Spec | None = None) -> Spec:
        return transport_spec(self, len(self.ports), continuous=continuous)

    def open_connection(self, port: int, should_stop: Callable[[], bool] = lambda: False) -> CoppeliaConnection:
        try:
            return CoppeliaConnection(self.host, port, timeout=self.simulator_timeout, should_stop=should_stop)
        except ValueError as error:
            raise ValueError(f"host: {error}") from None


class CoppeliaEnvironment:
    """One world for each port. Each is stepped on a thread, so a slow one blocks neither the others nor learning."""

    lost_endpoints = ""  # The loss of any instance ends the run.

    def __init__(self, config: CoppeliaSimulator, options: OpenOptions) -> None:
        self.spec = config.expected_spec(continuous=options.continuous)
        self._should_stop, self._closing = options.should_stop, False
        self._actions = WheelActions(config, options.continuous)
        self._episodes = _episodes(config, options.seed, options.held_out)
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
        return step_from_tick(ids, rows)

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
        """Waits until one has finished, and returns all that have. The error of any of them is raised."""
        while not (done := wait(futures, _POLL_SECONDS, FIRST_COMPLETED).done):
            if self._should_stop():
                raise InterruptedError("the wait for CoppeliaSim was stopped")
        try:
            for future in done:
                future.result()
        except (ConnectionError, TimeoutError) as error:
            raise SimulatorError(str(error)) from None
        return done


def _episodes(config: TransportConfig, seed: int | None, held_out: bool) -> Iterator[Episode]:
    """The first episodes of the built-in simulator's worlds in order, so that both evaluate on the same starts."""
    for number in itertools.count():
        stream = np.random.SeedSequence(seed, spawn_key=(held_out, number, 0))
        yield draw_episode(config, np.random.default_rng(stream), config.gate_min)
