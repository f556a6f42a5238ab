"""A request to change the number of engines."""

import asyncio
import uuid
from dataclasses import dataclass, field
from enum import StrEnum
from typing import Any, Literal

from relax_core import shown_url

Direction = Literal["scale_out", "scale_in"]


class ScalingConflictError(Exception):
    """The request is valid, but not now."""


class ScaleState(StrEnum):
    PENDING = "PENDING"
    # Out, in order.
    CREATING = "CREATING"
    HEALTH_CHECKING = "HEALTH_CHECKING"
    WEIGHT_SYNCING = "WEIGHT_SYNCING"
    READY = "READY"
    ACTIVE = "ACTIVE"
    # In, in order.
    DRAINING = "DRAINING"
    REMOVING = "REMOVING"
    COMPLETED = "COMPLETED"
    # The other endings.
    NOOP = "NOOP"
    FAILED = "FAILED"
    CANCELLED = "CANCELLED"


@dataclass(eq=False)
class ScaleRequest:
    direction: Direction
    target: int | tuple[str, ...]
    """How many engines of its own the run is to have, or the URLs of outside ones that join or leave."""
    id: str = field(default_factory=lambda: uuid.uuid4().hex)
    state: ScaleState = ScaleState.PENDING
    engines: list[str] = field(default_factory=list)
    """Those that it adds or removes."""
    error: str | None = None
    done: asyncio.Event = field(default_factory=asyncio.Event)

    def end(self, state: ScaleState, error: str | None = None) -> None:
        self.state, self.error = state, error
        self.done.set()

    def describe(self) -> dict[str, Any]:
        target = self.target
        return {
            "request_id": self.id,
            "status": self.state.value,
            **({"num_replicas": target} if isinstance(target, int) else {"engine_urls": [*map(shown_url, target)]}),
            "engines": list(self.engines),
            "error": self.error,
        }
