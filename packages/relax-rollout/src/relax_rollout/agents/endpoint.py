"""An OpenAI-compatible server on loopback. A request's key says which episode it belongs to."""

import asyncio
import logging
import secrets
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from dataclasses import dataclass, field
from typing import Any

from aiohttp import web
from pydantic import ValidationError

from relax_core import EpisodeError, LimitReachedError
from relax_rollout import limits
from relax_rollout.agents.conversation import Conversation, Reply
from relax_rollout.agents.openai_format import ChatRequest, completion, events
from relax_rollout.limits import too_large

logger = logging.getLogger(__name__)

_SHUTDOWN_SECONDS = 1


class _RefusalError(Exception):
    def __init__(self, status: int, code: str, message: str) -> None:
        super().__init__(message)
        self.status, self.code = status, code


@dataclass
class _Session:
    conversation: Conversation
    in_flight: set[asyncio.Task[Reply]] = field(default_factory=set)


class Endpoint:
    """The server starts with the first session. `tool_error`, if set, is returned for any request with tools."""

    def __init__(self, tool_error: str | None) -> None:
        self._tool_error = tool_error
        self._sessions: dict[str, _Session] = {}
        self._starting: asyncio.Task[web.AppRunner] | None = None
        self._reported: set[str] = set()

    @asynccontextmanager
    async def session(self, conversation: Conversation) -> AsyncIterator[tuple[str, str]]:
        """The server's URL, and an API key that is valid until the block ends."""
        self._starting = self._starting or asyncio.create_task(self._start())
        host, port = (await asyncio.shield(self._starting)).addresses[0]
        session = self._sessions[key := secrets.token_hex(24)] = _Session(conversation)
        try:
            yield f"http://{host}:{port}", key
        finally:
            del self._sessions[key]
            for task in session.in_flight:
                task.cancel()
            await asyncio.gather(*session.in_flight, return_exceptions=True)

    async def close(self) -> None:
        if starting := self._starting:
            self._starting = None
            await (await starting).cleanup()

    async def _start(self) -> web.AppRunner:
        application = web.Application(client_max_size=limits.MAX_AGENT_REQUEST_BYTES)
        # Clients differ in whether their base URL includes /v1.
        application.router.add_route("*", "/{version:(v1/)?}{path:.*}", self._handle)
        runner = web.AppRunner(
            application, access_log=None, handler_cancellation=True, shutdown_timeout=_SHUTDOWN_SECONDS
        )
        await runner.setup()
        await web.TCPSite(runner, "127.0.0.1", 0).start()
        return runner

    async def _handle(self, request: web.Request) -> web.Response:
        try:
            self._session_of(request)
            match request.method, request.match_info["path"]:
                case "POST", "chat/completions":
                    return await self._complete(request)
                case "GET", "models":
                    model = {"id": "policy", "object": "model", "created": 0, "owned_by": "relax"}
                    return web.json_response({"object": "list", "data": [model]})
            raise _RefusalError(404, "unknown_url", "Only POST /v1/chat/completions and GET /v1/models are served.")
        except _RefusalError as error:
            return _error(error.status, error.code, error)
        except web.HTTPRequestEntityTooLarge:
            return _error(413, "request_too_large", f"{too_large('The request', limits.MAX_AGENT_REQUEST_BYTES)}.")
        except ValidationError as error:
            problems = (f"{'.'.join(map(str, each['loc'])) or 'body'}: {each['msg']}" for each in error.errors()[:3])
            return _error(400, "invalid_request", "; ".join(problems))
        except LimitReachedError as error:
            return _error(400, "context_length_exceeded", error)
        except (EpisodeError, ValueError) as error:
            return _error(400, "invalid_request", error)
        except Exception as error:  # An engine's error also reaches the AgentLoop, which raises it.
            return _error(500, "server_error", f"{type(error).__name__}: {error}")

    def _session_of(self, request: web.Request) -> _Session:
        if session := self._sessions.get(request.headers.get("Authorization", "").removeprefix("Bearer ")):
            return session
        raise _RefusalError(401, "invalid_api_key", "Send the key in OPENAI_API_KEY. It holds for one episode.")

    async def _complete(self, request: web.Request) -> web.Response:
        body = ChatRequest.model_validate_json(await request.read())
        if body.offered_tools and self._tool_error:
            raise _RefusalError(400, "tools_unsupported", self._tool_error)
        self._report_ignored(body.model_extra or {})
        session = self._session_of(request)  # The episode may have ended while the body was on its way.
        answer = session.conversation.reply(
            [message.for_template() for message in body.messages],
            body.offered_tools,
            max_new_tokens=body.max_completion_tokens or body.max_tokens or 0,
            stop=body.stop_strings,
        )
        session.in_flight.add(task := asyncio.create_task(answer))
        task.add_done_callback(session.in_flight.discard)
        whole = completion(body, await task, secrets.token_hex(12))
        if body.stream:
            return web.Response(text="".join(events(body, whole)), content_type="text/event-stream")
        return web.json_response(whole)

    def _report_ignored(self, fields: dict[str, Any]) -> None:
        if names := sorted({name for name, value in fields.items() if value is not None} - self._reported):
            self._reported.update(names)
            logger.warning("The agent's %s has no effect: the run's own settings decide sampling.", ", ".join(names))


def _error(status: int, code: str, message: object) -> web.Response:
    kind = "server_error" if status >= 500 else "invalid_request_error"
    body = {"error": {"message": str(message), "type": kind, "param": None, "code": code}}
    return web.json_response(body, status=status, headers={"x-should-retry": "false"})
