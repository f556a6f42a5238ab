"""Read a media file that is given as bytes, a path or a data: URI."""

import base64
import re
from contextlib import suppress
from pathlib import Path

from relax_core import InputError, shown_url
from relax_rollout import limits

MediaFile = bytes | Path

_URL = re.compile(r"[a-z][a-z0-9+.-]*://", re.IGNORECASE)
_MAX_PATH_LENGTH = 4096


def resolve_file(text: str, folder: Path) -> MediaFile:
    """The content of a data: URI, or else a path relative to `folder`."""
    if text.startswith("data:"):
        header, _, content = text.partition(",")
        if header.endswith(";base64"):
            with suppress(ValueError):
                return base64.b64decode("".join(content.split()), validate=True)
        raise InputError("the data: URI is not valid. Write it as data:TYPE;base64,CONTENT.")
    text = text.removeprefix("file://")
    if _URL.match(text):
        raise InputError(
            f"{shown_url(text)[:200]} is a URL, and media are never downloaded. Save the file and give its path."
        )
    if len(text) > _MAX_PATH_LENGTH:
        raise InputError("this text is too long for a path. Write encoded bytes as data:TYPE;base64,CONTENT.")
    return folder / (Path.home() / text[2:] if text.startswith("~/") else text)


def read_file(file: MediaFile) -> bytes:
    if isinstance(file, bytes):
        _check_size(len(file), "the file")
        return file
    try:
        # Only regular files are read, since a pipe or a device might never end.
        if not file.is_file():
            raise InputError(f"{file} is not a file." if file.exists() else f"there is no file {file}.")
        _check_size(file.stat().st_size, str(file))
        return file.read_bytes()
    except OSError as error:
        raise InputError(f"cannot read {file} ({error.strerror or error}).") from None


def _check_size(size: int, name: str) -> None:
    if not size:
        raise InputError(f"{name} is empty.")
    if size > limits.MAX_MEDIA_BYTES:
        raise InputError(f"{limits.too_large(name, limits.MAX_MEDIA_BYTES)}.")
