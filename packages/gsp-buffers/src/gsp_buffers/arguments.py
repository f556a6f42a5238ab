"""Argument checks. They all run before a buffer is modified, so a call that raises changes nothing."""

from numbers import Real
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

FRACTIONS = ("gamma", "priority_exponent")


def settings(**values: Any) -> dict[str, Any]:
    """A constructor's arguments, checked. Those that are not fractions are positive integers."""
    for name, value in values.items():
        if value is not None or name not in ("action_size", "mask_size", "memory_size", "state_size"):
            values[name] = (fraction if name in FRACTIONS else positive)(name, value)
    return values


def positive(name: str, value: int) -> int:
    if isinstance(value, bool) or not isinstance(value, int | np.integer) or value < 1:
        raise ValueError(f"{name} must be a whole number, 1 or more, not {value!r}")
    return int(value)


def fraction(name: str, value: object) -> float:
    if not isinstance(value, float | Real) or not 0 <= float(value) <= 1:
        raise ValueError(f"{name} must be a number from 0 to 1, not {value!r}")
    return float(value)


def numbers(name: str, value: ArrayLike) -> NDArray[Any]:
    try:
        array = np.asarray(value)
    except ValueError as error:
        raise ValueError(f"{name} must be an array with rows of one length") from error
    if array.dtype.kind not in "biuf":
        raise ValueError(f"{name} must hold real numbers, not {array.dtype}")
    return array


def matrix(name: str, value: ArrayLike, width: int) -> NDArray[Any]:
    """Any number of rows. A call's other arrays must then have as many."""
    array = numbers(name, value)
    if array.ndim != 2 or array.shape[1] != width:
        raise ValueError(f"{name} must have shape [rows, {width}], not {list(array.shape)}")
    return array


def shaped(name: str, value: ArrayLike, *shape: int) -> NDArray[Any]:
    """Requires exactly this shape, because broadcasting would hide a missing batch axis."""
    array = numbers(name, value)
    if array.shape != shape:
        raise ValueError(f"{name} must have shape {list(shape)}, not {list(array.shape)}")
    return array


def flags(name: str, value: ArrayLike, rows: int) -> NDArray[np.bool_]:
    return shaped(name, value, rows).astype(np.bool_, copy=False)


def finite(name: str, array: NDArray[np.float32]) -> None:
    if not np.isfinite(array).all():
        row = np.argwhere(~np.isfinite(array))[0, 0]
        raise ValueError(f"{name} must be finite, but row {row} is not")


def indices(name: str, value: ArrayLike, limit: int) -> NDArray[np.int64]:
    array = numbers(name, value)
    if array.ndim != 1 or (array.size and array.dtype.kind not in "iu"):
        raise ValueError(f"{name} must be a 1-D array of integers, not {array.dtype} of shape {list(array.shape)}")
    array = array.astype(np.int64, copy=False)
    # Read as unsigned, a negative number is huge, so one pass checks both ends.
    if array.size and array.view(np.uint64).max() >= limit:
        wrong = array[(array < 0) | (array >= limit)][0]
        raise ValueError(f"{name} must be at least 0 and below {limit}, but holds {wrong}")
    return array


def stream_ids(value: ArrayLike, limit: int) -> NDArray[np.int64]:
    ids = indices("streams", value, limit)
    if len(ids) > 1:
        ordered = np.sort(ids)
        repeated = ordered[1:][ordered[1:] == ordered[:-1]]
        if repeated.size:
            raise ValueError(f"streams must be distinct, but {repeated[0]} is repeated")
    return ids


def streams_of_rows(value: ArrayLike | None, rows: int, limit: int) -> NDArray[np.int64]:
    if value is None:
        if rows > limit:
            raise ValueError(f"got {rows} rows for a buffer with streams={limit}; a call adds one step per stream")
        return np.arange(rows, dtype=np.int64)
    ids = stream_ids(value, limit)
    if len(ids) != rows:
        raise ValueError(f"streams must hold one id per row, but has {len(ids)} for {rows} rows")
    return ids
