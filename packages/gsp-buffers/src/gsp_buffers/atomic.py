"""Atomic file writes: a crash or a full disk leaves the earlier files intact."""

import errno
import os
import stat
import uuid
from collections.abc import Callable, Mapping
from contextlib import suppress
from pathlib import Path

Content = bytes | Callable[[Path], None]


def write_atomically(files: Mapping[Path, Content]) -> None:
    """Write each path's content: bytes, or a function that writes to the temporary path it is given.

    No file is replaced until all are on disk. A replaced file keeps its permissions, and an OSError names the path
    that failed.
    """
    partials = {path: path.with_name(f".{uuid.uuid4().hex}.partial") for path in files}
    try:
        for path, partial in partials.items():
            _write(partial, files[path], _existing_mode(path))
        for path, partial in partials.items():
            partial.replace(path)
    except OSError as error:
        if error.errno is None:
            raise OSError(f"cannot write {path}: {error}") from None
        raise OSError(error.errno, error.strerror, str(path)) from None
    finally:
        for partial in partials.values():
            with suppress(OSError):
                partial.unlink()


def _existing_mode(path: Path) -> int | None:
    if not path.exists():
        return None
    if not path.is_file():  # A rename would replace even a device or a pipe.
        raise OSError(errno.EISDIR if path.is_dir() else errno.EEXIST, "Not a regular file")
    return path.stat().st_mode


def _write(path: Path, content: Content, mode: int | None) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    path.touch(exist_ok=False)
    mode = mode or path.stat().st_mode
    with suppress(OSError):  # Restrict access before writing, so that a private file's content is never exposed.
        path.chmod(mode | stat.S_IRUSR | stat.S_IWUSR)
    if isinstance(content, bytes):
        path.write_bytes(content)
    else:
        content(path)
    with path.open("r+b") as file:
        os.fsync(file.fileno())
    if path.stat().st_mode != mode:  # safetensors replaces the file with one that only its owner may read.
        path.chmod(mode)
