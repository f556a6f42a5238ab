"""Simulators that speak the ARGoS protocol, as the trainer's worlds."""

import logging
import time
from collections.abc import Callable, Iterable
from contextlib import suppress
from dataclasses import dataclass, field, replace

import numpy as np

from gsp_agents import Spec, Step
from gsp_agents.environment import Array
from runkit import UsageError
from swarm_app.argos_steps import step_of
from swarm_app.builtin import transport_spec
from swarm_app.config import SwarmConfig
from swarm_app.layering import fitted
from swarm_app.outside import ExperimentOver, SimulatorError
from swarm_sim import SensorMask
from swarm_sim.actions import WheelActions
from swarm_sim.arena import GRIP_REACH
from swarm_zmq import EndpointError, Event, EventKind, Handshake, PeerTimeout, ProtocolError, State, TrainerEnd
from swarm_zmq.sockets import MAX_FRAME_BYTES

logger = logging.getLogger(__name__)

_TRANSPORT_OBSERVATION_SIZES = (31, 15)  # A foot-bot's and a Khepera IV's.
_IN_THE_HANDSHAKE = {"num_robots": "robots", "num_obstacles": "obstacles", "use_gate": "gate"}
_LET_GO = np.array([0, 0, 1], np.float32)
_POLL_SECONDS = 0.1
_FAREWELL_SECONDS = 0.5


def sized(spec: Spec, robots: int, observation_size: int) -> Spec:
    """With any other number of observations the robots are the user's own, and their readings are left alone."""
    transport = observation_size in _TRANSPORT_OBSERVATION_SIZES
    return replace(spec, robots=robots, observation_size=observation_size, transport=transport)


@dataclass(slots=True)
class _Episode:
    states: list[State] = field(default_factory=list)
    """The state that the actor last answered, and each one since."""
    command: Array | None = None
    """[robots, 3]: that answer, to be given again on every tick of the step."""
    is_known: bool = False
    """Whether the actor has seen any of it."""
    is_abandoned: bool = False
    """Whether it was given up for lost, so that whatever still comes of it is of no use."""


class ArgosWorlds:
    """One world for each port. The constructor waits for the first handshake, and the other worlds join later."""

    def __init__(self, config: SwarmConfig, should_stop: Callable[[], bool]) -> None:
        self._config, self._should_stop = config, should_stop
        self._episodes = [_Episode() for _ in config.ports]
        self._masks = [SensorMask.of(config) for _ in config.ports]
        self._ready: set[int] = set()
        self._asking: set[int] = set()
        self._lost: set[int] = set()
        self._silent: set[int] = set()
        self._warned: set[str] = set()
        self._first: Handshake | None = None
        try:
            self._end = TrainerEnd(config.ports, host=config.host, timeout=config.simulator_timeout)
        except EndpointError as error:
            raise UsageError(f"{error}. Choose another --port or --host.") from None
        try:
            logger.info("Waiting for a simulator at %s", config.address)
            while not self._first:
                self._listen(_POLL_SECONDS)
        except BaseException:
            self._end.close()
            raise
        self._config = config = fitted(config, self._spec_for(config, self._first))
        self._wheels: WheelActions = WheelActions(config, 1, config.continuous)
        self.spec: Spec = self._spec_for(config, self._first)
        self._no_change: Array = np.zeros((self.spec.robots, 3), np.float32)
        self._no_failures: bytes = bytes(4 * self.spec.robots)

    @staticmethod
    def _spec_for(config: SwarmConfig, handshake: Handshake) -> Spec:
        spec = transport_spec(config, len(config.ports), continuous=config.continuous)
        return sized(spec, handshake.robots, handshake.observation_size)

    @property
    def given_up(self) -> str:
        return self._endpoints(world for world in sorted(self._silent) if self._end.worlds[world].handshake)

    def send(self, world_ids: Array, actions: Array) -> None:
        commands = np.zeros((len(world_ids), self.spec.robots, 3), np.float32)
        commands[..., :2] = self._wheels.decode(actions)
        for world, command in zip(world_ids.tolist(), commands, strict=True):
            if world in self._asking:
                self._asking.remove(world)
                state = self._episodes[world].states[-1]
                self._episodes[world] = _Episode() if state.episode_done else _Episode([state], command, is_known=True)
                self._reply(world, state, command)

    def receive(self) -> Step:
        while not (self._ready or self._lost):
            if all(world.finished for world in self._end.worlds):
                raise ExperimentOver
            self._listen(_POLL_SECONDS)
        # One call of the policy costs many ticks, so worlds that need no waiting for are brought along.
        while not self._lost and len(self._ready) < len(self._episodes) and self._listen(0):
            pass
        if self._lost:
            lost, self._lost = sorted(self._lost), set()
            return Step.lost(self.spec, np.array(lost))
        ready, self._ready = sorted(self._ready), set()
        self._asking.update(ready)
        for world in ready:
            self._episodes[world].is_known = True
        stretches = [self._episodes[world].states for world in ready]
        return step_of(self.spec, ready, stretches, [self._masks[world] for world in ready])

    def close(self) -> None:
        """A simulator whose last episode has just ended is let go, so that it can end its experiment and exit."""
        with suppress(PeerTimeout, ProtocolError, RuntimeError):  # The last: an error has closed the link already.
            leaving = {world for world in self._asking if self._episodes[world].states[-1].episode_done}
            self._asking.clear()
            for world in leaving:
                self._end.reply(world)
            deadline = time.monotonic() + _FAREWELL_SECONDS
            while leaving and (left := deadline - time.monotonic()) > 0:
                leaving -= {event.world for event in self._end.receive(left)}
        self._end.close()

    def _listen(self, wait: float) -> bool:
        """Deal with what comes within `wait` seconds, and say whether anything did."""
        if self._should_stop():
            raise InterruptedError("the wait for a simulator was stopped")
        try:
            events = self._end.receive(wait)
        except ProtocolError as error:
            raise SimulatorError(str(error)) from None
        except PeerTimeout as timeout:
            raise self._end_of(timeout) from None
        for event in events:
            if event.world in self._silent:
                self._silent.remove(event.world)
                logger.info("The simulator at %s is back.", self._endpoints([event.world]))
            if event.state:
                self._hear_state(event.world, event.state)
            else:
                self._hear_news(event)
        if silent := [event.world for event in events if event.kind is EventKind.SILENCE]:
            self._silent.update(silent)
            logger.warning(
                "No word from the simulator at %s for %g s (--simulator-timeout). Going on without it.",
                self._endpoints(silent),
                self._config.simulator_timeout,
            )
        return bool(events)

    def _hear_state(self, world: int, state: State) -> None:
        episode = self._episodes[world]
        if episode.is_abandoned:
            episode.is_abandoned = not state.episode_done
            self._reply(world, state, self._no_change)
            return
        episode.states.append(state)
        if episode.command is None or state.episode_done or len(episode.states) > self._config.action_repeat:
            self._ready.add(world)
        else:
            self._reply(world, state, episode.command)

    def _reply(self, world: int, state: State, command: Array) -> None:
        if state.failures.tobytes() != self._no_failures:
            command = np.where(state.failures[:, None], _LET_GO, command)
        self._end.reply(world, command)

    def _hear_news(self, event: Event) -> None:
        if event.kind is EventKind.HANDSHAKE:
            self._check_handshake(event.world)
            self._masks[event.world] = SensorMask.of(self._config)
        elif event.kind is EventKind.RESTART:
            logger.warning("The simulator at %s has started again.", self._endpoints([event.world]))
        if event.kind is EventKind.OUTLINE:
            self._mask_outline(event.world)
        else:
            self._lose_episode(event.world, may_go_on=event.kind is EventKind.SILENCE)

    def _mask_outline(self, world: int) -> None:
        """Around a polygon the robots stand at unlike distances, so its farthest vertex says how wide the team is."""
        assert self._first
        farthest = float(np.hypot(*np.concatenate(self._end.worlds[world].outline).T).max(initial=0))
        if self._config.prox_filter_angle_deg is None and 0 < farthest < np.inf:
            self._masks[world] = SensorMask.for_any_polygon(self._first.robots, farthest + GRIP_REACH)

    def _lose_episode(self, world: int, *, may_go_on: bool) -> None:
        episode = self._episodes[world]
        if episode.is_known:
            self._lost.add(world)
        self._ready.discard(world)
        self._asking.discard(world)
        self._episodes[world] = _Episode(is_abandoned=may_go_on and (episode.is_known or episode.is_abandoned))

    def _check_handshake(self, world: int) -> None:
        config, handshake, endpoint = self._config, self._end.worlds[world].handshake, self._endpoints([world])
        assert handshake
        first = self._first = self._first or handshake
        if (handshake.robots, handshake.observation_size) != (first.robots, first.observation_size):
            raise SimulatorError(
                f"the simulator at {endpoint} has {handshake.robots} robots of {handshake.observation_size} "
                f"observations, but the first to connect had {first.robots} of {first.observation_size}"
            )
        contradicted = {
            key: f"{key} {getattr(handshake, name)}, not {getattr(config, key)}"
            for key, name in _IN_THE_HANDSHAKE.items()
            if (key in config.asked or config.changed([key])) and getattr(handshake, name) != getattr(config, key)
        }
        differences = "; ".join(contradicted.values())
        # Once training has begun, another port's scenery is no reason to end it.
        if first is handshake and config.asked & contradicted.keys():
            raise UsageError(f"The simulator at {endpoint} decides, and has {differences}. Change it there.")
        if differences and differences not in self._warned:
            self._warned.add(differences)
            logger.warning("The simulator at %s decides, and has %s.", endpoint, differences)

    def _end_of(self, timeout: PeerTimeout) -> Exception:
        worlds = self._end.worlds
        # A port at which nothing ever connected does not spoil an experiment that the others completed.
        if self._first and all(world.finished or not world.handshake for world in worlds):
            return ExperimentOver()
        if self._first:
            advice = f"It has stopped, or was cut off for a frame of over {MAX_FRAME_BYTES >> 20} MiB."
        else:
            advice = "One that has met an earlier trainer must be started again."
        return SimulatorError(f"{timeout} (--simulator-timeout). {advice}")

    def _endpoints(self, worlds: Iterable[int]) -> str:
        return ", ".join(self._end.worlds[world].endpoint for world in worlds)
