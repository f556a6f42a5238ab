"""The bytes of a media file, however it was given."""

import base64
import io
import re
from importlib.util import find_spec
from pathlib import Path
from typing import TYPE_CHECKING, TypeAlias

from relax_core import InputError, shown_url
from relax_rollout import limits

if TYPE_CHECKING:
    from PIL.Image import Image

MediaFile: TypeAlias = "bytes | str | Path | Image"
"""A text is a path or a data: URI."""

_URL = re.compile(r"[a-z][a-z0-9+.-]*://", re.IGNORECASE)
_LONGEST_PATH = 4096


def require_vision() -> None:
    packages = {"PIL": "pillow", "torchvision": "torchvision", "av": "av"}
    if missing := [package for module, package in packages.items() if find_spec(module) is None]:
        raise InputError(f"Media need {', '.join(missing)}. Install the extra with `uv sync --extra vision`.")


def located(text: str, folder: Path = Path()) -> bytes | Path:
    """The content of a data: URI, or else a path, which counts from `folder`."""
    if text.startswith("data:"):
        header, _, content = text.partition(",")
        try:
            if header.endswith(";base64"):
                return base64.b64decode("".join(content.split()), validate=True)
        except ValueError:
            pass
        raise InputError("the data: URI is not valid. Write it as data:TYPE;base64,CONTENT.")
    text = text.removeprefix("file://")
    if _URL.match(text):
        raise InputError(
            f"{shown_url(text)[:200]} is a URL, and media are never downloaded. Save the file and give its path."
        )
    if len(text) > _LONGEST_PATH:
        raise InputError("this text is too long for a path. Write encoded bytes as data:TYPE;base64,CONTENT.")
    return folder / (Path.home() / text[2:] if text.startswith("~/") else text)


def read_file(file: MediaFile) -> bytes:
    """A PIL image comes back as a PNG file."""
    if isinstance(file, str):
        file = located(file)
    if isinstance(file, Path):
        return _read_path(file)
    if not isinstance(file, bytes):
        file = _as_png(file)
    _check_size(len(file), "the file")
    return file


def _read_path(path: Path) -> bytes:
    try:
        # A pipe or a device would be read for ever.
        if not path.is_file():
            raise InputError(f"{path} is not a file." if path.exists() else f"there is no file {path}.")
        _check_size(path.stat().st_size, str(path))
        return path.read_bytes()
    except OSError as error:
        raise InputError(f"cannot read {path} ({error.strerror or error}).") from None


def _check_size(size: int, name: str) -> None:
    if not size:
        raise InputError(f"{name} is empty.")
    if size > limits.MAX_MEDIA_BYTES:
        raise InputError(f"{name} is larger than the limit of {limits.MAX_MEDIA_BYTES // limits.MIB} MiB.")


def _as_png(image: object) -> bytes:
    from PIL.Image import Image

    from relax_rollout.media.decoding import upright_rgb

    if not isinstance(image, Image):
        raise InputError(f"a media file must be bytes, a path or a PIL image, but is of type {type(image).__name__}.")
    buffer = io.BytesIO()
    upright_rgb(image).save(buffer, "PNG", compress_level=1)
    return buffer.getvalue()
