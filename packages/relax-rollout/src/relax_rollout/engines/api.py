"""Scaling over HTTP."""

import hmac
import json
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from typing import Any, cast

from aiohttp import web
from aiohttp.typedefs import Handler

from relax_core import InputError, is_http_url, is_loopback
from relax_rollout.engines.manager import RolloutManager
from relax_rollout.engines.scaling import Direction, ScaleRequest, ScalingConflictError
from relax_rollout.limits import MAX_SCALING_REQUEST_BYTES

MAX_REPLICAS = 1024
_SHUTDOWN_SECONDS = 1


@asynccontextmanager
async def scaling_api(
    manager: RolloutManager, host: str = "127.0.0.1", port: int = 0, token: str | None = None
) -> AsyncIterator[str]:
    """Serve on the running loop, and yield the base URL. Port 0 takes a free one."""
    if not token and not is_loopback(host):
        raise InputError(f"The scaling API needs a token to listen on '{host}'. Set one, or use 127.0.0.1.")
    runner = web.AppRunner(
        _application(manager, token), handle_signals=False, access_log=None, shutdown_timeout=_SHUTDOWN_SECONDS
    )
    await runner.setup()
    try:
        try:
            await web.TCPSite(runner, host, port).start()
        except (OSError, OverflowError) as error:
            raise InputError(f"The scaling API cannot listen on {host}:{port} ({error}). Choose another.") from None
        address, port = runner.addresses[0][:2]
        yield f"http://[{address}]:{port}" if ":" in address else f"http://{address}:{port}"
    finally:
        await runner.cleanup()


def _application(manager: RolloutManager, token: str | None) -> web.Application:
    @web.middleware
    async def guard(request: web.Request, handler: Handler) -> web.StreamResponse:
        try:
            _admit(request, token)
            return await handler(request)
        except web.HTTPClientError as error:
            status, message = error.status, str(error)
        except InputError as error:
            status, message = 400, str(error)
        except ScalingConflictError as error:
            status, message = 409, str(error)
        headers = {"WWW-Authenticate": "Bearer"} if status == 401 else None
        return web.json_response({"error": message}, status=status, headers=headers)

    def named(request: web.Request, direction: str) -> ScaleRequest:
        found = manager.requests.get(request.match_info["id"])
        if found is None or found.direction != direction:
            raise web.HTTPNotFound(reason=f"No {direction} request has that id.")
        return found

    async def scale(request: web.Request) -> web.Response:
        direction = cast(Direction, request.match_info["direction"])
        return web.json_response(manager.scale(direction, _target(await request.read())).describe())

    async def progress(request: web.Request) -> web.Response:
        return web.json_response(named(request, request.match_info["direction"]).describe())

    async def cancel(request: web.Request) -> web.Response:
        manager.cancel(found := named(request, "scale_out"))
        return web.json_response(found.describe())

    async def engines(_: web.Request) -> web.Response:
        return web.json_response({"engines": manager.engines()})

    application = web.Application(middlewares=[guard], client_max_size=MAX_SCALING_REQUEST_BYTES)
    application.router.add_post("/rollout/{direction:scale_out|scale_in}", scale)
    application.router.add_get("/rollout/{direction:scale_out|scale_in}/{id}", progress)
    application.router.add_post("/rollout/scale_out/{id}/cancel", cancel)
    application.router.add_get("/rollout/engines", engines)
    return application


def _admit(request: web.Request, token: str | None) -> None:
    if token:
        scheme, _, given = request.headers.get("Authorization", "").partition(" ")
        matches = hmac.compare_digest(*(text.encode(errors="surrogateescape") for text in (given, token)))
        if scheme.lower() != "bearer" or not matches:
            raise web.HTTPUnauthorized(reason="Send the token in the header 'Authorization: Bearer TOKEN'.")
    elif not is_loopback(_without_port(request.host)):
        # A web page can point a name of its own at loopback, and the browser then lets it send anything.
        raise web.HTTPForbidden(reason="Without a token, address this API as localhost or by a loopback address.")
    # A page can post a form or plain text to any address, but not JSON.
    if request.method == "POST" and request.content_type != "application/json":
        raise web.HTTPUnsupportedMediaType(reason="Send the header 'Content-Type: application/json'.")


def _target(body: bytes) -> int | tuple[str, ...]:
    try:
        fields: Any = json.loads(body)
    except (ValueError, RecursionError):
        fields = None
    if not isinstance(fields, dict) or list(fields) not in (["num_replicas"], ["engine_urls"]):
        raise InputError('The body must be JSON of the form {"num_replicas": N} or {"engine_urls": [URL, ...]}.')
    if "engine_urls" in fields:
        return _urls(fields["engine_urls"])
    count = fields["num_replicas"]
    if type(count) is not int or not 1 <= count <= MAX_REPLICAS:
        raise InputError(f"num_replicas must be a whole number from 1 to {MAX_REPLICAS}.")
    return count


def _urls(given: Any) -> tuple[str, ...]:
    if not isinstance(given, list) or not 1 <= len(given) <= MAX_REPLICAS:
        raise InputError(f"engine_urls must be a list of 1 to {MAX_REPLICAS} URLs.")
    for number, url in enumerate(given, start=1):
        if not (isinstance(url, str) and url.isprintable() and is_http_url(url)):
            raise InputError(f"engine_urls: entry {number} is not an address such as http://10.0.0.5:30000.")
    return tuple(dict.fromkeys(url.rstrip("/") for url in given))


def _without_port(authority: str) -> str:
    return authority[1:].partition("]")[0] if authority.startswith("[") else authority.partition(":")[0]
