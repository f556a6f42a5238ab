"""One run of a sweep."""

from dataclasses import dataclass
from typing import Any

from runkit.sweep.config import Settings


@dataclass(frozen=True)
class Run:
    name: str
    arm: dict[str, str]
    """Its value on each axis of the grid."""
    label: str
    """The arm in words. Runs that differ only in their seed share it."""
    config: Any
    """An instance of the app's own config class."""
    settings: Settings
    """The part of `config` that decides its results, with secrets masked."""
    tests: dict[str, Settings]
