"""Calls in which the trainer's ranks wait for each other."""

import asyncio
from collections.abc import Coroutine
from typing import Any, TypeVar

Result = TypeVar("Result")


class Lockstep:
    def __init__(self) -> None:
        self.unfinished = 0
        """Calls that failed or are under way. They may have left some ranks in a collective, where none can save."""

    async def call(self, call: Coroutine[Any, Any, Result]) -> Result:
        self.unfinished += 1
        result = await call
        self.unfinished -= 1
        return result

    async def uninterrupted(self, call: Coroutine[Any, Any, Result]) -> Result:
        """A cancellation takes effect once the call has ended, so it must be one that does not wait for the bus."""
        task = asyncio.create_task(self.call(call))
        try:
            return await asyncio.shield(task)
        except asyncio.CancelledError:
            await asyncio.gather(task, return_exceptions=True)
            raise
