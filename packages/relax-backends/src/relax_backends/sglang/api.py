"""SGLang's HTTP interface. No call goes through a proxy."""

import asyncio
import json
import threading
from collections.abc import Awaitable, Callable
from concurrent.futures import Future
from dataclasses import dataclass, field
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
    """The port on which a prefill server sets up KV cache transfers to the decode servers."""
    first_gpu: int = field(default=0, compare=False)
    """Where a launched server's GPUs begin, among those that this process sees."""


class RefusedError(RunError):
    """The server answered, with an error."""

    def __init__(self, message: str, status: int) -> None:
        super().__init__(message)
        self.status = status


def new_session() -> aiohttp.ClientSession:
    """A session with no timeout, since a response may take hours. The watchdog detects frozen servers."""
    connector = aiohttp.TCPConnector(limit=0, keepalive_timeout=_KEEP_ALIVE_SECONDS)
    return aiohttp.ClientSession(connector=connector, timeout=aiohttp.ClientTimeout(), trust_env=False)


async def call(
    session: aiohttp.ClientSession,
    url: str,
    path: str,
    body: dict[str, Any] | None,
    timeout: float | None = None,
    *,
    extra_bytes: int = 0,
) -> Any:
    """POST `body`, or GET without one. Returns the parsed reply, or None if it is not JSON.

    The reply may be `extra_bytes` longer than the usual limit.
    """
    name, method = server_name(url), "GET" if body is None else "POST"
    try:
        async with asyncio.timeout(timeout) as limit, session.request(method, _route(url, path), json=body) as reply:
            content = await _read(reply, f"{name} answered {path}", MAX_REPLY_BYTES + extra_bytes)
    except (aiohttp.ClientError, OSError) as error:
        # The cause is dropped because aiohttp's errors quote the URL, which may hold a secret.
        problem = f"does not answer ({without_secrets_of(url, str(error))})"
        problem = f"has not answered for {timeout:g} s" if limit.expired() else problem
        raise ServiceLostError(f"{name} {problem}.") from None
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
    """Join the two, keeping the query of the server's URL, which may hold an API key."""
    server, route = urlsplit(url), urlsplit(path)
    query = "&".join(filter(None, [server.query, route.query]))
    return server._replace(path=server.path.rstrip("/") + route.path, query=query).geturl()


async def _read(reply: aiohttp.ClientResponse, subject: str, limit: int) -> bytearray:
    content = bytearray()
    while max(len(content), reply.content_length or 0) <= limit:
        if not (chunk := await reply.content.readany()):
            return content
        content += chunk
    raise RefusedError(f"{subject} with more than {limit} bytes.", HTTPStatus.REQUEST_ENTITY_TOO_LARGE)


def call_blocking(url: str, path: str, body: dict[str, Any] | None = None, *, timeout: float) -> Any:
    return run_blocking(lambda session: call(session, url, path, body, timeout))


def run_blocking(work: Callable[[aiohttp.ClientSession], Awaitable[Result]]) -> Result:
    """Run `work` with a new session and wait for it. This works on any thread, with or without an event loop."""

    async def connected() -> Result:
        async with new_session() as session:
            return await work(session)

    return in_background(lambda: asyncio.run(connected())).result()


def in_background(work: Callable[[], Result]) -> Future[Result]:
    """Run `work` on a daemon thread, so that waiting for a dead server cannot keep the process alive."""
    outcome: Future[Result] = Future()
    outcome.set_running_or_notify_cancel()

    def run() -> None:
        try:
            outcome.set_result(work())
        except Exception as error:
            outcome.set_exception(error)

    threading.Thread(target=run, name="sglang-call", daemon=True).start()
    return outcome
