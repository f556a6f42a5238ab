"""Atomic writes: after a kill or a power cut, a file has either its old content or its new."""

import os
import uuid
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

PARTIAL_SUFFIX = ".runkit-partial"


def write_atomically(path: str | Path, content: str | bytes) -> None:
    """Replace `path`. Text is written in UTF-8, and a lone surrogate, which UTF-8 cannot hold, as its escape."""
    path = Path(path)
    path.parent.mkdir(parents=True, exist_ok=True)
    partial = path.with_name(f".{uuid.uuid4().hex}{PARTIAL_SUFFIX}")
    try:
        partial.write_bytes(content.encode("utf-8", "backslashreplace") if isinstance(content, str) else content)
        sync(partial)
        partial.replace(path)
    except OSError as error:
        raise OSError(error.errno, error.strerror, str(path)) from None  # Name the target, not the temporary file.
    finally:
        partial.unlink(missing_ok=True)
    sync(path.parent)


def share_like(folder: Path, files: Iterable[Path]) -> None:
    """Give files the permissions of `folder`, because safetensors makes them readable by their owner only."""
    mode = folder.stat().st_mode & 0o666
    for file in files:
        with suppress(OSError):  # Some file systems have no modes.
            file.chmod(mode)


def sync(path: Path) -> None:
    """Wait until a file's content, or a directory's list of names, is on disk."""
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
