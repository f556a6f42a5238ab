"""Inspect the signature of a user's reward, filter or parser."""

import inspect
from collections.abc import Callable
from typing import Any

from relax_core import InputError


def describe(function: Callable[..., Any]) -> str:
    """A function's name, file and line, for messages."""
    target = inspect.unwrap(getattr(function, "func", function))
    name = getattr(target, "__name__", type(target).__name__)
    code = getattr(target, "__code__", None) or getattr(type(target).__call__, "__code__", None)
    return f"{name} ({code.co_filename}:{code.co_firstlineno})" if code else name


def is_async(function: Callable[..., Any]) -> bool:
    return inspect.iscoroutinefunction(function) or inspect.iscoroutinefunction(type(function).__call__)


def takes_args(function: Callable[..., Any], subject: str, otherwise: str = "") -> bool:
    """True for `fn(args, subject)` and False for `fn(subject)`. `otherwise` is appended to the error."""
    one, two = accepts(function, 1), accepts(function, 2)
    if one is None:
        raise InputError(f"{describe(function)} is not a function of ({subject}) or (args, {subject}).")
    signature = inspect.signature(function)
    if not one and not two:
        raise InputError(
            f"{describe(function)} takes {signature}. It must take ({subject}) or (args, {subject}){otherwise}."
        )
    # When both fit, the name tells fn(sample, scale=2) from fn(args, sample=None).
    return bool(two) and (not one or next(iter(signature.parameters)) == "args")


def accepts(function: Callable[..., Any], count: int, *keywords: str) -> bool | None:
    """Whether it takes `count` positional arguments and these keywords. None if it has no signature, like `int`."""
    signature = None
    try:
        (signature := inspect.signature(function)).bind(*[None] * count, **dict.fromkeys(keywords))
    except (TypeError, ValueError):
        return None if signature is None else False
    return True
