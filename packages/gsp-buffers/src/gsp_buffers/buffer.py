"""What every buffer shares: a ring of rows, a sampler, and saving both."""

import os
from abc import ABC, abstractmethod
from collections.abc import Mapping
from pathlib import Path
from typing import Any, ClassVar, Self

import numpy as np
from numpy.typing import NDArray

from gsp_buffers.ring import Ring
from gsp_buffers.sampler import Sampler
from gsp_buffers.saved import Saved, State, read_state, write_state

FORMAT_VERSION = 2
_COUNTS_SINCE = {"mask_size": 2}


class Buffer(ABC):
    _KIND: ClassVar[str]
    # The constructor's arguments, but for the seed. A count of None is saved as 0.
    _COUNTS: ClassVar[tuple[str, ...]]
    _FRACTIONS: ClassVar[tuple[str, ...]] = ()

    def __init__(self, settings: dict[str, Any], width: int, seed: int | None) -> None:
        self._settings = settings
        self._ring = Ring(settings["capacity"], width)
        self._sampler = Sampler(settings["capacity"], settings.get("priority_exponent", 0.0), seed)

    def __len__(self) -> int:
        return len(self._ring)

    def __repr__(self) -> str:
        settings = ", ".join(f"{name}={value}" for name, value in self._settings.items())
        return f"<{type(self).__name__} of {len(self)} rows: {settings}>"

    def state(self, *, copy: bool = True) -> dict[str, NDArray[Any]]:
        """All that later adds and samples depend on, as contiguous numeric arrays.

        Without `copy` they may be the buffer's own, to be written out before it is next used.
        """
        return {name: np.array(array, order="C", copy=copy or None) for name, array in self._live_state().items()}

    def restore(self, state: Mapping[str, NDArray[Any]]) -> None:
        """Become the buffer that gave `state`. Raises ValueError, and changes nothing, if it does not fit."""
        saved = Saved(state)
        for name, value in self._saved_settings(saved).items():
            if value != self._settings[name]:
                raise ValueError(f"the saved buffer has {name}={value}, but this one has {self._settings[name]}")
        # Built aside and then swapped in, because a fault may only show half-way through.
        vars(self).update(vars(self._from_saved(saved)))

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the state to exactly `path`, atomically, as an npz archive with no pickle in it."""
        write_state(Path(path), self._live_state())

    @classmethod
    def load(cls, path: str | os.PathLike[str]) -> Self:
        try:
            return cls._from_saved(Saved(read_state(Path(path))))
        except ValueError as error:
            raise ValueError(f"cannot load {path}: {error}") from error

    def _store(self, rows: NDArray[np.float32]) -> None:
        self._sampler.admit(self._ring.append(rows))

    @abstractmethod
    def _stream_state(self) -> State:
        """What the buffer remembers of each stream between adds."""

    @abstractmethod
    def _restore_streams(self, saved: Saved) -> None: ...

    def _live_state(self) -> State:
        header: State = {
            "version": np.array([FORMAT_VERSION], np.int64),
            "kind": np.frombuffer(self._KIND.encode(), np.uint8),
        }
        header |= {name: np.array([self._settings[name] or 0], np.int64) for name in self._COUNTS}
        header |= {name: np.array([self._settings[name]], np.float64) for name in self._FRACTIONS}
        return header | self._ring.state() | self._sampler.state(len(self)) | self._stream_state()

    @classmethod
    def _saved_settings(cls, saved: Saved) -> dict[str, Any]:
        if (version := saved.count("version")) > FORMAT_VERSION:
            raise ValueError(f"the saved format version is {version}, newer than {FORMAT_VERSION}; update gsp-buffers")
        if saved.text("kind") != cls._KIND:
            raise ValueError(f"the saved buffer is a {saved.text('kind')}, not a {cls._KIND}")
        stored = [name for name in cls._COUNTS if version >= _COUNTS_SINCE.get(name, 0)]
        counts = dict.fromkeys(cls._COUNTS) | {name: saved.count(name) or None for name in stored}
        return counts | {name: saved.real(name) for name in cls._FRACTIONS}

    @classmethod
    def _from_saved(cls, saved: Saved) -> Self:
        buffer = cls(**cls._saved_settings(saved))
        buffer._ring.restore(saved)
        buffer._sampler.restore(saved, len(buffer))
        buffer._restore_streams(saved)
        return buffer
