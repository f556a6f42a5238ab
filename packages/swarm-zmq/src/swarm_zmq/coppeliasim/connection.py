"""CoppeliaSim's official remote API client, wrapped so that every wait has a timeout."""

import sys
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import zmq

from swarm_zmq.sockets import MAX_FRAME_BYTES

MAX_REPLY_BYTES = 4 << 20  # The state of 64 robots takes 16 KB.

_POLL_MS = 100
# `should_stop` does not interrupt calls younger than this, so that a responsive simulator finishes its tick.
_GRACE_SECONDS = 1.0
_MAIN_MODULE_LOCK = threading.Lock()


class CoppeliaError(ConnectionError):
    """CoppeliaSim refused a call, or sent an invalid reply."""


def import_coppelia_client() -> Any:
    """Returns the `RemoteAPIClient` class. Without the extra, ModuleNotFoundError says how to install it."""
    try:
        from coppeliasim_zmqremoteapi_client import RemoteAPIClient
    except ModuleNotFoundError as error:
        raise ModuleNotFoundError(
            "CoppeliaSim needs an extra. In the repository, run: pip install './packages/swarm-zmq[coppeliasim]'",
            name=error.name,
        ) from None
    return RemoteAPIClient


class CoppeliaConnection:
    """A connection to one CoppeliaSim process. Nothing is sent before the first call.

    A call that takes over `timeout` seconds raises TimeoutError, and a long one raises InterruptedError once
    `should_stop` is true. The next call then reconnects as a new client. Not thread-safe.
    """

    def __init__(
        self, host: str, port: int, *, timeout: float, should_stop: Callable[[], bool] = lambda: False
    ) -> None:
        self.endpoint = f"tcp://{host}:{port}"
        self.timeout, self.should_stop = timeout, should_stop
        self._address = host, port
        self._constants: dict[str, Any] = {}
        self._client: Any = self._new_client()

    def call(self, function: str, *arguments: Any) -> Any:
        """`function` is a full name, such as sim.getObject. Several results come as a tuple."""
        client = self._client = self._client or self._new_client()
        client.socket.check = self.watch(f"did not answer {function}")
        try:
            return client.call(function, arguments)
        except BaseException as error:
            if type(error) is Exception:  # The client raises the server's errors as plain Exceptions.
                reason = str(error).replace("_=NL=_", " ").replace("_=TB=_", " ")
                raise CoppeliaError(f"CoppeliaSim at {self.endpoint} refused {function}: {reason}") from None
            self.close()  # A REQ socket with an unanswered request cannot send another.
            if isinstance(error, OSError) or not isinstance(error, Exception):
                raise
            raise CoppeliaError(
                f"{self.endpoint} answered {function}, but not as CoppeliaSim does ({error!r})."
            ) from error

    def constant(self, name: str) -> Any:
        """The value of sim.NAME, as this CoppeliaSim defines it."""
        if not self._constants:
            self.call("zmqRemoteApi.require", "sim")
            members = self.call("zmqRemoteApi.info", "sim")
            self._constants = {key: member["const"] for key, member in members.items() if "const" in member}
        if name not in self._constants:
            raise CoppeliaError(f"CoppeliaSim at {self.endpoint} has no sim.{name}. This client is written for 4.10.")
        return self._constants[name]

    def watch(self, failure: str) -> Callable[[], None]:
        """Starts a timer, and returns a function that raises on a timeout or a stop. `failure` goes in the message."""
        began = time.monotonic()

        def check() -> None:
            waited = time.monotonic() - began
            if waited > self.timeout:
                raise TimeoutError(f"CoppeliaSim at {self.endpoint} {failure} within {self.timeout:g} s.")
            if waited > _GRACE_SECONDS and self.should_stop():
                raise InterruptedError(f"stopped while waiting for CoppeliaSim at {self.endpoint}")

        return check

    def close(self) -> None:
        if self._client:
            self._client.socket.close()
            self._client.context.term()
            self._client = None

    def _new_client(self) -> Any:
        try:
            with _preserve_require():
                client = import_coppelia_client()(*self._address, verbose=0)
        except zmq.ZMQError as error:
            raise ValueError(f"{self.endpoint} is not an address: {error.strerror}") from None
        client.socket = _TimeoutSocket(client.socket, self.endpoint)
        client.callbackFuncs = _NoCallbacks()
        client.timeout = max(client.timeout, round(self.timeout))  # How long the server remembers an idle client.
        return client


@contextmanager
def _preserve_require() -> Iterator[None]:
    """Restores `__main__.require`, which the client's constructor overwrites."""
    with _MAIN_MODULE_LOCK:
        program = vars(sys.modules["__main__"])
        before = {"require": program["require"]} if "require" in program else {}
        try:
            yield
        finally:
            program.pop("require", None)
            program.update(before)


class _TimeoutSocket:
    """Replaces the client's socket, which has no timeout and no limit on a reply's size."""

    def __init__(self, socket: "zmq.Socket[bytes]", endpoint: str) -> None:
        socket.linger = 0  # Otherwise the client's destructor waits until an unsent request is delivered.
        # Use a new socket: the client's is already connected, and a size limit applies only to later connections.
        self._socket: zmq.Socket[bytes] = socket.context.socket(zmq.REQ)
        self._socket.linger, self._socket.maxmsgsize = 0, MAX_FRAME_BYTES
        self._socket.connect(endpoint)
        socket.close()
        self._endpoint = endpoint
        self.check: Callable[[], None] = lambda: None

    def send(self, request: bytes) -> None:
        self.check()  # A server can also answer "wait" for ever.
        self._await(zmq.POLLOUT)
        self._socket.send(request)

    def recv(self) -> bytes:
        self._await(zmq.POLLIN)
        answer = self._socket.recv()
        if len(answer) > MAX_REPLY_BYTES or self._socket.rcvmore:
            size = "several frames" if self._socket.rcvmore else f"{len(answer)} bytes"
            raise CoppeliaError(
                f"{self._endpoint} answered with {size}, and the limit is one frame of {MAX_REPLY_BYTES} bytes."
            )
        return answer

    def close(self) -> None:
        self._socket.close()

    def _await(self, event: int) -> None:
        while not self._socket.poll(_POLL_MS, event):
            self.check()


class _NoCallbacks:
    """Ignores every callback. The client would otherwise run any function of the main program that a server names."""

    def __contains__(self, name: object) -> bool:
        return True

    def __getitem__(self, name: str) -> Callable[..., None]:
        return lambda *arguments: None
