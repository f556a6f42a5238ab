"""Where roles live."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Protocol


@dataclass(frozen=True)
class Placement:
    """What a role asks of the cluster. No GPUs means CPU."""

    replicas: int = 1
    gpus: int = 0


class Runtime(Protocol):
    async def start(self, name: str, factory: Callable[[], object], placement: Placement) -> None:
        """Build a role by calling `factory` where the role will live. A name runs once at a time."""
        ...

    async def call(self, name: str, method: str, *args: Any) -> Any:
        """Await one of the role's async methods. Arguments and results are serialisable values.

        The method's exceptions keep their type. Calls may overlap, and cancelling one cancels the method.
        """
        ...

    async def stop(self, name: str) -> None:
        """Await the role's `close`, if it has one, and discard the role. Does nothing if it is not running."""
        ...
