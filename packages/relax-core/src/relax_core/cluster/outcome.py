"""A call's result or exception on its way to another process.

Left to Ray, an exception would arrive as another class, with a traceback in its message.
"""

import pickle
import traceback
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, Self

from ray import cloudpickle


class RemoteTracebackError(Exception):
    """The `__cause__` of an exception from another process: where it was raised there."""


dumps: Callable[[object], bytes] = cloudpickle.dumps
"""Bytes, unlike Ray's own encoding, come back as writable arrays that pin no shared memory."""


@dataclass(frozen=True)
class Outcome:
    payload: bytes
    traceback: str | None = None

    @classmethod
    def of_value(cls, value: object) -> Self:
        return cls(dumps(value))

    @classmethod
    def of_error(cls, error: BaseException) -> Self:
        trace = "".join(traceback.format_exception(error))
        for candidate in (error, _Parts(error)):
            with suppress(Exception):
                payload = dumps(candidate)
                if str(pickle.loads(payload)) == str(error):
                    return cls(payload, trace)
        return cls(dumps(RuntimeError(f"{type(error).__name__}: {error}")), trace)

    @property
    def failed(self) -> bool:
        return self.traceback is not None

    def settled(self) -> Any:
        """The result or the exception."""
        return pickle.loads(self.payload)

    def unwrap(self) -> Any:
        value = self.settled()
        if self.failed:
            raise value from RemoteTracebackError(f"\n{self.traceback}")
        return value


@dataclass(frozen=True)
class _Parts:
    """Pickles an exception whose constructor does not take its own `args`, or that holds a lock or a socket."""

    error: BaseException

    def __reduce__(self) -> tuple[Any, ...]:
        attributes = {}
        for name, value in vars(self.error).items():
            with suppress(Exception):
                attributes[name] = pickle.loads(dumps(value))
        return _assemble, (type(self.error), self.error.args, attributes)


def _assemble(kind: type[BaseException], args: tuple[Any, ...], attributes: dict[str, Any]) -> BaseException:
    error = kind.__new__(kind)
    error.args = args
    vars(error).update(attributes)
    return error
