"""A buffer's saved state: named numeric arrays."""

from collections.abc import Mapping
from typing import Any, NamedTuple, TypeAlias

import numpy as np
from numpy.typing import DTypeLike, NDArray

State: TypeAlias = dict[str, NDArray[Any]]


class Entry(NamedTuple):
    """An array that is saved as it is and restored in place. Its saved values must lie from `low` to `high`."""

    array: NDArray[Any]
    low: float = -np.inf
    high: float = np.inf


class StateReader:
    """Reads entries of a state, checking each, since it may be corrupt or come from another buffer."""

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
