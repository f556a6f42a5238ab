"""Simulators for the trainer to meet, each played on a thread of the test."""

import itertools
import math
import threading

import numpy as np
import zmq

from swarm_zmq import Codec, Handshake

PATIENCE = 60
"""Seconds to wait for something that should happen."""
EPISODE_TICKS = 9


class TestIsOver(Exception):
    __test__ = False


class Counter:
    """Every robot observes the simulator's name, the episode and the tick, and earns -1. Even episodes succeed."""

    def __init__(self, context: zmq.Context, is_over: threading.Event, port: int, name: int = 0, **sizes) -> None:
        self._is_over, self._name = is_over, name
        self._handshake = Handshake(**{"robots": 2, "observation_size": 3} | sizes)
        self._codec = Codec(self._handshake)
        self._moments = itertools.chain.from_iterable(
            ((episode, tick) for tick in range(EPISODE_TICKS + 1)) for episode in itertools.count()
        )
        self._socket = context.socket(zmq.REQ)
        self._socket.connect(f"tcp://127.0.0.1:{port}")
        self.state = self._codec.blank_state()
        self.actions = []

    def greet(self):
        self.exchange([self._handshake.encode()])
        return self

    def play(self, states=math.inf):
        while (states := states - 1) >= 0:
            reply = self.exchange(self.next_frames())
            if not self.state.episode_done:
                self.actions.append(np.frombuffer(reply, "<f4").reshape(-1, 3))
        return self

    def play_episodes(self, episodes):
        return self.play(episodes * (EPISODE_TICKS + 1))

    def finish(self):
        self._socket.send(bytes([1, 1, 0]))

    def next_frames(self):
        (episode, tick), state = next(self._moments), self.state
        state.observations[:, :3], state.rewards[:] = (self._name, episode, tick), -1
        state.episode_done = tick == EPISODE_TICKS
        state.reached_goal = state.episode_done and episode % 2 == 0
        return self._codec.encode_state(state)

    def exchange(self, frames):
        self._socket.send_multipart(frames)
        while not self._socket.poll(20):
            if self._is_over.is_set():
                raise TestIsOver
        return self._socket.recv()
