"""Typed calls to an object that may live in another process."""

from collections.abc import Awaitable, Callable
from functools import partial
from typing import Any, TypeVar, cast

Interface = TypeVar("Interface")

Call = Callable[..., Awaitable[Any]]
"""Takes a method's name and its positional arguments, and returns its result."""


class Proxy:
    def __init__(self, call: Call, guest: str | None = None) -> None:
        self._call, self._prefix = call, f"{guest}." if guest else ""

    def __getattr__(self, method: str) -> Call:
        return partial(self._call, self._prefix + method)


def client(interface: type[Interface], call: Call, guest: str | None = None) -> Interface:
    """An object whose async methods go through `call`. Type checkers and editors see it as `interface`.

    `guest` names the object, if it only shares the process that `call` reaches.
    """
    return cast(Interface, Proxy(call, guest))
