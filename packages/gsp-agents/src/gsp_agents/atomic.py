"""Writing files so that a failure leaves the earlier ones whole."""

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
            _write(partial, contents[path])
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


def _write(path: Path, content: Content) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    path.touch()
    mode = path.stat().st_mode
    if isinstance(content, bytes):
        path.write_bytes(content)
    else:
        content(path)
    if path.stat().st_mode != mode:  # safetensors puts a file of its own in place, which only its owner may read.
        path.chmod(mode)
    with path.open("r+b") as file:
        os.fsync(file.fileno())
