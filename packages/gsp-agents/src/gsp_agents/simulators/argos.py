"""Simulators that speak the ARGoS protocol over ZeroMQ."""

import logging
import time
from collections.abc import Iterable, Mapping
from contextlib import suppress
from dataclasses import dataclass, field, replace
from typing import Any, ClassVar

import numpy as np

from gsp_agents.environment import Array, Spec, Step
from gsp_agents.simulators.argos_steps import step_from_states
from gsp_agents.simulators.external import ExperimentOver, ExternalSimulator, SimulatorError
from gsp_agents.simulators.registry import OpenOptions
from gsp_agents.simulators.transport import TransportSimulator, transport_spec
from gsp_agents.simulators.wheel_order import WheelOrder
from swarm_sim import GRIP_REACH, ConditionsConfig, SensorMask, WheelActions
from swarm_zmq import (
    MAX_FRAME_BYTES,
    EndpointError,
    Event,
    EventKind,
    Handshake,
    PeerTimeout,
    ProtocolError,
    State,
    TrainerEnd,
)

logger = logging.getLogger(__name__)

_TRANSPORT_OBSERVATION_SIZES = (31, 15)  # A foot-bot's and a Khepera IV's.
_HANDSHAKE_FIELDS = {"num_robots": "robots", "num_obstacles": "obstacles", "use_gate": "gate"}
_RELEASE_GRIP = np.array([0, 0, 1], np.float32)
_POLL_SECONDS = 0.1
_CLOSE_TIMEOUT_SECONDS = 0.5


class ArgosSimulator(TransportSimulator, ExternalSimulator):
    default_port = 55555
    decides_scenario = True
    unsupported = tuple(ConditionsConfig.model_fields)
    ignored = ("gate_min", "gate_curriculum", "max_num_robot_failures", "chance_failure", "max_ticks")
    unlabelled_targets = ("goal", "bearing", "force")
    # Its steps cost more than the built-in simulator's, so it takes fewer and updates more often.
    training_defaults: ClassVar[Mapping[str, Any]] = {"num_steps": 100_000, "learn_every": 4.0, "mem_size": 400_000}

    def check_scenario(self) -> None:
        """The scenario is set up in ARGoS, so these settings cannot contradict each other."""

    def connect(self, options: OpenOptions) -> "ArgosEnvironment":
        return ArgosEnvironment(self, options)

    def expected_spec(self, *, continuous: bool, saved: Spec | Handshake | None = None) -> Spec:
        """Any other observation size than the transport task's means the user's own robots, which get no mask."""
        spec = transport_spec(self, len(self.ports), continuous=continuous)
        if saved is None:
            return spec
        transport = saved.observation_size in _TRANSPORT_OBSERVATION_SIZES
        return replace(spec, robots=saved.robots, observation_size=saved.observation_size, transport=transport)


@dataclass(slots=True)
class _Episode:
    states: list[State] = field(default_factory=list)
    """The state that the actor last acted on, and each one since."""
    command: Array | None = None
    """[robots, 3]: that action, which is repeated on every tick of the step."""
    is_seen: bool = False
    """Whether the actor has seen any of this episode."""
    is_abandoned: bool = False
    """Whether the episode was reported as interrupted, so that its remaining states are discarded."""


class ArgosEnvironment:
    """One world for each port. The constructor waits for the first handshake, and the other worlds join later."""

    def __init__(self, config: ArgosSimulator, options: OpenOptions) -> None:
        self._config, self._should_stop = config, options.should_stop
        self._episodes = [_Episode() for _ in config.ports]
        self._masks = [SensorMask.of(config) for _ in config.ports]
        self._wheel_orders: dict[int, WheelOrder] = {}
        self._ready: set[int] = set()
        self._awaiting_action: set[int] = set()
        self._interrupted: set[int] = set()
        self._timed_out: set[int] = set()
        self._warned: set[str] = set()
        self._first_handshake: Handshake | None = None
        try:
            self._end = TrainerEnd(config.ports, host=config.host, timeout=config.simulator_timeout)
        except EndpointError as error:
            raise ValueError(f"{error}. Choose another --port or --host.") from None
        try:
            logger.info("Waiting for a simulator at %s", config.address)
            while not self._first_handshake:
                self._poll(_POLL_SECONDS)
            if options.settings_for:
                found = config.expected_spec(continuous=options.continuous, saved=self._first_handshake)
                self._config = config = options.settings_for(found)
        except BaseException:
            self._end.close()
            raise
        self.spec: Spec = config.expected_spec(continuous=options.continuous, saved=self._first_handshake)
        self._wheels: WheelActions = WheelActions(config, options.continuous)
        self._no_change: Array = np.zeros((self.spec.robots, 3), np.float32)
        self._no_failures: bytes = bytes(4 * self.spec.robots)

    @property
    def lost_endpoints(self) -> str:
        return self._endpoints(world for world in sorted(self._timed_out) if self._end.worlds[world].handshake)

    def send(self, world_ids: Array, actions: Array) -> None:
        commands = np.zeros((len(world_ids), self.spec.robots, 3), np.float32)
        commands[..., :2] = self._wheels.decode(actions)
        for world, command in zip(world_ids.tolist(), commands, strict=True):
            if world in self._awaiting_action:
                self._awaiting_action.remove(world)
                state = self._episodes[world].states[-1]
                self._episodes[world] = _Episode() if state.episode_done else _Episode([state], command, is_seen=True)
                self._reply(world, state, command)

    def receive(self) -> Step:
        while not (self._ready or self._interrupted):
            if all(world.finished for world in self._end.worlds):
                raise ExperimentOver
            self._poll(_POLL_SECONDS)
        # A policy call costs as much as many ticks, so first batch every world that is ready without waiting.
        while not self._interrupted and len(self._ready) < len(self._episodes) and self._poll(0):
            pass
        if self._interrupted:
            lost, self._interrupted = sorted(self._interrupted), set()
            return Step.interruption(self.spec, np.array(lost))
        ready, self._ready = sorted(self._ready), set()
        self._awaiting_action.update(ready)
        for world in ready:
            self._episodes[world].is_seen = True
        sequences = [self._episodes[world].states for world in ready]
        return step_from_states(self.spec, ready, sequences, [self._masks[world] for world in ready])

    def close(self) -> None:
        """First replies to each simulator whose episode has just ended, so that it can finish and exit."""
        with suppress(PeerTimeout, ProtocolError, RuntimeError):  # RuntimeError: the sockets are closed already.
            finishing = {world for world in self._awaiting_action if self._episodes[world].states[-1].episode_done}
            self._awaiting_action.clear()
            for world in finishing:
                self._end.reply(world)
            deadline = time.monotonic() + _CLOSE_TIMEOUT_SECONDS
            while finishing and (left := deadline - time.monotonic()) > 0:
                finishing -= {event.world for event in self._end.receive(left)}
        self._end.close()

    def _poll(self, wait: float) -> bool:
        """Handles the events that arrive within `wait` seconds, and returns whether there were any."""
        if self._should_stop():
            raise InterruptedError("the wait for a simulator was stopped")
        try:
            events = self._end.receive(wait)
        except ProtocolError as error:
            raise SimulatorError(str(error)) from None
        except PeerTimeout as timeout:
            raise self._timeout_error(timeout) from None
        for event in events:
            if event.world in self._timed_out:
                self._timed_out.remove(event.world)
                logger.info("The simulator at %s is back.", self._endpoints([event.world]))
            if event.state:
                self._on_state(event.world, event.state)
            else:
                self._on_event(event)
        if timed_out := [event.world for event in events if event.kind is EventKind.SILENCE]:
            self._timed_out.update(timed_out)
            logger.warning(
                "No word from the simulator at %s for %g s (--simulator-timeout). Going on without it.",
                self._endpoints(timed_out),
                self._config.simulator_timeout,
            )
        return bool(events)

    def _on_state(self, world: int, state: State) -> None:
        episode = self._episodes[world]
        if order := self._wheel_orders.get(world):
            state = order.corrected(state)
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
            command = np.where(state.failures[:, None], _RELEASE_GRIP, command)
        if order := self._wheel_orders.get(world):
            order.note_reply(state, command)
        self._end.reply(world, command)

    def _on_event(self, event: Event) -> None:
        if event.kind is EventKind.HANDSHAKE:
            self._check_handshake(event.world)
            self._masks[event.world] = SensorMask.of(self._config)
        elif event.kind is EventKind.RESTART:
            logger.warning("The simulator at %s has started again.", self._endpoints([event.world]))
        if event.kind in (EventKind.HANDSHAKE, EventKind.RESTART):
            self._forget_wheel_order(event.world)
        if event.kind is EventKind.OUTLINE:
            self._mask_outline(event.world)
        else:
            self._interrupt_episode(event.world, may_continue=event.kind is EventKind.SILENCE)

    def _forget_wheel_order(self, world: int) -> None:
        """Another program may have taken the port. Only the transport task's observations hold wheel speeds."""
        assert self._first_handshake
        if self._first_handshake.observation_size in _TRANSPORT_OBSERVATION_SIZES:
            self._wheel_orders[world] = WheelOrder(self._first_handshake.robots, self._endpoints([world]))

    def _mask_outline(self, world: int) -> None:
        """Robots stand at different distances around a polygon, so its farthest vertex bounds the team's radius."""
        assert self._first_handshake
        farthest = float(np.hypot(*np.concatenate(self._end.worlds[world].outline).T).max(initial=0))
        if self._config.prox_filter_angle_deg is None and 0 < farthest < np.inf:
            self._masks[world] = SensorMask.for_any_polygon(self._first_handshake.robots, farthest + GRIP_REACH)

    def _interrupt_episode(self, world: int, *, may_continue: bool) -> None:
        episode = self._episodes[world]
        if episode.is_seen:
            self._interrupted.add(world)
        self._ready.discard(world)
        self._awaiting_action.discard(world)
        self._episodes[world] = _Episode(is_abandoned=may_continue and (episode.is_seen or episode.is_abandoned))

    def _check_handshake(self, world: int) -> None:
        config, handshake, endpoint = self._config, self._end.worlds[world].handshake, self._endpoints([world])
        assert handshake
        first = self._first_handshake = self._first_handshake or handshake
        if (handshake.robots, handshake.observation_size) != (first.robots, first.observation_size):
            raise SimulatorError(
                f"the simulator at {endpoint} has {handshake.robots} robots of {handshake.observation_size} "
                f"observations, but the first to connect had {first.robots} of {first.observation_size}"
            )
        contradicted = {
            key: f"{key} {getattr(handshake, name)}, not {getattr(config, key)}"
            for key, name in _HANDSHAKE_FIELDS.items()
            if self._is_set(key) and getattr(handshake, name) != getattr(config, key)
        }
        differences = "; ".join(contradicted.values())
        # Only the first handshake can fail the run. Once training has begun, a different scenario only warns.
        if first is handshake and config.model_fields_set & contradicted.keys():
            raise ValueError(f"The simulator at {endpoint} decides, and has {differences}. Change it there.")
        if differences and differences not in self._warned:
            self._warned.add(differences)
            logger.warning("The simulator at %s decides, and has %s.", endpoint, differences)

    def _is_set(self, key: str) -> bool:
        config = self._config
        return key in config.model_fields_set or getattr(config, key) != type(config).model_fields[key].default

    def _timeout_error(self, timeout: PeerTimeout) -> Exception:
        worlds = self._end.worlds
        # If the other simulators finished, a port to which nothing ever connected is not a failure.
        if self._first_handshake and all(world.finished or not world.handshake for world in worlds):
            return ExperimentOver()
        if self._first_handshake:
            advice = f"It has stopped, or was cut off for a frame of over {MAX_FRAME_BYTES >> 20} MiB."
        else:
            advice = "One that has met an earlier trainer must be started again."
        return SimulatorError(f"{timeout} (--simulator-timeout). {advice}")

    def _endpoints(self, worlds: Iterable[int]) -> str:
        return ", ".join(self._end.worlds[world].endpoint for world in worlds)
