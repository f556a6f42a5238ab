"""One frame: a raw little-endian C array, with no header and no padding."""

import math
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import ArrayLike, NDArray

from swarm_zmq.errors import ProtocolError

Array: TypeAlias = NDArray[Any]
Bytes: TypeAlias = bytes | bytearray | memoryview  # A zmq.Frame also works, though its stubs do not say so.

FLOAT, UINT, BYTE = np.dtype("<f4"), np.dtype("<u4"), np.dtype("u1")


class FrameFormat:
    """Floats must be finite. Integers must lie from 0 to `maximum`, so by default they are flags."""

    def __init__(self, name: str, dtype: np.dtype[Any], *shape: int, maximum: int = 1) -> None:
        self.name, self.dtype, self.shape, self.maximum = name, dtype, shape, maximum
        self.size = math.prod(shape) * dtype.itemsize
        self._float = dtype if dtype.kind == "f" else None

    def __str__(self) -> str:
        return f"{self.size} bytes ({' x '.join(map(str, self.shape))} {self.dtype.name})"

    def read(self, frame: Bytes) -> Array:
        """Validates the frame and returns a view of its memory."""
        data = memoryview(frame)
        if data.nbytes != self.size:
            raise ProtocolError(f"the {self.name} frame has {data.nbytes} bytes, expected {self}")
        values: Array = np.ndarray(self.shape, self.dtype, data)
        self._check(values)
        return values

    def write(self, values: ArrayLike | None) -> bytes:
        if type(values) is not np.ndarray or values.dtype is not self._float or values.shape != self.shape:
            values = self._convert(values)
        data = values.tobytes()
        if may_be_non_finite(data[3::4]):
            self._check(values)
        return data

    def _convert(self, values: ArrayLike | None) -> Array:
        try:
            array = np.asarray(values)
        except ValueError:
            raise ProtocolError(f"the {self.name} frame was given rows of unequal length, expected {self}") from None
        if array.shape != self.shape or array.dtype.kind not in "biuf":
            given = "nothing" if values is None else f"{array.dtype.name} of shape {array.shape}"
            raise ProtocolError(f"the {self.name} frame was given {given}, expected {self}")
        if self._float is None:
            self._check(array)
        with np.errstate(over="ignore"):  # Values too large for float32 become infinite, and are refused later.
            return array.astype(self.dtype)

    def _check(self, values: Array) -> None:
        if self.dtype.kind == "f":
            valid, expected = np.isfinite(values), "finite numbers"
        else:
            valid = (values >= 0) & (values <= self.maximum) & (values == np.floor(values))
            expected = "0 or 1" if self.maximum == 1 else f"whole numbers from 0 to {self.maximum}"
        if not valid.all():
            index = np.argwhere(~valid)[0].tolist()
            raise ProtocolError(
                f"the {self.name} frame of {self} holds {values[tuple(index)]} at {index}, expected {expected}"
            )


def may_be_non_finite(top_bytes: bytes) -> bool:
    """A cheap screen for non-finite float32s, given their most significant bytes. It avoids a numpy call.

    Only NaN, the infinities and magnitudes from 2**127 have all seven exponent bits of that byte set.
    """
    return 0x7F in top_bytes or 0xFF in top_bytes
