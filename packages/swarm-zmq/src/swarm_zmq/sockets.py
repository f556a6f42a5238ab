"""What both ends need: one socket a port, polled together, each with a deadline while its peer's word is due."""

import math
import time
from collections.abc import Callable, Sequence
from typing import Any, NoReturn, TypeVar

import zmq

from swarm_zmq.errors import EndpointError, PeerTimeout, ProtocolError

LOOPBACK = "127.0.0.1"
MAX_FRAME_BYTES = 1 << 20
MAX_PORTS = 512
MORE = int(zmq.SNDMORE)  # pyzmq takes a plain integer faster than its own enumeration.

_FLUSH_MILLISECONDS = 1000
_LONGEST_POLL_SECONDS = 3600.0

Heard = TypeVar("Heard")


class Sockets:
    def __init__(self, ports: Sequence[int], host: str, timeout: float, *, listen: bool) -> None:
        if not 0 < timeout < math.inf:
            raise ValueError(f"the timeout must be a positive number of seconds, not {timeout}")
        _check_ports(ports, least=0 if listen else 1)
        self._timeout, self._peer_name = timeout, "simulator" if listen else "trainer"
        # A context of our own, because only ending one waits until its ports are free.
        self._context = zmq.Context()
        self.each: list[zmq.Socket[bytes]] = []
        self.endpoints: list[str] = []
        try:
            for port in ports:
                self._open(host, port, listen)
        except BaseException:
            self.close()
            raise
        self._indices: dict[object, int] = {socket: index for index, socket in enumerate(self.each)}
        self._polled = [(socket, int(zmq.POLLIN)) for socket in self.each]
        self.due_since = dict.fromkeys(range(len(ports)), time.monotonic())
        """For the sockets whose peer's turn it is, when that began. The longest wait comes first."""

    def expect(self, index: int) -> None:
        self.due_since.pop(index, None)
        self.due_since[index] = time.monotonic()

    def gather(
        self,
        hear: Callable[[int, list[Any]], Heard | None],
        miss: Callable[[list[int]], list[Heard]],
        wait: float | None,
    ) -> list[Heard]:
        """Pass messages to `hear`, and overdue sockets to `miss`, until either returns something or `wait` is over.

        A bad message closes every socket.
        """
        self.require_open()
        now = time.monotonic()
        until = now + (self._timeout if wait is None else min(self._timeout, wait))
        while True:
            deadline = next(iter(self.due_since.values()), math.inf) + self._timeout
            seconds = max(0.0, min(until - now, deadline - now, _LONGEST_POLL_SECONDS))
            heard = []
            for socket, _ in zmq.zmq_poll(self._polled, math.ceil(seconds * 1000)):
                index = self._indices[socket]
                try:
                    frames = [frame := socket.recv(0, False)]
                except zmq.Again:  # A REQ socket drops what is not a reply, but only once asked for it.
                    continue
                while frame.more:
                    frames.append(frame := socket.recv(0, False))
                try:
                    if (news := hear(index, frames)) is not None:
                        heard.append(news)
                except ProtocolError as error:
                    self.close()
                    raise ProtocolError(f"the {self._peer_name} at {self.endpoints[index]}: {error}") from None
            # Judged as of before the poll, so that a pause of our own is never blamed on a peer.
            if now >= deadline and (overdue := self._take_overdue(now)):
                heard += miss(overdue)
            if heard or now >= until:
                return heard
            now = time.monotonic()

    def time_out(self, silent: list[int]) -> NoReturn:
        for index in silent:
            self.each[index].close(linger=0)
        self.close()
        endpoints = [self.endpoints[index] for index in silent]
        message = f"no word from the {self._peer_name} at {', '.join(endpoints)} for {self._timeout:g} s"
        raise PeerTimeout(message, endpoints)

    def require_open(self) -> None:
        if self._context.closed:
            raise RuntimeError(f"the link to the {self._peer_name} at {', '.join(self.endpoints)} is closed")

    def close(self) -> None:
        self._context.destroy(linger=_FLUSH_MILLISECONDS)

    def _open(self, host: str, port: int, listen: bool) -> None:
        # A REP socket could not hear a restarted simulator while it owed the dead one a reply. A ROUTER can.
        socket = self._context.socket(zmq.ROUTER if listen else zmq.REQ)
        self.each.append(socket)
        socket.maxmsgsize = MAX_FRAME_BYTES
        socket.rcvtimeo = socket.sndtimeo = 0  # Only the poll may wait.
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

    def _take_overdue(self, now: float) -> list[int]:
        overdue = sorted(index for index, since in self.due_since.items() if now >= since + self._timeout)
        for index in overdue:
            del self.due_since[index]
        return overdue


def _check_ports(ports: Sequence[int], least: int) -> None:
    if not 1 <= len(ports) <= MAX_PORTS:
        raise EndpointError(f"{len(ports)} ports were given, expected 1 to {MAX_PORTS}")
    for index, port in enumerate(ports):
        if not least <= port <= 65535:
            raise EndpointError(f"port {port} is not between {least} and 65535")
        if port and port in ports[:index]:
            raise EndpointError(f"port {port} is given twice")
