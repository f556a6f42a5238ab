"""Where roles live."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Protocol, runtime_checkable


@dataclass(frozen=True)
class Placement:
    """What one process asks of the cluster. No GPUs means CPU."""

    gpus: int = 0
    node_resource: str | None = None
    """A custom resource that its node must have."""
    node: str | None = None
    """The node to run on, as long as that is alive and has room."""
    borrowed_gpus: tuple[str, ...] = ()
    """Devices of `node` that another process holds, and that this one is to see."""


class Runtime(Protocol):
    async def start(self, name: str, factory: Callable[[], object], placement: Placement) -> None:
        """Build a role by calling `factory` where the role will live. A name runs once at a time."""

    async def call(self, name: str, method: str, *args: Any) -> Any:
        """Await one of the role's async methods. Arguments and results are serialisable values.

        The method's exceptions keep their type. Calls may overlap, and cancelling one cancels the method.
        Raises ServiceLostError if the role's process has died.
        """

    async def stop(self, name: str) -> None:
        """Await the role's `close`, if it has one, and discard the role. Does nothing if it is not running.

        A process that is dead or frozen is discarded too, without a long wait.
        """


@runtime_checkable
class RelayingRuntime(Protocol):
    """A `Runtime` that also calls many roles at once, at a cost to the caller that hardly grows with their number."""

    async def call_all(self, names: Sequence[str], method: str, *args: Any) -> list[Any]:
        """Their results in order. The first error is raised, and like a cancellation it cancels every method."""

    async def call_each(self, names: Sequence[str], method: str) -> list[Any]:
        """The result or the exception of each. A role that dies may give its error to those that it relays to."""
