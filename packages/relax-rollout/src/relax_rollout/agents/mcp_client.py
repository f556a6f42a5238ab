"""The connection to one MCP server, which all episodes share."""

import asyncio
import shlex
from collections.abc import AsyncIterator, Mapping
from contextlib import AsyncExitStack, asynccontextmanager, suppress
from typing import Any

import anyio
import httpx2
from mcp import Client, MCPError
from mcp.client.stdio import get_default_environment
from mcp.client.streamable_http import streamable_http_client
from mcp.shared.message import SessionMessage
from mcp.types import INVALID_PARAMS, jsonrpc_message_adapter

from relax_core import AgentLostError, EpisodeError, InputError, shown_origin, suggest, without_secrets_of
from relax_rollout.agents.child_server import ChildServer
from relax_rollout.agents.config import McpServer
from relax_rollout.agents.mcp_results import tool_schema
from relax_rollout.data.locations import local_path

_START_SECONDS = 120.0  # A command may first install the server, as npx and uvx do.
_STOP_SECONDS = 2.0
_MAX_TOOL_PAGES = 100


class McpClient:
    """Connects at the first call, and again if the connection breaks. `timeout` is for each request."""

    def __init__(self, server: McpServer, timeout: float, concurrency: int) -> None:
        self._server, self._timeout, self._concurrency = server, timeout, concurrency
        self.name = f"MCP server {shown_origin(server.url) if server.url else repr(server.command)}"
        self._slots, self._changing = asyncio.Semaphore(concurrency), asyncio.Lock()
        self._connection: _Connection | None = None
        self._lost: str | None = None

    async def schemas(self) -> list[dict[str, Any]]:
        """List the tools over a connection of its own, so that this may run in any event loop."""
        connection, tools, cursor = _Connection(self._server, self._timeout), [], None
        try:
            client = await connection.opened()
            for _ in range(_MAX_TOOL_PAGES):
                page = await asyncio.wait_for(client.list_tools(cursor=cursor), self._timeout)
                tools += page.tools
                if not (cursor := page.next_cursor):
                    break
        except Exception as error:
            raise InputError(f"mcp_servers: the {self.name} does not answer: {await connection.why(error)}") from None
        finally:
            await connection.close()
        if not (by_name := {tool.name: tool for tool in tools}):
            raise InputError(f"mcp_servers: the {self.name} has no tools.")
        if unknown := [name for name in self._server.tools if name not in by_name]:
            raise InputError(
                f"mcp_servers: the {self.name} has no tool '{unknown[0]}'. {suggest(unknown[0], by_name)}"
            )
        chosen = (by_name[name] for name in self._server.tools or by_name)
        return [tool_schema(tool.name, tool.description, tool.input_schema) for tool in chosen]

    async def call(self, name: str, arguments: Mapping[str, Any]) -> dict[str, Any]:
        """The result, which may be an error. Without one the episode fails, or the run if the server is lost."""
        async with self._slots:
            connection, client = await self._connected()
            try:
                result = await asyncio.wait_for(client.call_tool(name, dict(arguments)), self._timeout)
            except Exception as error:
                if isinstance(error, MCPError) and error.code == INVALID_PARAMS:
                    return {"content": [{"type": "text", "text": error.message}], "is_error": True}
                await self._drop_unless_it_answers(connection, client)
                reason = await connection.why(error)
                await self._connected()
                raise EpisodeError(f"tool: the {self.name} gave no result for {name}: {reason}") from None
            return result.model_dump(mode="json")

    async def close(self) -> None:
        """A later call connects again, and may come from another event loop."""
        await self._disconnect()
        self._slots, self._changing, self._lost = asyncio.Semaphore(self._concurrency), asyncio.Lock(), None

    async def _disconnect(self) -> None:
        if connection := self._connection:
            self._connection = None
            await connection.close()

    async def _connected(self) -> tuple["_Connection", Client]:
        async with self._changing:
            if self._lost is None:
                connection = self._connection = self._connection or _Connection(self._server, self._timeout)
                try:
                    return connection, await connection.opened()
                except Exception as error:
                    await self._disconnect()
                    self._lost = await connection.why(error)
            raise AgentLostError(f"The {self.name}", self._lost)

    async def _drop_unless_it_answers(self, connection: "_Connection", client: Client) -> None:
        async with self._changing:
            if connection is self._connection:
                try:
                    await asyncio.wait_for(client.list_tools(), self._timeout)
                except Exception:
                    await self._disconnect()


class _Connection:
    """The SDK's contexts must be entered and left by one task, so the connection has a task of its own."""

    def __init__(self, server: McpServer, timeout: float) -> None:
        self._server, self._timeout = server, timeout
        self._open_seconds = timeout if server.url else max(timeout, _START_SECONDS)
        self._client: asyncio.Future[Client] = asyncio.get_running_loop().create_future()
        self._ending = ""
        """How the server's process ended, or the last HTTP error."""
        self._task = asyncio.create_task(self._hold())

    async def opened(self) -> Client:
        if not self._client.done():
            either: list[asyncio.Future[Any]] = [self._client, self._task]
            await asyncio.wait(either, timeout=self._open_seconds, return_when=asyncio.FIRST_COMPLETED)
        if self._client.done():
            return self._client.result()
        if self._task.done():
            self._task.result()
        raise ConnectionError(f"no answer in {self._open_seconds:g} s")

    async def close(self) -> None:
        if not self._task.cancelling():
            self._task.cancel()
        await asyncio.gather(asyncio.shield(self._task), return_exceptions=True)

    async def why(self, error: BaseException) -> str:
        if not self._client.done():
            await self.close()  # The process's last output is read as it stops.
        while isinstance(error, BaseExceptionGroup):
            error = error.exceptions[0]
        timed_out = isinstance(error, TimeoutError)
        reason = f"no answer in {self._timeout:g} s (--tool-timeout)" if timed_out else str(error) or repr(error)
        text = f"{reason.rstrip('.')}. {self._ending}".strip()
        return without_secrets_of(self._server.url, text) if self._server.url else text

    async def _hold(self) -> None:
        async with AsyncExitStack() as stack:
            if url := self._server.url:
                timeout = httpx2.Timeout(self._timeout, read=None)
                hooks: dict[str, list[Any]] = {"response": [self._note_refusal]}
                http = httpx2.AsyncClient(headers=self._server.headers, timeout=timeout, event_hooks=hooks)
                transport = streamable_http_client(url, http_client=await stack.enter_async_context(http))
            else:
                transport = self._stdio()
            self._client.set_result(await stack.enter_async_context(Client(transport, cache=None)))
            await asyncio.Future()

    async def _note_refusal(self, response: httpx2.Response) -> None:
        """The SDK's error leaves out the status, which is what shows a wrong key or path."""
        if response.request.method == "POST":
            self._ending = f"It answered with HTTP {response.status_code}." if response.is_error else ""

    @asynccontextmanager
    async def _stdio(self) -> AsyncIterator[Any]:
        """The SDK's own transport would leave a hung server running if the trainer were killed."""
        server = self._server
        variables = get_default_environment() | server.env
        child = await ChildServer.start(shlex.split(server.command or ""), variables, local_path(server.cwd or "."))
        deliver, incoming = anyio.create_memory_object_stream[SessionMessage]()
        outgoing, collect = anyio.create_memory_object_stream[SessionMessage]()

        async def read() -> None:
            with deliver:
                while line := await child.receive():
                    # Servers are known to print other things there too.
                    with suppress(ValueError, anyio.BrokenResourceError):
                        await deliver.send(SessionMessage(jsonrpc_message_adapter.validate_json(line, by_name=False)))

        async def write() -> None:
            with collect:
                async for each in collect:
                    child.send(each.message.model_dump_json(by_alias=True, exclude_unset=True))

        tasks = [asyncio.create_task(read()), asyncio.create_task(write())]
        try:
            with incoming, outgoing:
                yield incoming, outgoing
        finally:
            for task in tasks:
                task.cancel()
            self._ending = await child.stop(_STOP_SECONDS)
