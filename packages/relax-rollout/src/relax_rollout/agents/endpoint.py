"""An OpenAI-compatible server on loopback. A request's key says which episode it belongs to."""

import asyncio
import logging
import secrets
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

from aiohttp import web
from pydantic import ValidationError

from relax_core import EpisodeError, LimitReachedError
from relax_rollout import limits
from relax_rollout.agents.conversation import Conversation, Reply
from relax_rollout.agents.openai_format import ChatRequest, completion, events
from relax_rollout.limits import too_large

logger = logging.getLogger(__name__)

_SHUTDOWN_SECONDS = 1
_UNAUTHORIZED = (401, "invalid_api_key", "Send the key in OPENAI_API_KEY. It holds for one episode.")


class Endpoint:
    """The server starts with the first session. `tool_error`, if set, is returned for any request with tools.

    A client that plays many episodes may send `shared_key` instead, and an episode's key as the model's name.
    """

    def __init__(self, tool_error: str | None, shared_key: str | None = None) -> None:
        self._tool_error, self._shared_key = tool_error, shared_key
        self._sessions: dict[str, tuple[Conversation, set[asyncio.Task[Reply]]]] = {}
        """By API key, an episode's conversation and its requests in flight."""
        self._starting: asyncio.Task[web.AppRunner] | None = None
        self._reported: set[str] = set()

    @asynccontextmanager
    async def session(self, conversation: Conversation) -> AsyncIterator[tuple[str, str]]:
        """The server's URL, and an API key that is valid until the block ends."""
        self._starting = self._starting or asyncio.create_task(self._start())
        host, port = (await asyncio.shield(self._starting)).addresses[0]
        self._sessions[key := secrets.token_hex(24)] = conversation, set()
        try:
            yield f"http://{host}:{port}", key
        finally:
            _, in_flight = self._sessions.pop(key)
            for task in in_flight:
                task.cancel()
            await asyncio.gather(*in_flight, return_exceptions=True)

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
        key = request.headers.get("Authorization", "").removeprefix("Bearer ")
        if key not in self._sessions and key != self._shared_key:
            return _error(*_UNAUTHORIZED)
        try:
            match request.method, request.match_info["path"]:
                case "POST", "chat/completions":
                    body = ChatRequest.model_validate_json(await request.read())
                    return await self._complete(body.model if key == self._shared_key else key, body)
                case "GET", "models":
                    model = {"id": "policy", "object": "model", "created": 0, "owned_by": "relax"}
                    return web.json_response({"object": "list", "data": [model]})
            return _error(404, "unknown_url", "Only POST /v1/chat/completions and GET /v1/models are served.")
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

    async def _complete(self, key: str, body: ChatRequest) -> web.Response:
        tools = [] if body.tool_choice == "none" else body.tools or []
        if tools and self._tool_error:
            return _error(400, "tools_unsupported", self._tool_error)
        extra = {name for name, value in (body.model_extra or {}).items() if value is not None}
        if names := sorted(extra - self._reported):
            self._reported.update(names)
            logger.warning("The agent's %s has no effect: the run's own settings decide sampling.", ", ".join(names))
        if key not in self._sessions:  # The episode ended while the body was on its way.
            return _error(*_UNAUTHORIZED)
        conversation, in_flight = self._sessions[key]
        answer = conversation.reply(
            [message.for_template() for message in body.messages],
            tools,
            max_new_tokens=body.max_completion_tokens or body.max_tokens or 0,
            stop=[body.stop] if isinstance(body.stop, str) else body.stop or [],
        )
        in_flight.add(task := asyncio.create_task(answer))
        task.add_done_callback(in_flight.discard)
        whole = completion(body, await task, secrets.token_hex(12))
        if body.stream:
            return web.Response(text="".join(events(body, whole)), content_type="text/event-stream")
        return web.json_response(whole)


def _error(status: int, code: str, message: object) -> web.Response:
    kind = "server_error" if status >= 500 else "invalid_request_error"
    body = {"error": {"message": str(message), "type": kind, "param": None, "code": code}}
    return web.json_response(body, status=status, headers={"x-should-retry": "false"})
