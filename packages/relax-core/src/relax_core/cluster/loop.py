"""The event loop on which a replica runs its role."""

import asyncio

_loop: asyncio.AbstractEventLoop | None = None


def role_loop() -> asyncio.AbstractEventLoop:
    """For factories, which run on the device thread, where no loop is running."""
    if _loop is None:
        raise RuntimeError("This process hosts no role of a RayRuntime")
    return _loop


def adopt_running_loop() -> None:
    global _loop
    _loop = asyncio.get_running_loop()
