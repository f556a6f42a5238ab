"""What the manager tells the router."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Membership:
    """Every engine's standing, so the newest message is enough. An engine in no list was removed on purpose."""

    serial: int
    """Grows with each message, as they may arrive out of order."""
    serving: tuple[str, ...] = ()
    draining: tuple[str, ...] = ()
    """These finish the requests they have, and get no more."""
    lost: tuple[str, ...] = ()
    """These died or froze, perhaps of a request."""
