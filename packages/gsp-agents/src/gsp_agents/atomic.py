"""Writing files so that a failure leaves the earlier ones whole."""

import errno
import os
import uuid
from collections.abc import Callable, Mapping
from contextlib import suppress
from pathlib import Path

Content = bytes | Callable[[Path], None]
"""Or a function that writes it to the path that it is given."""


def write_together(contents: Mapping[Path, Content]) -> None:
    """No file is replaced until all are on disk. An OSError names the one that failed."""
    partials = {path: path.with_name(f".{uuid.uuid4().hex}.partial") for path in contents}
    try:
        for path, partial in partials.items():
            _write(partial, contents[path], _mode_to_keep(path))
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


def _mode_to_keep(path: Path) -> int | None:
    """A private file stays private. A rename would also replace a device or a pipe, so those are refused."""
    if not path.exists():
        return None
    if not path.is_file():
        code = errno.EISDIR if path.is_dir() else errno.EEXIST
        raise OSError(code, "Not a regular file")
    return path.stat().st_mode


def _write(path: Path, content: Content, mode: int | None) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    path.touch()
    mode = mode or path.stat().st_mode
    if isinstance(content, bytes):
        path.write_bytes(content)
    else:
        content(path)
    with path.open("r+b") as file:
        os.fsync(file.fileno())
    if path.stat().st_mode != mode:  # safetensors puts a file of its own in place, which only its owner may read.
        path.chmod(mode)
