"""The HTTP server through which peers find each other. No weights pass through it."""

import hmac
import ipaddress
import json
import logging
import socket
import threading
from collections.abc import Callable
from contextlib import AbstractContextManager, suppress
from dataclasses import dataclass, fields
from http import HTTPStatus
from http.server import BaseHTTPRequestHandler
from socketserver import ThreadingTCPServer
from typing import Any, Literal

from relax_dcs.client import Address
from relax_dcs.errors import DcsError, RemovedError
from relax_dcs.registry import Registry
from relax_dcs.rendezvous import Rendezvous

logger = logging.getLogger(__name__)

MAX_BODY_BYTES = 1 << 20


@dataclass(frozen=True, kw_only=True)
class Peer:
    name: str
    role: Literal["sender", "receiver"]
    version: int | None
    seconds_since_heartbeat: float
    lost: str | None
    """Why the peer is unreachable, or None."""


class Coordinator(AbstractContextManager["Coordinator"]):
    """Serves from construction until `close`. A peer silent for `heartbeat_timeout` seconds counts as lost."""

    def __init__(
        self, host: str = "127.0.0.1", port: int = 0, *, token: str | None = None, heartbeat_timeout: float = 30.0
    ) -> None:
        if not heartbeat_timeout > 0:
            raise ValueError(f"heartbeat_timeout must be above 0 seconds, not {heartbeat_timeout}.")
        if token and not (token.isascii() and token.isprintable() and token == token.strip()):
            raise ValueError("The token must be printable ASCII with no space at either end.")
        try:
            ip = ipaddress.ip_address(socket.gethostbyname(host))
            if not ip.is_loopback and not token:
                raise ValueError(f"A coordinator on '{host}' is open to other hosts. Give it a token.")
            self._server = _Server((str(ip), port), token, Registry(heartbeat_timeout))
        except OSError as error:
            raise DcsError(f"The weight-sync coordinator cannot listen on {host}:{port}: {error}.") from error
        reachable = socket.gethostname() if ip.is_unspecified else ip
        self.address = Address(f"http://{reachable}:{self._server.server_address[1]}", token)
        threading.Thread(target=self._server.serve_forever, args=(0.1,), name="dcs-coordinator", daemon=True).start()

    def peers(self) -> list[Peer]:
        """In the order in which they joined."""
        entries = self._server.registry.topology()["peers"]
        return [Peer(**{field.name: entry[field.name] for field in fields(Peer)}) for entry in entries]

    def close(self) -> None:
        self._server.shutdown()
        self._server.server_close()
        for connection in list(self._server.connections):
            with suppress(OSError):
                connection.shutdown(socket.SHUT_RDWR)

    def __exit__(self, *_: object) -> None:
        self.close()


class _Server(ThreadingTCPServer):
    # Not `HTTPServer`, which looks up its own name when it binds and stalls where there is no DNS.
    daemon_threads = True
    allow_reuse_address = True
    request_queue_size = 1024

    def __init__(self, address: tuple[str, int], token: str | None, registry: Registry) -> None:
        super().__init__(address, _Handler)
        self.authorization = f"Bearer {token}".encode() if token else None
        self.registry = registry
        self.connections: set[socket.socket] = set()
        store = Rendezvous()
        operations: list[Callable[..., Any]] = [
            *(registry.register, registry.heartbeat, registry.send, registry.evict, registry.leave, registry.topology),
            *(store.join, store.put, store.get, store.add, store.swap, store.delete, store.clear),
        ]
        self.operations = {f"/{operation.__name__}": operation for operation in operations}


class _Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True
    timeout = 600
    server: _Server
    _heartbeat_peer: str | None = None

    def handle(self) -> None:
        self.server.connections.add(self.connection)
        try:
            with suppress(OSError):
                super().handle()
        finally:
            self.server.connections.discard(self.connection)
            # The kernel closes a killed process's sockets, which reveals the loss far sooner than missed heartbeats.
            if self._heartbeat_peer:
                self.server.registry.disconnect(self._heartbeat_peer)

    def do_POST(self) -> None:
        status, result = self._dispatch()
        body = json.dumps(result).encode()
        self.send_response(status)
        self.send_header("Content-Type", "application/json")
        self.send_header("Content-Length", str(len(body)))
        if status != HTTPStatus.OK:
            self.send_header("Connection", "close")
        self.end_headers()
        self.wfile.write(body)

    def _dispatch(self) -> tuple[HTTPStatus, Any]:
        length = self.headers.get("Content-Length", "")
        if not length.isdecimal() or len(length) > 9 or int(length) > MAX_BODY_BYTES:
            return HTTPStatus.REQUEST_ENTITY_TOO_LARGE, f"give a Content-Length of at most {MAX_BODY_BYTES} bytes."
        body = self.rfile.read(int(length))
        expected = self.server.authorization
        if expected and not hmac.compare_digest(self.headers.get("Authorization", "").encode(), expected):
            return HTTPStatus.UNAUTHORIZED, "the token is missing or wrong. Use the coordinator's own address."
        # Browsers send this type cross-origin only after a preflight, so web pages cannot reach a tokenless server.
        if self.headers.get_content_type() != "application/json":
            return HTTPStatus.UNSUPPORTED_MEDIA_TYPE, "send application/json."
        if self.path not in self.server.operations:
            return HTTPStatus.NOT_FOUND, "there is no such operation."
        try:
            arguments = json.loads(body)
            result = self.server.operations[self.path](**arguments)
        except RemovedError as error:
            return HTTPStatus.GONE, str(error)
        except (TypeError, ValueError, RecursionError) as error:
            return HTTPStatus.BAD_REQUEST, f"{error}."
        if self.path == "/heartbeat":
            self._heartbeat_peer = arguments["peer"]
        return HTTPStatus.OK, result

    def log_message(self, format: str, *args: Any) -> None:
        logger.debug(format, *args)
