"""What both ends need: one socket a port, polled together, each with a deadline while its peer's word is due."""

import math
import os
import time
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from typing import Any, NoReturn, TypeVar

import zmq

from swarm_zmq.errors import EndpointError, PeerTimeout, ProtocolError

LOOPBACK = "127.0.0.1"
MAX_FRAME_BYTES = 16 << 20  # Well above the largest valid frame, since ZeroMQ refuses a larger one without a word.
MAX_FRAMES = 64  # In a message. A state has 7 or 8.
MAX_PORTS = 512
NOT_DUE = math.inf
MORE = int(zmq.SNDMORE)  # pyzmq takes a plain integer faster than its own enumeration.

_LATER_FRAMES = range(MAX_FRAMES)
_FLUSH_MILLISECONDS = 1000
_LONGEST_POLL_SECONDS = 3600.0
_DIRECT_SECONDS = 0.005
"""A lone socket is read for this long before it is polled, which spares a quick peer the poll's system calls."""

Heard = TypeVar("Heard")


class Sockets:
    def __init__(self, ports: Sequence[int], host: str, timeout: float, *, listen: bool) -> None:
        if not 0 < timeout < math.inf:
            raise ValueError(f"the timeout must be a positive number of seconds, not {timeout}")
        _check_ports(ports, least=0 if listen else 1)
        _check_open_files(len(ports))
        self._timeout, self._peer_name = timeout, "simulator" if listen else "trainer"
        # A context of our own, because only ending one waits until its ports are free.
        self._context = zmq.Context()
        self.closed, self._listens, self._is_lone = False, listen, len(ports) == 1
        self._each: list[zmq.Socket[bytes]] = []
        self.endpoints: list[str] = []
        try:
            for port in ports:
                self._open(host, port)
        except BaseException:
            self.close()
            raise
        self._indices: dict[object, int] = {socket: index for index, socket in enumerate(self._each)}
        self._polled = [(socket, int(zmq.POLLIN)) for socket in self._each]
        self._receivers: list[Callable[..., Any]] = [socket.recv for socket in self._each]
        # Beneath pyzmq's own wrapper, which doubles the cost for the sake of options that no socket here has.
        self.senders: list[Callable[..., object]] = [super(zmq.Socket, socket).send for socket in self._each]
        self.due_since = [time.monotonic()] * len(ports)
        """For each socket, when its peer's turn began, or `NOT_DUE`."""
        self._next_check = self.due_since[0] + timeout

    def gather(
        self,
        hear: Callable[[int, bytes, list[Any]], Heard | None],
        miss: Callable[[list[int]], list[Heard]],
        wait: float | None,
    ) -> list[Heard]:
        """Pass messages to `hear`, and overdue sockets to `miss`, until either returns something or `wait` is over.

        `hear` gets the socket, the connection (if listening) and the frames. A bad message closes every socket.
        """
        if self.closed:
            raise self.closed_error()
        now = time.monotonic()
        until = now + (self._timeout if wait is None or wait > self._timeout else wait)
        skip_poll = self._is_lone
        while True:
            seconds = (until if until < self._next_check else self._next_check) - now
            heard = []
            for index in (0,) if skip_poll and seconds > _DIRECT_SECONDS else self._poll(seconds):
                receive = self._receivers[index]
                try:
                    peer = receive() if self._listens else b""
                    frames = [frame := receive(0, False)]
                except zmq.Again:  # Also after a poll: a REQ socket drops what is not a reply only once asked for it.
                    continue
                try:
                    for _ in _LATER_FRAMES:
                        if not frame.more:
                            break
                        frames.append(frame := receive(0, False))
                    else:
                        raise ProtocolError(f"a message has more than {MAX_FRAMES} frames")
                    if (news := hear(index, peer, frames)) is not None:
                        heard.append(news)
                except ProtocolError as error:
                    self.close()
                    raise ProtocolError(f"the {self._peer_name} at {self.endpoints[index]}: {error}") from None
            # Judged as of before the poll, so that a pause of our own is never blamed on a peer.
            if now >= self._next_check and (overdue := self._take_overdue(now)):
                heard += miss(overdue)
            if heard or not now < until:
                return heard
            now, skip_poll = time.monotonic(), False

    def time_out(self, silent: list[int]) -> NoReturn:
        for index in silent:
            self._each[index].close(linger=0)
        self.close()
        endpoints = [self.endpoints[index] for index in silent]
        message = f"no word from the {self._peer_name} at {', '.join(endpoints)} for {self._timeout:g} s"
        raise PeerTimeout(message, endpoints)

    def closed_error(self) -> RuntimeError:
        return RuntimeError(f"the link to the {self._peer_name} at {', '.join(self.endpoints)} is closed")

    def close(self) -> None:
        self.closed = True
        self._context.destroy(linger=_FLUSH_MILLISECONDS)

    def _open(self, host: str, port: int) -> None:
        listen = self._listens
        # A REP socket could not hear a restarted simulator while it owed the dead one a reply. A ROUTER can.
        socket = self._context.socket(zmq.ROUTER if listen else zmq.REQ)
        self._each.append(socket)
        socket.maxmsgsize = MAX_FRAME_BYTES
        socket.sndtimeo, socket.rcvtimeo = 0, int(_DIRECT_SECONDS * 1000) if self._is_lone else 0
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
        overdue = [index for index, since in enumerate(self.due_since) if now >= since + self._timeout]
        for index in overdue:
            self.due_since[index] = NOT_DUE
        self._next_check = min(now, *self.due_since) + self._timeout  # A turn that begins later cannot end sooner.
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
    """libzmq aborts the process if it runs out of them at the wrong moment."""
    needed = 3 * ports + 16  # A mailbox, a listener and a connection each, and the context's own.
    with ExitStack() as held:
        try:
            for _ in range(needed):
                held.callback(os.close, os.open(os.devnull, os.O_RDONLY))
        except OSError:
            raise EndpointError(f"{ports} ports need {needed} more open files, which is past `ulimit -n`") from None
