"""OpenEnv's protocol: a session is a WebSocket, on which `reset` and `step` travel as JSON."""

import asyncio
import json
import logging
from collections.abc import AsyncIterator, Mapping
from contextlib import asynccontextmanager, suppress
from time import monotonic
from typing import Any

import aiohttp
from yarl import URL

from relax_core import AgentLostError, EpisodeError, shown_origin, without_secrets_of
from relax_rollout.limits import MAX_SERVER_REPLY_BYTES

logger = logging.getLogger(__name__)

_Json = dict[str, Any]

_RETRY_SECONDS = 0.1
_SECONDS_UNTIL_WARNING = 2.0
_CLOSE_SECONDS = 2.0
_HEALTH_SECONDS = 30.0


class ServerError(EpisodeError):
    """The server answered with an error, of which `data` has the `code` and the details."""

    def __init__(self, data: Mapping[str, Any]) -> None:
        super().__init__(f"openenv: the server answered {data.get('code')}: {data.get('message')}")
        self.data = data


class NoAnswerError(Exception):
    pass


class Session:
    """All its requests together may take `seconds`."""

    def __init__(self, socket: aiohttp.ClientWebSocketResponse, seconds: float) -> None:
        self._socket, self._seconds, self._left = socket, seconds, seconds
        # aiohttp answers pings only during a read, and servers drop a session that is silent while the model writes.
        self._reading = asyncio.create_task(socket.receive())

    async def request(self, kind: str, data: Mapping[str, Any] | None = None) -> _Json:
        began = monotonic()
        try:
            async with asyncio.timeout(self._left):
                with suppress(ConnectionError):  # A server that closed the session has said why.
                    await self._socket.send_json({"type": kind} if data is None else {"type": kind, "data": data})
                message = await self._reading
        except TimeoutError:
            raise NoAnswerError(f"no answer to {kind} within {self._seconds:g} s (--agent-timeout)") from None
        self._left -= monotonic() - began
        self._reading = asyncio.create_task(self._socket.receive())
        if message.type is not aiohttp.WSMsgType.TEXT:
            raise NoAnswerError(f"the connection closed during {kind}")
        reply = json.loads(message.data)
        if reply["type"] == "error":
            raise ServerError(reply["data"])
        return dict(reply["data"])

    async def close(self) -> None:
        """The server frees the session before it closes the socket, so after that wait there is room for another."""
        try:
            with suppress(ConnectionError, TimeoutError):
                async with asyncio.timeout(_CLOSE_SECONDS):
                    if not self._reading.done():
                        await self._socket.send_json({"type": "close"})
                        await self._reading
        finally:
            self._reading.cancel()
            await self._socket.close()


class OpenEnvClient:
    """One server, in one event loop. `seconds` limits each session, and the wait for a free one."""

    def __init__(self, url: str, headers: Mapping[str, str], seconds: float) -> None:
        self.name = f"OpenEnv server {shown_origin(url)}"
        self._url, self._seconds = url, seconds
        self._http = aiohttp.ClientSession(headers=headers, connector=aiohttp.TCPConnector(limit=0), trust_env=True)
        self._open_sessions, self._last_closed = 0, 0.0
        self._has_warned = False

    async def get(self, path: str) -> Any:
        timeout = aiohttp.ClientTimeout(min(self._seconds, _HEALTH_SECONDS))
        try:
            async with self._http.get(self._at(path), timeout=timeout, raise_for_status=True) as response:
                return await response.json()
        except (aiohttp.ClientError, TimeoutError, ValueError) as error:
            raise NoAnswerError(self._described(error, f"/{path}")) from None

    async def open(self) -> Session:
        """A session, or the server's refusal of one."""
        try:
            async with asyncio.timeout(self._seconds):
                socket = await self._http.ws_connect(
                    self._at("ws"),
                    max_msg_size=MAX_SERVER_REPLY_BYTES,
                    timeout=aiohttp.ClientWSTimeout(ws_close=_CLOSE_SECONDS),
                )
        except (aiohttp.ClientError, TimeoutError) as error:
            raise NoAnswerError(self._described(error, "/ws")) from None
        session = Session(socket, self._seconds)
        try:
            await session.request("state")  # The server says nothing when it admits a session, so ask it something.
        except BaseException as error:
            if not (isinstance(error, ServerError) and error.data.get("code") == "EXECUTION_ERROR"):
                await session.close()
                raise
        return session

    @asynccontextmanager
    async def episode(self) -> AsyncIterator[Session]:
        """A session, once there is room. If it breaks, the episode fails, or the run if the whole server is gone."""
        try:
            session = await self._when_free()
            self._open_sessions += 1
            try:
                yield session
            finally:
                self._open_sessions, self._last_closed = self._open_sessions - 1, monotonic()
                await session.close()
        except NoAnswerError as error:
            try:
                await self.get("health")
            except NoAnswerError as second:
                raise AgentLostError(f"The {self.name}", f"{error}, and then {second}.") from None
            raise EpisodeError(f"openenv: {error}") from None

    async def close(self) -> None:
        await self._http.close()

    async def _when_free(self) -> Session:
        began = monotonic()
        while True:
            try:
                return await self.open()
            except ServerError as error:
                if capacity_in(error) is None:
                    raise
            if not self._open_sessions and monotonic() - max(began, self._last_closed) > self._seconds:
                reason = (
                    f"it has had no free session for {self._seconds:g} s. They hang, or another client holds them."
                )
                raise AgentLostError(f"The {self.name}", reason)
            if not self._has_warned and monotonic() - began > _SECONDS_UNTIL_WARNING:
                self._has_warned = True
                logger.warning(
                    "Episodes are waiting for a session of the %s. If another client holds some, lower "
                    "--agent-concurrency.",
                    self.name,
                )
            await asyncio.sleep(_RETRY_SECONDS)

    def _at(self, path: str) -> URL:
        base = URL(self._url)
        return (base / path).with_query(base.query)

    def _described(self, error: Exception, path: str) -> str:
        if isinstance(error, aiohttp.ContentTypeError | ValueError):
            return f"{path} gave no JSON"
        if isinstance(error, aiohttp.ClientResponseError):
            return f"{path} gave HTTP {error.status}"
        reason = "no answer in time" if isinstance(error, TimeoutError) else without_secrets_of(self._url, str(error))
        return f"{path} failed ({reason})"


def capacity_in(error: BaseException) -> int | None:
    """The most sessions that the server holds, if it refused one for that reason."""
    is_full = isinstance(error, ServerError) and error.data.get("code") == "CAPACITY_REACHED"
    return int(error.data.get("max_sessions", 1)) if isinstance(error, ServerError) and is_full else None
