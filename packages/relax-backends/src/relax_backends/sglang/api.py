"""SGLang's HTTP interface. No call goes through a proxy."""

import asyncio
import json
import threading
from collections.abc import Callable
from concurrent.futures import Future
from dataclasses import dataclass
from http import HTTPStatus
from typing import Any, TypeVar
from urllib.parse import urlsplit

import aiohttp

from relax_backends.sglang.config import Kind
from relax_core import RunError, ServiceLostError, shown_url, without_secrets_of

Result = TypeVar("Result")

# Under the 5 s after which SGLang closes an idle connection, so that none is closed just as it is used.
_KEEP_ALIVE_SECONDS = 2

MAX_REPLY_BYTES = 256 << 20
"""The log-probs of a million tokens take about 40 MiB."""


@dataclass(frozen=True)
class Endpoint:
    url: str
    kind: Kind = "regular"
    bootstrap_port: int | None = None
    """Where a prefill server meets the decode servers."""


class RefusedError(RunError):
    """The server answered, with an error."""

    def __init__(self, message: str, status: int) -> None:
        super().__init__(message)
        self.status = status


def new_session() -> aiohttp.ClientSession:
    """It sets no time limit, as a response may take hours. Frozen servers are for the watch to find."""
    connector = aiohttp.TCPConnector(limit=0, keepalive_timeout=_KEEP_ALIVE_SECONDS)
    return aiohttp.ClientSession(connector=connector, timeout=aiohttp.ClientTimeout(), trust_env=False)


async def call(session: aiohttp.ClientSession, url: str, path: str, body: dict[str, Any] | None = None) -> Any:
    """POST `body`, or GET without one. Returns the reply's JSON, if it is that."""
    name = server_name(url)
    try:
        async with session.request("GET" if body is None else "POST", _route(url, path), json=body) as reply:
            content = await _read(reply, f"{name} answered {path}")
    except (aiohttp.ClientError, OSError) as error:
        # Not chained, as aiohttp's errors quote the URL.
        raise ServiceLostError(f"{name} does not answer ({without_secrets_of(url, str(error))}).") from None
    if reply.status != 200:
        detail = without_secrets_of(url, content[:10_000].decode(errors="replace"))[:500]
        raise RefusedError(f"{name} answered {path} with {reply.status}: {detail}", reply.status)
    try:
        return json.loads(content)
    except ValueError:
        return None


def server_name(url: str) -> str:
    return f"SGLang at {shown_url(url)}"


def _route(url: str, path: str) -> str:
    """A key in the server's URL goes with every request."""
    server, route = urlsplit(url), urlsplit(path)
    query = "&".join(filter(None, [server.query, route.query]))
    return server._replace(path=server.path.rstrip("/") + route.path, query=query).geturl()


async def _read(reply: aiohttp.ClientResponse, subject: str) -> bytearray:
    content = bytearray()
    while max(len(content), reply.content_length or 0) <= MAX_REPLY_BYTES:
        if not (piece := await reply.content.readany()):
            return content
        content += piece
    raise RefusedError(f"{subject} with more than {MAX_REPLY_BYTES} bytes.", HTTPStatus.REQUEST_ENTITY_TOO_LARGE)


def call_blocking(url: str, path: str, body: dict[str, Any] | None = None, *, timeout: float) -> Any:
    """`call`, from any thread."""

    async def once() -> Any:
        try:
            async with new_session() as session, asyncio.timeout(timeout):
                return await call(session, url, path, body)
        except TimeoutError:
            raise ServiceLostError(f"{server_name(url)} has not answered for {timeout:g} s.") from None

    return in_background(lambda: asyncio.run(once())).result()


def in_background(work: Callable[[], Result]) -> Future[Result]:
    """Run `work` on a thread that can be left behind, should it wait for a server that is gone."""
    outcome: Future[Result] = Future()
    outcome.set_running_or_notify_cancel()

    def run() -> None:
        try:
            outcome.set_result(work())
        except Exception as error:
            outcome.set_exception(error)

    threading.Thread(target=run, name="sglang-call", daemon=True).start()
    return outcome
