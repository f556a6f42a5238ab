"""The base class of the buffers: circular storage, a sampler, and saving and loading."""

import os
from abc import ABC, abstractmethod
from collections.abc import Mapping
from pathlib import Path
from typing import Any, ClassVar, Self

import numpy as np
from numpy.typing import NDArray

from gsp_buffers.arguments import FRACTIONS
from gsp_buffers.atomic import write_atomically
from gsp_buffers.sampler import Sampler
from gsp_buffers.state import Entry, State, StateReader

FORMAT_VERSION = 2
_ADDED_IN_VERSION = {"mask_size": 2}


class Ring:
    """Rows of float32 in one block, so that a batch is one gather whatever fields a row holds.

    Rows are numbered in the order written, and the row with serial number `s` lives in slot `s % capacity`.
    """

    def __init__(self, capacity: int, width: int) -> None:
        self.capacity = capacity
        self.written = 0
        self._rows = np.zeros((capacity, width), np.float32)

    def __len__(self) -> int:
        return min(self.written, self.capacity)

    def append(self, rows: NDArray[np.float32]) -> list[slice]:
        """Overwrite the oldest rows. Returns the slices of slots that changed."""
        kept = rows[-self.capacity :]
        self.written += len(rows)
        start = (self.written - len(kept)) % self.capacity
        fits = min(len(kept), self.capacity - start)
        self._rows[start : start + fits] = kept[:fits]
        if fits == len(kept):
            return [slice(start, start + fits)]
        self._rows[: len(kept) - fits] = kept[fits:]
        return [slice(start, self.capacity), slice(0, len(kept) - fits)]

    def take(self, slots: NDArray[np.int64]) -> NDArray[np.float32]:
        return self._rows.take(slots, axis=0)

    def take_column(self, slots: NDArray[np.int64], column: int) -> NDArray[np.float32]:
        values: NDArray[np.float32] = self._rows[slots, column]
        return values

    def state(self) -> State:
        return {"written": np.array([self.written], np.int64), "rows": self._rows[: len(self)]}

    def restore(self, saved: StateReader) -> None:
        self.written = saved.count("written")
        self._rows[: len(self)] = saved.array("rows", (len(self), self._rows.shape[1]), np.float32)


class Buffer(ABC):
    _KIND: ClassVar[str]
    _SETTINGS: ClassVar[str]  # The names of the constructor's arguments, except the seed. None is saved as 0.

    def __init__(self, settings: dict[str, Any], width: int, seed: int | None, capacity: int = 0) -> None:
        self._settings, capacity = settings, capacity or settings["capacity"]
        self._streams: int = settings["streams"]
        self._ring = Ring(capacity, width)
        self._sampler = Sampler(capacity, settings.get("priority_exponent", 0.0), seed)

    def __len__(self) -> int:
        return len(self._ring)

    def __repr__(self) -> str:
        settings = ", ".join(f"{name}={value}" for name, value in self._settings.items())
        return f"<{type(self).__name__} of {len(self)} rows: {settings}>"

    def state(self, *, copy: bool = True) -> dict[str, NDArray[Any]]:
        """Everything that later adds and samples depend on, as contiguous numeric arrays.

        With `copy=False` they may share the buffer's memory, so write them out before using the buffer again.
        """
        return {name: np.array(array, order="C", copy=copy or None) for name, array in self._live_state().items()}

    def restore(self, state: Mapping[str, NDArray[Any]]) -> None:
        """Load the result of `state()`. Raises ValueError, and changes nothing, if it does not fit this buffer."""
        saved = StateReader(state)
        for name, value in self._saved_settings(saved).items():
            if value != self._settings[name]:
                raise ValueError(f"the saved buffer has {name}={value}, but this one has {self._settings[name]}")
        # Build a new buffer and then swap it in, because an error may surface halfway through.
        vars(self).update(vars(self._from_saved(saved)))

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the state to exactly `path`, atomically, as an npz archive with no pickle in it."""

        def write(partial: Path) -> None:
            arrays: dict[str, Any] = self._live_state()
            with partial.open("wb") as file:  # Given a path, numpy would append ".npz" to it.
                np.savez(file, **arrays)

        write_atomically({Path(path): write})

    @classmethod
    def load(cls, path: str | os.PathLike[str]) -> Self:
        with Path(path).open("rb") as file:
            try:
                with np.load(file, allow_pickle=False) as archive:
                    state = dict(archive)
            except MemoryError:
                raise
            except Exception as error:  # zipfile and numpy raise many unrelated types for a corrupt file.
                raise ValueError(f"cannot load {path}: it is damaged or is not a saved buffer") from error
        try:
            return cls._from_saved(StateReader(state))
        except ValueError as error:
            raise ValueError(f"cannot load {path}: {error}") from error

    def _store(self, rows: NDArray[np.float32]) -> None:
        self._sampler.on_insert(self._ring.append(rows))

    @abstractmethod
    def _stream_state(self) -> dict[str, Entry]:
        """The per-stream state that is carried from one add to the next."""

    def _live_state(self) -> State:
        header: State = {
            "version": np.array([FORMAT_VERSION], np.int64),
            "kind": np.frombuffer(self._KIND.encode(), np.uint8),
        }
        for name, value in self._settings.items():
            header[name] = np.array([value or 0], np.float64 if name in FRACTIONS else np.int64)
        streams = {name: entry.array for name, entry in self._stream_state().items()}
        return header | self._ring.state() | self._sampler.state(len(self)) | streams

    @classmethod
    def _saved_settings(cls, saved: StateReader) -> dict[str, Any]:
        if (version := saved.count("version")) > FORMAT_VERSION:
            raise ValueError(f"the saved format version is {version}, newer than {FORMAT_VERSION}; update gsp-buffers")
        if saved.text("kind") != cls._KIND:
            raise ValueError(f"the saved buffer is a {saved.text('kind')}, not a {cls._KIND}")
        stored = [name for name in cls._SETTINGS.split() if version >= _ADDED_IN_VERSION.get(name, 0)]
        values = {name: saved.real(name) if name in FRACTIONS else saved.count(name) or None for name in stored}
        return dict.fromkeys(cls._SETTINGS.split()) | values

    @classmethod
    def _from_saved(cls, saved: StateReader) -> Self:
        buffer = cls(**cls._saved_settings(saved))
        buffer._ring.restore(saved)
        buffer._sampler.restore(saved, len(buffer))
        for name, (array, low, high) in buffer._stream_state().items():
            array[:] = saved.array(name, array.shape, array.dtype, low, high)
        return buffer
