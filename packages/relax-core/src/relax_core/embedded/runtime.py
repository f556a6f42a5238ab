"""Roles as plain objects in the caller's process."""

from collections.abc import Callable
from typing import Any

from relax_core.device import on_device
from relax_core.seams.runtime import Placement


class EmbeddedRuntime:
    def __init__(self) -> None:
        self._roles: dict[str, object] = {}
        self._starting: set[str] = set()

    async def start(self, name: str, factory: Callable[[], object], placement: Placement) -> None:
        if name in self._roles or name in self._starting:
            raise RuntimeError(f"{name} is already running")
        self._starting.add(name)
        try:
            self._roles[name] = await on_device(factory)
        finally:
            self._starting.remove(name)

    async def call(self, name: str, method: str, *args: Any) -> Any:
        if name not in self._roles:
            raise RuntimeError(f"{name} is not running")
        return await getattr(self._roles[name], method)(*args)

    async def stop(self, name: str) -> None:
        if close := getattr(self._roles.pop(name, None), "close", None):
            await close()
