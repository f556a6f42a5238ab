"""A buffer's saved state: named numeric arrays, and the file that holds them."""

import errno
import os
import shutil
import uuid
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import DTypeLike, NDArray

State: TypeAlias = dict[str, NDArray[Any]]


class Saved:
    """Checked access to a state that may be damaged or come from another buffer."""

    def __init__(self, state: Mapping[str, NDArray[Any]]) -> None:
        self._state = state

    def text(self, name: str) -> str:
        return self._entry(name).tobytes().decode(errors="replace")

    def array(
        self, name: str, shape: tuple[int, ...], dtype: DTypeLike, low: float = -np.inf, high: float = np.inf
    ) -> NDArray[Any]:
        array = self._entry(name)
        if array.shape != shape or array.dtype != dtype:
            raise ValueError(
                f"the saved {name!r} is {array.dtype} of shape {list(array.shape)}, "
                f"but should be {np.dtype(dtype)} of shape {list(shape)}"
            )
        if array.size and not low <= array.min() <= array.max() <= high:
            raise ValueError(f"the saved {name!r} holds values out of range")
        return array

    def count(self, name: str) -> int:
        return int(self.array(name, (1,), np.int64, low=0)[0])

    def real(self, name: str) -> float:
        return float(self.array(name, (1,), np.float64, low=0)[0])

    def _entry(self, name: str) -> NDArray[Any]:
        if name not in self._state:
            raise ValueError(f"the saved state has no {name!r}")
        return np.asarray(self._state[name])


def write_state(path: Path, state: State) -> None:
    """Replace `path` in one step, so that a crash leaves the old file or the new one."""
    partial = path.with_name(f".{uuid.uuid4().hex}.partial")
    arrays: dict[str, Any] = state  # numpy's stubs would match the values against savez's own keywords
    try:
        if path.exists() and not path.is_file():  # A rename would replace even a device or a pipe.
            raise OSError(errno.EISDIR if path.is_dir() else errno.EEXIST, "Not a regular file")
        path.parent.mkdir(parents=True, exist_ok=True)
        with partial.open("xb") as file:
            with suppress(OSError):  # A private file stays private.
                shutil.copymode(path, partial)
            np.savez(file, **arrays)
            file.flush()
            os.fsync(file.fileno())
        partial.replace(path)
    except OSError as error:
        raise OSError(error.errno, error.strerror, str(path)) from None  # A failed write names no file.
    finally:
        with suppress(OSError):
            partial.unlink()


def read_state(path: Path) -> State:
    with path.open("rb") as file:
        try:
            with np.load(file, allow_pickle=False) as archive:
                return {name: archive[name] for name in archive.files}
        except MemoryError:
            raise
        except Exception as error:  # zipfile and numpy raise many unrelated types, by where the damage lies
            raise ValueError("it is damaged or is not a saved buffer") from error
