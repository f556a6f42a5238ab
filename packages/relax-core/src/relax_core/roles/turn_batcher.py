"""When the episodes of one launch start, and when their turns reach the engine."""

import asyncio
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from itertools import islice

# After this long a batch goes without its late episodes, which may be waiting for a lock that a held episode owns.
PATIENCE_SECONDS = 10.0


class TurnBatcher:
    """Episodes start in the order in which they join, `concurrency` at a time.

    In lockstep, turns are held until every episode under way has one, and then go together in that order. The
    engine's rounding depends on its batches, so this is what makes a run with tools repeat exactly.
    """

    def __init__(self, concurrency: int | None, lockstep: bool) -> None:
        self._concurrency, self._lockstep = concurrency, lockstep
        self._queued: dict[str, asyncio.Event] = {}
        self._running: dict[str, None] = {}
        self._held: dict[str, asyncio.Event] = {}
        self._at_engine: set[str] = set()
        self._late: set[str] = set()
        self._timer: asyncio.TimerHandle | None = None

    def join(self, name: str) -> asyncio.Event:
        """The event is set when the episode may start."""
        admitted = self._queued[name] = asyncio.Event()
        self._advance()
        return admitted

    def leave(self, name: str) -> None:
        self._queued.pop(name, None)
        self._running.pop(name, None)
        self._advance()

    @asynccontextmanager
    async def turn(self, name: str) -> AsyncIterator[None]:
        if not self._lockstep:
            yield
            return
        self._late.discard(name)
        released = self._held[name] = asyncio.Event()
        try:
            self._advance()
            await released.wait()
            yield
        finally:
            self._held.pop(name, None)
            self._at_engine.discard(name)
            self._advance()

    def _advance(self) -> None:
        free = self._concurrency and self._concurrency - len(self._running)
        for name in list(islice(self._queued, free)):
            self._running[name] = None
            self._queued.pop(name).set()
        if self._timer:
            self._timer.cancel()
        if self._held and not self._at_engine:
            whole = all(name in self._held or name in self._late for name in self._running)
            self._timer = asyncio.get_running_loop().call_later(0 if whole else PATIENCE_SECONDS, self._release)

    def _release(self) -> None:
        for name in self._running:
            if name in self._held:
                self._at_engine.add(name)
                self._held.pop(name).set()
            else:
                self._late.add(name)
