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
    try:
        signature = inspect.signature(function)
    except (TypeError, ValueError) as error:
        raise InputError(f"{describe(function)} is not a function of ({subject}) or (args, {subject}).") from error
    one, two = accepts(signature, 1), accepts(signature, 2)
    if not one and not two:
        raise InputError(
            f"{describe(function)} takes {signature}. It must take ({subject}) or (args, {subject}){otherwise}."
        )
    # When both fit, the name tells fn(sample, scale=2) from fn(args, sample=None).
    return two and (not one or next(iter(signature.parameters)) == "args")


def check_parser(function: Callable[..., Any]) -> Callable[[str], Any]:
    try:
        fits = accepts(inspect.signature(function), 1)
    except (TypeError, ValueError):  # Built-in functions may have no signature.
        fits = True
    if not fits or is_async(function):
        raise InputError(f"genrm_parser_path: {describe(function)} must be a plain function of (reply).")
    return function


def accepts(signature: inspect.Signature, count: int, *keywords: str) -> bool:
    try:
        signature.bind(*[None] * count, **dict.fromkeys(keywords))
    except TypeError:
        return False
    return True
