"""Rows of Parquet files and Arrow tables. pyarrow is slow to import, so it is imported on use."""

from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any

import numpy as np

from relax_core import InputError
from relax_rollout import limits
from relax_rollout.data.json_formats import JSON
from relax_rollout.data.row import Place, Row

BATCH_ROWS = 1024
_BATCH_BYTES = 64 * limits.MIB


def read_parquet(path: Path, location: str) -> Iterator[Row]:
    import pyarrow
    import pyarrow.parquet

    try:
        with pyarrow.parquet.ParquetFile(path) as file:
            yield from read_batches(file.iter_batches(_batch_size(file.metadata, location)), location)
    except (pyarrow.ArrowException, UnicodeDecodeError) as error:
        raise InputError(f"{location}: not a readable Parquet file ({one_line(error)})") from None


def _batch_size(footer: Any, location: str) -> int:
    """A few compressed kilobytes can hold gigabytes, so the footer's sizes are read before any row is."""
    first, largest_mean = 1, 1
    for group in map(footer.row_group, range(footer.num_row_groups)):
        mean = group.total_byte_size // max(1, group.num_rows)
        Place(location, "the group that starts at row", first).check_size(mean)
        first, largest_mean = first + group.num_rows, max(largest_mean, mean)
    return min(BATCH_ROWS, max(1, _BATCH_BYTES // largest_mean))


def read_batches(batches: Iterable[Any], location: str) -> Iterator[Row]:
    first = 1
    for batch in batches:
        places = [Place(location, "row", first + index) for index in range(batch.num_rows)]
        if batch.nbytes > limits.MAX_ROW_BYTES:
            for index, place in enumerate(places):
                place.check_size(batch.slice(index, 1).nbytes)
        batch = _widened(batch)
        converters = [{each.name: _converter(each.type, stored) for each in batch.schema} for stored in (False, True)]
        for place, cells in zip(places, batch.to_pylist(maps_as_pydicts="lossy"), strict=True):
            written, padded = ({name: cell and of[name](cell) for name, cell in cells.items()} for of in converters)
            yield Row(place, written, padded=padded)
        first += batch.num_rows


def _converter(kind: Any, as_stored: bool) -> Callable[[Any], Any]:
    """A function from a value of this type to the value that was written.

    A struct has the keys of every row's object, so its nulls are left out unless `as_stored`. `datasets` stores
    objects with different keys as JSON text, in which a null is real data.
    """
    import pyarrow

    if isinstance(kind, pyarrow.JsonType):
        return _decoded
    if isinstance(kind, pyarrow.StructType):
        fields = {field.name: _converter(field.type, as_stored) for field in kind}
        return lambda value: {
            name: item and fields[name](item) for name, item in value.items() if as_stored or item is not None
        }
    if isinstance(kind, pyarrow.MapType):
        convert = _converter(kind.item_type, as_stored)
        return lambda value: {key: item and convert(item) for key, item in value.items()}
    if isinstance(kind, pyarrow.ListType | pyarrow.LargeListType | pyarrow.FixedSizeListType):
        convert = _converter(kind.value_type, as_stored)
        return list if convert is _unchanged else lambda value: [item and convert(item) for item in value]
    if kind == "float32" and not as_stored:
        return lambda value: float(str(np.float32(value)))
    return _unchanged


def _unchanged(value: Any) -> Any:
    return value


def _decoded(text: str) -> Any:
    try:
        return JSON.decode(text)
    except (ValueError, RecursionError):  # `datasets` leaves some text, such as 007, without its quotes.
        return text


def _widened(batch: Any) -> Any:
    """Convert float32 columns through text, so that 0.1 stays 0.1 and does not become 0.10000000149."""
    for index, column in enumerate(batch.schema):
        if column.type == "float32":
            batch = batch.set_column(index, column.name, batch.column(index).cast("string").cast("float64"))
    return batch


def one_line(error: BaseException) -> str:
    return " ".join(str(error).split()) or type(error).__name__
