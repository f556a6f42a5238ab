"""The trainer's end of the ARGoS protocol beside a bare pyzmq echo: uv run benchmarks/swarm_wire.py

The simulator is another process. Like ARGoS it is a plain REQ socket on loopback TCP, and it does no work of its own:
it sends one state of 4 robots and 2 obstacles over and over. We parse and check each state, and check and encode the
actions. The echo takes the same frames unread and answers with ready-made bytes. It runs in each of several ways, and
the fastest counts.
"""

import json
import multiprocessing
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial

import numpy as np
import zmq

from swarm_zmq import Codec, Handshake, TrainerEnd

HANDSHAKE = Handshake(robots=4, obstacles=2)
ROUNDS, TICKS = 250, 100
TIMEOUT_SECONDS = 60

ACTIONS = np.random.default_rng(0).uniform(-0.1, 0.1, (HANDSHAKE.robots, 3)).astype(np.float32) * np.float32([1, 1, 0])


def state_frames() -> list[bytes]:
    codec, rng = Codec(HANDSHAKE), np.random.default_rng(0)
    state = codec.blank_state()
    for array in (state.observations, state.rewards, state.stats, state.poses, state.payload, state.obstacles):
        array[:] = rng.uniform(-180, 180, array.shape)
    return codec.encode_state(state)


def play_simulator(port: int) -> None:
    socket = zmq.Context().socket(zmq.REQ)
    socket.rcvtimeo, socket.linger = TIMEOUT_SECONDS * 1000, 0
    socket.connect(f"tcp://127.0.0.1:{port}")
    socket.send(HANDSHAKE.encode())
    *frames, last = state_frames()
    more = int(zmq.SNDMORE)
    while True:
        socket.recv()
        for frame in frames:
            socket.send(frame, more)
        socket.send(last)


@contextmanager
def simulator(port: int) -> Iterator[None]:
    process = multiprocessing.get_context("spawn").Process(target=play_simulator, args=(port,))
    process.start()
    try:
        yield
    finally:
        process.kill()
        process.join()


def serve(end: TrainerEnd) -> None:
    for _ in range(TICKS):
        (event,) = end.receive()
        end.reply(event.world, ACTIONS)


def echo_multipart(socket: zmq.Socket) -> None:
    reply = ACTIONS.tobytes()
    for _ in range(TICKS):
        socket.recv_multipart()
        socket.send(reply)


def echo_counted(socket: zmq.Socket, copy: bool) -> None:
    """Knows how many frames a state has, and so never asks whether more follow."""
    reply, frames, recv = ACTIONS.tobytes(), range(8), socket.recv
    for _ in range(TICKS):
        for _ in frames:
            recv(0, copy)
        socket.send(reply)


ECHOES = {
    "echo, recv_multipart": echo_multipart,
    "echo, counted frames": partial(echo_counted, copy=True),
    "echo, counted, no copy": partial(echo_counted, copy=False),
}


def rate(work: Callable[[], None]) -> float:
    start = time.perf_counter()
    work()
    return TICKS / (time.perf_counter() - start)


def measure() -> dict[str, np.ndarray]:
    """Each side's ticks a second in each round. Within a round the sides take turns."""
    with ExitStack() as stack:
        end = stack.enter_context(TrainerEnd([0], timeout=TIMEOUT_SECONDS))
        stack.enter_context(simulator(end.ports[0]))
        end.receive()
        socket = stack.enter_context(stack.enter_context(zmq.Context()).socket(zmq.REP))
        socket.linger = 0
        stack.enter_context(simulator(socket.bind_to_random_port("tcp://127.0.0.1")))
        if not socket.poll(TIMEOUT_SECONDS * 1000):
            raise TimeoutError("the echo's simulator did not start")
        socket.recv()
        socket.send(b"ok")
        sides = {"ours": partial(serve, end)} | {name: partial(echo, socket) for name, echo in ECHOES.items()}
        _warm_up, *rounds = [{name: rate(work) for name, work in sides.items()} for _ in range(ROUNDS + 1)]
    return {name: np.array([rates[name] for rates in rounds]) for name in sides}


def main() -> None:
    rates = measure()
    print(f"{'side':<25}{'ticks a second':>15}{'µs a tick':>11}")
    for name, rounds in rates.items():
        print(f"{name:<25}{np.median(rounds):>15,.0f}{1e6 / np.median(rounds):>11.1f}")
    # Paired by round, so that a change in the machine's load falls on both sides.
    ratio = min(np.median(rates["ours"] / rates[name]) for name in ECHOES)
    print(json.dumps({"ratios": {"round_trip": round(float(ratio), 2)}}))


if __name__ == "__main__":
    main()
