"""The errors of the ARGoS protocol."""

from collections.abc import Sequence


class ProtocolError(ValueError):
    """A message does not fit the protocol, or is past one of its limits."""


class EndpointError(OSError):
    """An address cannot be bound or connected to."""


class PeerTimeout(TimeoutError):
    """The peer at each of `endpoints` sent nothing within the timeout."""

    def __init__(self, message: str, endpoints: Sequence[str] = ()) -> None:
        super().__init__(message)
        self.endpoints = tuple(endpoints)
