"""A user's function or class, named in a config."""

import runpy
import sys
from collections.abc import Callable
from functools import cache
from importlib import import_module
from pathlib import Path
from typing import Any

from runkit import UsageError, did_you_mean, home_expanded


def named_callable(key: str, reference: str) -> Callable[..., Any]:
    """What `file.py:name` or `package.module:name` names. `key` is the setting, for the message of a mistake."""
    source, _, name = reference.rpartition(":")
    if not source or not name.isidentifier():
        raise UsageError(f"{key}: {reference!r} should be file.py:name or package.module:name.")
    callables = {word: each for word, each in import_members(key, source).items() if callable(each)}
    if name not in callables:
        raise UsageError(f"{key}: {source} has no function or class {name}{did_you_mean(name, callables)}")
    function: Callable[..., Any] = callables[name]
    return function


def import_members(key: str, source: str) -> dict[str, Any]:
    """The names that `file.py` or `package.module` defines."""
    file = home_expanded(source).resolve() if source.endswith(".py") else None
    # A run stores a package of its working directory as `/folder/package.module:name`.
    place, _, module = source.rpartition("/")
    if (folder := str(file.parent if file else Path(place or Path.cwd()))) not in sys.path:
        sys.path.append(folder)  # Last, so that none of the user's files hides a library.
    try:
        members = _members_of(file, file.stat().st_mtime_ns) if file else vars(import_module(module))
    except Exception as error:
        raise UsageError(f"{key}: cannot import {source}: {type(error).__name__}: {error}") from error
    if not file and place and not Path(members.get("__file__") or place).resolve().is_relative_to(place):
        raise UsageError(f"{key}: another {module} hides the one in {place}. Run from another folder.")
    return members


@cache
def _members_of(file: Path, modified: int) -> dict[str, Any]:
    """Run once, and again if it was edited, as between two calls from a notebook."""
    return runpy.run_path(str(file))
