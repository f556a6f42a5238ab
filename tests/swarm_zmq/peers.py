"""Plain ZeroMQ sockets that act as the peer."""

import socket
import time

import pytest
import zmq

TIMEOUT = 30
"""Seconds to wait for something that should happen."""


class Peers:
    def __init__(self, context: zmq.Context) -> None:
        self._context = context
        self._open: list[zmq.Socket] = []

    def simulator(self, port: int, kind: int = zmq.REQ, host: str = "127.0.0.1", identity: bytes = b"") -> zmq.Socket:
        peer = self._socket(kind)
        if identity:
            peer.identity = identity
        peer.connect(f"tcp://{host}:{port}")
        return peer

    def trainer(self, kind: int = zmq.REP) -> tuple[zmq.Socket, int]:
        peer = self._socket(kind)
        return peer, peer.bind_to_random_port("tcp://127.0.0.1")

    def _socket(self, kind: int) -> zmq.Socket:
        self._open.append(peer := self._context.socket(kind))
        peer.rcvtimeo, peer.linger = TIMEOUT * 1000, 0
        return peer


def let_time_pass(monkeypatch: pytest.MonkeyPatch, seconds: float) -> None:
    clock = time.monotonic
    monkeypatch.setattr(time, "monotonic", lambda: clock() + seconds)


def is_free(port: int) -> bool:
    with socket.socket() as probe:
        probe.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        try:
            probe.bind(("127.0.0.1", port))
        except OSError:
            return False
        return True
