"""One safetensors file: named groups of arrays, and a JSON header with a format version."""

import json
import os
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Any

import numpy as np
from safetensors import SafetensorError, safe_open
from safetensors.numpy import save_file

from gsp_agents.environment import Array

FORMAT_VERSION = 1
_HEADER = "gsp_agents"

Groups = dict[str, dict[str, Array]]
PathLike = str | os.PathLike[str]


def write(path: PathLike, kind: str, header: Mapping[str, Any], groups: Groups) -> None:
    """The file appears whole or not at all."""
    path = Path(path)
    arrays = {
        f"{group}/{name}": np.asarray(array, order="C")
        for group, members in groups.items()
        for name, array in members.items()
    }
    text = json.dumps({"format_version": FORMAT_VERSION, "kind": kind, **header})
    path.parent.mkdir(parents=True, exist_ok=True)
    partial = path.with_name(f".{path.name}.partial")
    try:
        save_file(arrays, partial, {_HEADER: text})
        partial.replace(path)
    except SafetensorError as error:
        raise OSError(f"cannot write {path}: {error}") from None
    finally:
        partial.unlink(missing_ok=True)


def read(path: PathLike, kind: str, only: Collection[str] | None = None) -> tuple[dict[str, Any], Groups]:
    groups: Groups = {}
    try:
        with safe_open(os.fspath(path), "numpy") as file:
            header = json.loads((file.metadata() or {}).get(_HEADER, "{}"))
            if header.get("kind") != kind:
                raise ValueError(f"{path} is not a saved {kind}")
            if (version := header["format_version"]) > FORMAT_VERSION:
                raise ValueError(f"{path} has format {version}, newer than this release's {FORMAT_VERSION}; upgrade")
            for key in file.keys():  # noqa: SIM118
                group, _, name = key.partition("/")
                if only is None or group in only:
                    groups.setdefault(group, {})[name] = file.get_tensor(key)
    except SafetensorError as error:
        raise ValueError(f"{path} is damaged, or not a saved {kind}: {error}") from None
    return header, groups
