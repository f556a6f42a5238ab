"""The errors that end a run with a message instead of a traceback, and helpers that word them."""

from collections.abc import Iterable
from difflib import get_close_matches


class InputError(ValueError):
    """A mistake in the user's settings, data or files. The message names the cause and the fix."""


class RunError(RuntimeError):
    """A run that began well cannot go on."""


class RewardError(RunError):
    """Too many rewards failed. The weights are still those of the last whole step."""


class AgentLostError(RunError):
    """A server that every episode needs has died or hangs. The weights are still those of the last whole step."""

    def __str__(self) -> str:
        name, reason = self.args
        return f"{name} was lost: {reason} The finished steps are kept. Once it works again, resume with --load."


class ServiceLostError(RunError):
    """Processes died, froze or were cut off. `names` are their names in the runtime. A restart may save the run."""

    def __init__(self, message: str, names: tuple[str, ...] = ()) -> None:
        super().__init__(message)
        self.names = names


class NoRoomError(RunError):
    """No node had the resources for a process in time."""


def suggest(name: str, valid: Iterable[str]) -> str:
    """A sentence that offers the nearest valid name, or all of them when none is near."""
    names = sorted(valid)
    nearest = get_close_matches(name, names, n=1)
    return f"Did you mean '{nearest[0]}'?" if nearest else f"Choose from: {', '.join(names)}."


def nearest_divisor(total: int, wanted: int) -> int:
    """The divisor of `total` that is nearest to `wanted`. Of two that are equally near, the larger."""
    return min((size for size in range(total, 0, -1) if total % size == 0), key=lambda size: abs(size - wanted))
