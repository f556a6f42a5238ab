"""One ZeroMQ socket per port, polled together, each with a deadline while a message from its peer is expected."""

import math
import os
import time
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from typing import Any, NoReturn, TypeVar

import zmq

from swarm_zmq.errors import EndpointError, PeerTimeout, ProtocolError

LOOPBACK = "127.0.0.1"
MAX_FRAME_BYTES = 16 << 20  # Well above the largest valid frame, because ZeroMQ drops a larger one silently.
MAX_FRAMES = 64  # Per message. A state has 7 or 8.
MAX_PORTS = 512
NOT_WAITING = math.inf
MORE = int(zmq.SNDMORE)  # pyzmq takes a plain integer faster than its own enumeration.

_FLUSH_MILLISECONDS = 1000
_LONGEST_POLL_SECONDS = 3600.0
# A single socket is read for this long before it is polled, which saves system calls when the peer is fast.
_DIRECT_SECONDS = 0.005

Result = TypeVar("Result")


class Sockets:
    def __init__(self, ports: Sequence[int], host: str, timeout: float, *, listen: bool) -> None:
        if not 0 < timeout < math.inf:
            raise ValueError(f"the timeout must be a positive number of seconds, not {timeout}")
        _check_ports(ports, least=0 if listen else 1)
        _check_open_files(len(ports))
        self._timeout, self._peer_name = timeout, "simulator" if listen else "trainer"
        # Use a private context, because only terminating a context waits until its ports are free.
        self._context = zmq.Context()
        self.closed, self._listens, self._single = False, listen, len(ports) == 1
        self._sockets: list[zmq.Socket[bytes]] = []
        self.endpoints: list[str] = []
        try:
            for port in ports:
                self._open(host, port)
        except BaseException:
            self.close()
            raise
        self._indices: dict[object, int] = {socket: index for index, socket in enumerate(self._sockets)}
        self._polled = [(socket, int(zmq.POLLIN)) for socket in self._sockets]
        self._receivers: list[Callable[..., Any]] = [socket.recv for socket in self._sockets]
        # Bypass pyzmq's `send` wrapper, which doubles the cost to support options that these sockets do not use.
        self.senders: list[Callable[..., object]] = [super(zmq.Socket, socket).send for socket in self._sockets]
        self.waiting_since = [time.monotonic()] * len(ports)  # For each socket, a time or NOT_WAITING.
        self._next_check = self.waiting_since[0] + timeout

    def receive(
        self,
        on_message: Callable[[int, bytes, list[Any]], Result | None],
        on_timeout: Callable[[list[int]], list[Result]],
        wait: float | None,
    ) -> list[Result]:
        """Calls `on_message` and `on_timeout` until either returns a result or `wait` seconds pass.

        `on_message` gets the socket's index, the peer's id (if listening) and the frames. `on_timeout` gets the
        indices of the overdue sockets. A bad message closes every socket.
        """
        self.check_open()
        now = time.monotonic()
        until = now + (self._timeout if wait is None or wait > self._timeout else wait)
        skip_poll = self._single
        while True:
            seconds = (until if until < self._next_check else self._next_check) - now
            results = []
            for index in (0,) if skip_poll and seconds > _DIRECT_SECONDS else self._poll(seconds):
                receive = self._receivers[index]
                try:
                    peer = receive() if self._listens else b""
                    frames = [frame := receive(0, False)]
                except zmq.Again:  # Possible even after a poll: a REQ socket drops a non-reply only when read.
                    continue
                try:
                    for _ in range(MAX_FRAMES):
                        if not frame.more:
                            break
                        frames.append(frame := receive(0, False))
                    else:
                        raise ProtocolError(f"a message has more than {MAX_FRAMES} frames")
                    if (result := on_message(index, peer, frames)) is not None:
                        results.append(result)
                except ProtocolError as error:
                    self.close()
                    raise ProtocolError(f"the {self._peer_name} at {self.endpoints[index]}: {error}") from None
            # Use the time from before the poll, so that a pause in this process never counts as a peer's timeout.
            if now >= self._next_check and (overdue := self._take_overdue(now)):
                results += on_timeout(overdue)
            if results or not now < until:
                return results
            now, skip_poll = time.monotonic(), False

    def raise_timeout(self, silent: list[int]) -> NoReturn:
        for index in silent:
            self._sockets[index].close(linger=0)
        self.close()
        endpoints = [self.endpoints[index] for index in silent]
        message = f"no word from the {self._peer_name} at {', '.join(endpoints)} for {self._timeout:g} s"
        raise PeerTimeout(message, endpoints)

    def check_open(self) -> None:
        if self.closed:
            raise RuntimeError(f"the link to the {self._peer_name} at {', '.join(self.endpoints)} is closed")

    def close(self) -> None:
        self.closed = True
        self._context.destroy(linger=_FLUSH_MILLISECONDS)

    def _open(self, host: str, port: int) -> None:
        listen = self._listens
        # Unlike REP, a ROUTER socket can receive from a restarted simulator while it owes the dead one a reply.
        socket = self._context.socket(zmq.ROUTER if listen else zmq.REQ)
        self._sockets.append(socket)
        socket.maxmsgsize = MAX_FRAME_BYTES
        socket.sndtimeo, socket.rcvtimeo = 0, int(_DIRECT_SECONDS * 1000) if self._single else 0
        if ":" in host:
            socket.ipv6, host = True, f"[{host.strip('[]')}]"
        endpoint = f"tcp://{LOOPBACK if host == 'localhost' else host}:{port}"
        try:
            if listen:
                socket.router_handover = True
                socket.bind(endpoint)
                endpoint = socket.getsockopt_string(zmq.LAST_ENDPOINT)
            else:
                socket.connect(endpoint)
        except zmq.ZMQError as error:
            reason = "the port is in use" if error.errno == zmq.EADDRINUSE else zmq.strerror(error.errno or 0)
            raise EndpointError(f"cannot {'listen on' if listen else 'connect to'} {endpoint}: {reason}") from None
        self.endpoints.append(endpoint)

    def _poll(self, seconds: float) -> list[int]:
        milliseconds = math.ceil(min(seconds, _LONGEST_POLL_SECONDS) * 1000) if seconds > 0 else 0
        return [self._indices[socket] for socket, _ in zmq.zmq_poll(self._polled, milliseconds)]

    def _take_overdue(self, now: float) -> list[int]:
        overdue = [index for index, since in enumerate(self.waiting_since) if now >= since + self._timeout]
        for index in overdue:
            self.waiting_since[index] = NOT_WAITING
        self._next_check = min(now, *self.waiting_since) + self._timeout  # A later wait cannot expire sooner.
        return overdue


def _check_ports(ports: Sequence[int], least: int) -> None:
    if not 1 <= len(ports) <= MAX_PORTS:
        raise EndpointError(f"{len(ports)} ports were given, expected 1 to {MAX_PORTS}")
    for index, port in enumerate(ports):
        if not least <= port <= 65535:
            raise EndpointError(f"port {port} is not between {least} and 65535")
        if port and port in ports[:index]:
            raise EndpointError(f"port {port} is given twice")


def _check_open_files(ports: int) -> None:
    """Checks in advance, because libzmq may abort the process if it runs out of file descriptors."""
    needed = 3 * ports + 16  # A mailbox, a listener and a connection each, and the context's own.
    with ExitStack() as held:
        try:
            for _ in range(needed):
                held.callback(os.close, os.open(os.devnull, os.O_RDONLY))
        except OSError:
            raise EndpointError(f"{ports} ports need {needed} more open files, which is past `ulimit -n`") from None
