"""The role that lives in an engine's process."""

import asyncio
import time
from collections import deque
from collections.abc import Awaitable, Callable
from typing import Any

from relax_core import Engine, Generation, InputError, NamedTensors, Request, RunError, Status

# Bounds the memory of an engine that nobody asks for heartbeats.
_MAX_SPANS = 4096


def no_tokens(status: Status) -> Generation:
    """The end of a request that no model saw. Its text is empty even if it resumed a response."""
    return Generation(tokens=[], log_probs=[], versions=[], text="", status=status)


class ServedEngine:
    """Implements `Engine`, and holds each request until the weights are as new as it asks.

    `check` is called in each heartbeat, and raises if the engine is unfit. `on_close` is awaited before it closes.
    Without `has_weights`, it serves nothing until its first update.
    """

    def __init__(
        self,
        engine: Engine,
        *,
        has_weights: bool = True,
        check: Callable[[], None] = lambda: None,
        on_close: Callable[[], Awaitable[None]] | None = None,
    ) -> None:
        self._engine, self._check, self._on_close = engine, check, on_close
        self._version = 0 if has_weights else -1
        self._held: dict[str, Request] = {}
        self._running = self._finished = 0
        self._busy_since = 0.0
        self._spans: deque[tuple[float, float]] = deque(maxlen=_MAX_SPANS)
        self._changed = asyncio.Event()
        self._closed = False

    async def generate(self, request: Request) -> Generation:
        if self._closed:
            raise RunError("The engine is closed.")
        if request.id in self._held:
            raise InputError(f"Request {request.id} is already under way.")
        if self._version < request.min_version and not await self._hold(request):
            return no_tokens(Status.ABORTED)
        if not self._running:
            self._busy_since = time.time()
        self._running += 1
        try:
            return await self._engine.generate(request)
        finally:
            self._running -= 1
            self._finished += 1
            if not self._running:
                self._spans.append((self._busy_since, time.time()))
                self._notify()

    async def abort(self, request_id: str) -> None:
        if self._held.pop(request_id, None):
            self._notify()
        else:
            await self._engine.abort(request_id)

    async def update_weights(self, version: int, tensors: NamedTensors) -> None:
        # On the way back to a checkpoint, requests for the abandoned versions must not slip in.
        self._version = min(self._version, version)
        await self._engine.update_weights(version, tensors)
        self._version = version
        self._notify()

    async def sleep(self) -> None:
        await self._engine.sleep()

    async def wake(self) -> None:
        await self._engine.wake()

    async def wait_for(self, version: int) -> None:
        """Return once the weights are at least this new."""
        await self._until(lambda: self._closed or self._version >= version)
        if self._closed:
            raise RunError("The engine is closed.")

    async def wait_idle(self) -> None:
        """Return once no request is running. Held ones have no work to lose."""
        await self._until(lambda: not self._running)

    async def heartbeat(self) -> dict[str, Any]:
        """`requests` counts the open ones, held or not. `spans` are when any ran, since the last heartbeat."""
        self._check()
        spans = list(self._spans)
        self._spans.clear()
        if self._running:
            now = time.time()
            spans.append((self._busy_since, now))
            self._busy_since = now
        requests = self._running + len(self._held)
        return {"version": self._version, "requests": requests, "finished": self._finished, "spans": spans}

    async def close(self) -> None:
        if self._closed:
            return
        self._closed = True
        self._held.clear()
        self._notify()
        try:
            if self._on_close:
                await self._on_close()
        finally:
            await self._engine.close()

    async def _hold(self, request: Request) -> bool:
        """Whether the weights came before an abort did."""

        def held() -> bool:
            return self._held.get(request.id) is request

        self._held[request.id] = request
        try:
            await self._until(lambda: not held() or self._version >= request.min_version)
            return held()
        finally:
            if held():
                del self._held[request.id]

    async def _until(self, condition: Callable[[], bool]) -> None:
        while not condition():
            await self._changed.wait()

    def _notify(self) -> None:
        self._changed.set()
        self._changed = asyncio.Event()
