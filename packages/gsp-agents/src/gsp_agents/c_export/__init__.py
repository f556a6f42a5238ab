"""A policy as one C file and its header, for a robot that has no libraries and no heap.

`trace` records what `Robot` computes, `lowering` turns that into loops, and `interface` wraps those in functions.
"""

import hashlib
import os
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from gsp_agents.c_export.interface import Interface
from gsp_agents.c_export.trace import UnsupportedError
from gsp_agents.networks import require_finite
from gsp_agents.policy import Policy
from gsp_agents.robot import robots_of
from gsp_agents.storage import PathLike
from gsp_buffers import write_atomically

FORMAT_VERSION = 1
_FILE_NAME = re.compile(r"policy(_\d+)?\.[ch]")
# The checksum of the rest tells an export's own file from one that someone has edited.
_FIRST_LINE = re.compile(rb"/\* A policy exported by gsp-agents\. Format \d+, checksum (\w+)\. \*/")


def export_policy(
    policy: Policy, folder: PathLike, task: Mapping[str, Any] | None, *, int8: bool, dry_run: bool
) -> None:
    require_finite(policy)
    folder, kinds = Path(folder), len(policy.spec.kinds)
    check_c_export(folder, kinds=kinds)
    if policy.spec.transport and policy.spec.sensor_mask is None:
        raise ValueError(
            "The actor's spec has no sensor_mask, so its export could not take raw readings. Give it the spec of "
            "its simulator with actor.reset_episodes(environment.spec), or (0, 0, 0) for a simulator without a mask."
        )
    try:
        robots = zip(_names(kinds), robots_of(policy), strict=True)
        interfaces = {name: Interface(robot, name, task or {}, int8=int8) for name, robot in robots}
    except UnsupportedError as error:
        raise ValueError(f"This policy cannot be written in C: {error}") from None
    if dry_run:
        return
    texts = {f"{name}.h": interface.header() for name, interface in interfaces.items()}
    texts |= {f"{name}.c": interface.source() for name, interface in interfaces.items()}
    earlier = exported_c_files(folder)
    write_atomically({folder / name: _signed(text.encode()) for name, text in texts.items()})
    for name in earlier - texts.keys():
        pair = {Path(name).with_suffix(end).name for end in (".c", ".h")}
        # A file that was edited still needs its other half.
        if not any(os.path.lexists(folder / each) for each in pair - earlier):
            (folder / name).unlink(missing_ok=True)


def exported_c_files(folder: Path) -> set[str]:
    """The files that an earlier export wrote there, unless they have been edited or renamed since."""
    return {path.name for path in folder.glob("policy*") if _FILE_NAME.fullmatch(path.name) and _is_signed(path)}


def check_c_export(folder: Path, *, kinds: int = 0) -> None:
    """Raises FileExistsError to protect a file that no export wrote."""
    for name in sorted({f"{name}.{end}" for name in _names(kinds) for end in "ch"} - exported_c_files(folder)):
        if os.path.lexists(folder / name):
            raise FileExistsError(f"{folder / name} is not as an export wrote it. Move it, or export elsewhere.")


def _names(kinds: int) -> list[str]:
    return [f"policy_{kind}" for kind in range(kinds)] or ["policy"]


def _checksum(content: bytes) -> str:
    return hashlib.sha256(content.replace(b"\r\n", b"\n")).hexdigest()[:16]  # git may change the line ends.


def _signed(content: bytes) -> bytes:
    first = f"/* A policy exported by gsp-agents. Format {FORMAT_VERSION}, checksum {_checksum(content)}. */\n"
    return first.encode() + content


def _is_signed(path: Path) -> bool:
    try:
        first, _, rest = (path.read_bytes() if path.is_file() else b"").partition(b"\n")
    except OSError:
        return False
    found = _FIRST_LINE.match(first)
    # The next line holds the name that the file was given, which tells it from a copy that someone keeps.
    naming = f'#include "{path.stem}.h"' if path.suffix == ".c" else f"#ifndef {path.stem.upper()}_H"
    return found is not None and found[1].decode() == _checksum(rest) and rest.startswith(naming.encode())
