"""Keep the event loop alive during blocking work, such as drawing prompts that a generator has yet to make."""

import asyncio
from time import monotonic

_WORK_SECONDS = 0.25
_PAUSE_SECONDS = 0.005  # Answering a heartbeat takes several turns of the loop.


class Pauses:
    """Quick work never pauses, so it loses no time and nothing runs in the middle of it."""

    def __init__(self) -> None:
        self._last = monotonic()

    async def if_due(self) -> None:
        if monotonic() - self._last > _WORK_SECONDS:
            await asyncio.sleep(_PAUSE_SECONDS)
            self._last = monotonic()
