"""The HTTP client of the coordinator."""

import json
import logging
import socket
import time
from dataclasses import dataclass, field
from http import HTTPStatus
from http.client import HTTPConnection, HTTPException
from typing import Any
from urllib.parse import urlsplit

from relax_dcs.errors import DcsError, RemovedError

logger = logging.getLogger(__name__)

MAX_RESPONSE_BYTES = 64 << 20


@dataclass(frozen=True)
class Address:
    """A coordinator's URL and token. Wherever an address is taken, a plain URL works if there is no token."""

    url: str
    token: str | None = field(default=None, repr=False)


class Client:
    """Built on `http.client`, which never goes through a proxy named in the environment."""

    def __init__(self, address: Address | str, timeout: float) -> None:
        if isinstance(address, str):
            address = Address(address)
        if not timeout > 0:
            raise ValueError(f"timeout must be above 0 seconds, not {timeout}.")
        url = urlsplit(address.url)
        if url.scheme != "http" or not url.hostname or not url.port:
            raise ValueError(f"A coordinator's URL looks like http://HOST:PORT, not '{address.url}'.")
        self.address = address
        self.timeout = timeout
        self._host, self._port = url.hostname, url.port

    def connect(self) -> HTTPConnection:
        # The extra second is for a long poll, which the coordinator may hold for the whole time-out.
        return HTTPConnection(self._host, self._port, timeout=self.timeout + 1)

    def await_coordinator(self) -> None:
        """Wait until the coordinator listens or the time-out passes, so that processes may start in any order."""
        began, has_warned = time.monotonic(), False
        while (waited := time.monotonic() - began) < self.timeout:
            try:
                self.call("topology")
                return
            except DcsError as error:
                if not isinstance(error.__cause__, ConnectionRefusedError):
                    raise
            if waited > 5 and not has_warned:
                logger.warning("Waiting for the weight-sync coordinator at %s to start.", self.address.url)
                has_warned = True
            time.sleep(0.1)

    def call(self, operation: str, connection: HTTPConnection | None = None, /, **arguments: Any) -> Any:
        """Opens a connection for this call unless one is given, so that any thread may call it."""
        headers = {"Content-Type": "application/json"}
        if self.address.token:
            headers["Authorization"] = f"Bearer {self.address.token}"
        http = connection or self.connect()
        try:
            http.request("POST", f"/{operation}", json.dumps(arguments).encode(), headers)
            response = http.getresponse()
            if response.length is None or response.length > MAX_RESPONSE_BYTES:
                raise ValueError(f"a reply must give its length, of at most {MAX_RESPONSE_BYTES} bytes")
            body = json.loads(response.read())
        except (OSError, HTTPException, ValueError, RecursionError) as error:
            http.close()
            raise DcsError(
                f"The weight-sync coordinator at {self.address.url} did not answer ({error}; time-out "
                f"{self.timeout:g} s). Check that it is running and that this host can reach it."
            ) from error
        finally:
            if connection is None:
                http.close()
        if response.status == HTTPStatus.GONE:
            raise RemovedError(body)
        if response.status != HTTPStatus.OK:
            raise DcsError(f"The weight-sync coordinator at {self.address.url} refused '{operation}': {body}")
        return body

    def local_ip(self) -> str:
        """This host's address on the route to the coordinator. It does not depend on resolving this host's name."""
        family, _, _, _, target = socket.getaddrinfo(self._host, self._port, socket.AF_INET)[0]
        with socket.socket(family, socket.SOCK_DGRAM) as probe:
            probe.connect(target)  # Connecting a UDP socket picks a route and sends nothing.
            return str(probe.getsockname()[0])
