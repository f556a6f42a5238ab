"""Where rows are: a file, `hf:OWNER/NAME[:CONFIG][@SPLIT]`, `builtin:NAME` or `reasoning-gym:NAME`."""

import os.path
from collections.abc import Collection
from pathlib import Path
from typing import NamedTuple, Self

import relax_core

BUILTIN = "builtin:"
HUB = "hf:"
GYM = "reasoning-gym:"
GENERATED = (BUILTIN, GYM)
"""These have no columns to choose from."""
EMPTY = f"{BUILTIN}empty"
"""Rows with no prompt, for an agent that makes up its own tasks."""


class HubLocation(NamedTuple):
    """A dataset that `datasets` loads. `repo` may also be a local folder."""

    repo: str
    config: str | None
    split: str | None

    @classmethod
    def parse(cls, location: str) -> Self:
        # Only the last path component carries options, so folders above it may have ':' or '@' in their names.
        parents, slash, last = location.removeprefix(HUB).rpartition("/")
        last, _, split = last.partition("@")
        name, _, config = last.partition(":")
        return cls(parents + slash + name, config or None, split or None)

    def choose_split(self, splits: Collection[str], held_out: bool) -> str:
        return self.split or next((name for name in ("test", "validation") if held_out and name in splits), "train")


def is_empty_task(location: str) -> bool:
    return location in (EMPTY, f"{EMPTY}/heldout")


def local_path(path: str) -> Path:
    """An absolute path. Symlinks are not resolved, since a link's target may lack the format's suffix."""
    # Path.expanduser raises on a name such as '~$prompts.csv'.
    return Path(os.path.expanduser(path)).absolute()  # noqa: PTH111


def absolute_location(location: str) -> str:
    if location.startswith(GENERATED) or "://" in location:
        return location
    if not location.startswith(HUB):
        return str(local_path(location))
    repo = HubLocation.parse(location).repo
    folder = local_path(repo)
    return f"{HUB}{folder}{location.removeprefix(HUB + repo)}" if folder.is_dir() else location


def absolute_function(name: str | None) -> str | None:
    return name if not name or name.startswith(BUILTIN) else relax_core.absolute_function(name)


def media_folder(location: str) -> Path:
    """Where the relative paths in a source's rows start: beside a file, or in a dataset's folder."""
    if not location.startswith(HUB):
        return local_path(location).parent
    folder = local_path(HubLocation.parse(location).repo)
    return folder if folder.is_dir() else Path.cwd()


def default_name(location: str) -> str:
    if location.startswith(GENERATED):
        return location.partition(":")[2].partition("?")[0]
    if location.startswith(HUB):
        return Path(HubLocation.parse(location).repo).name
    return Path(location).stem
