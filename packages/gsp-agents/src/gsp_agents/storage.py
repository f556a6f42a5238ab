"""One safetensors file: named groups of arrays, and a JSON header with a format version and checksums."""

import json
import os
import re
import zlib
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Any

import numpy as np
from safetensors import SafetensorError, safe_open
from safetensors.numpy import save_file

from gsp_agents.environment import Array
from gsp_buffers import write_atomically

FORMAT_VERSION = 2
_HEADER = "gsp_agents"

Groups = dict[str, dict[str, Array]]
PathLike = str | os.PathLike[str]


def write(path: PathLike, kind: str, header: Mapping[str, Any], groups: Groups) -> None:
    """The write is atomic."""
    groups = {
        group: {name: np.asarray(array, order="C") for name, array in members.items()}
        for group, members in groups.items()
    }
    header = {"format_version": FORMAT_VERSION, "kind": kind, **header}
    checksums = {"header": _header_checksum(header)} | {group: _checksum(groups[group]) for group in groups}
    arrays = {f"{group}/{name}": array for group, members in groups.items() for name, array in members.items()}

    def save(partial: Path) -> None:
        try:
            save_file(arrays, partial, {_HEADER: json.dumps({**header, "checksums": checksums})})
        except SafetensorError as error:
            if code := re.search(r"\(os error (\d+)\)", str(error)):
                raise OSError(int(code[1]), os.strerror(int(code[1]))) from None
            raise OSError(str(error)) from None

    write_atomically({Path(path): save})


def read(path: PathLike, kind: str, only: Collection[str] | None = None) -> tuple[dict[str, Any], Groups]:
    """The header, and all the groups or `only` those. Only a format 1 file may lack checksums."""
    Path(path).open("rb").close()  # Python's errors name the file and the true cause, as safetensors' do not.
    groups: Groups = {}
    try:
        with safe_open(os.fspath(path), "numpy") as file:
            header = json.loads((file.metadata() or {}).get(_HEADER, "{}"))
            if header.get("kind") != kind or not isinstance(version := header.get("format_version"), int):
                raise ValueError(f"{path} is not a saved {kind}")
            if version > FORMAT_VERSION:
                raise ValueError(f"{path} has format {version}, newer than this release's {FORMAT_VERSION}; upgrade")
            for key in file.keys():  # noqa: SIM118
                group, _, name = key.partition("/")
                if only is None or group in only:
                    groups.setdefault(group, {})[name] = file.get_tensor(key)
    except (SafetensorError, json.JSONDecodeError) as error:
        raise ValueError(f"{path} is damaged, or not a saved {kind}: {error}") from None
    if version > 1 and "checksums" not in header:
        raise ValueError(f"{path} is damaged: it has no checksums")
    for part, expected in header.pop("checksums", {}).items():
        if part == "header" or only is None or part in only:
            found = _header_checksum(header) if part == "header" else _checksum(groups.get(part, {}))
            if found != expected:
                raise ValueError(f"{path} is damaged: its {part!r} part does not match its checksum")
    return header, groups


def _header_checksum(header: Mapping[str, Any]) -> int:
    return zlib.crc32(json.dumps(header).encode())


def _checksum(arrays: Mapping[str, Array]) -> int:
    """safetensors has no checksum of its own, so a flipped bit would load as another weight."""
    checksum = 0
    for name, array in sorted(arrays.items()):
        checksum = zlib.crc32(f"{name} {array.dtype.str} {array.shape}".encode(), checksum)
        checksum = zlib.crc32(array.data, checksum)
    return checksum
