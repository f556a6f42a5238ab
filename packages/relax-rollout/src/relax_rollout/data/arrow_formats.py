"""Rows of Parquet files and hub datasets. Their libraries are slow to import, so that waits until needed."""

from collections.abc import Iterable, Iterator
from functools import partial
from pathlib import Path
from typing import Any

from relax_core.errors import InputError
from relax_rollout import limits
from relax_rollout.data.locations import HubLocation, local_path
from relax_rollout.data.row import Place, Row

_BATCH_ROWS = 1024
_BATCH_BYTES = 64 * limits.MIB


def read_parquet(path: Path, location: str) -> Iterator[Row]:
    import pyarrow
    import pyarrow.parquet

    try:
        with pyarrow.parquet.ParquetFile(path) as file:
            yield from _rows(file.iter_batches(_rows_a_batch(file.metadata, location)), location)
    except (pyarrow.ArrowException, UnicodeDecodeError) as error:
        raise InputError(f"{location}: not a readable Parquet file ({_one_line(error)})") from None


def read_hub(location: str) -> Iterator[Row]:
    import datasets

    repo, config, split = HubLocation.parse(location)
    if not repo:
        raise InputError(f"{location}: name a dataset, as in hf:OWNER/NAME[:CONFIG][@SPLIT].")
    folder = local_path(repo)
    load = partial(datasets.load_dataset, str(folder) if folder.is_dir() else repo, config, split=split)
    try:
        dataset = load()
        if dataset.info.builder_name == "csv":  # Left to itself, it reads the label 007 as 7, and NA as missing.
            as_text = datasets.Features(dict.fromkeys(dataset.column_names, datasets.Value("string")))
            dataset = load(features=as_text, na_filter=False)
    except Exception as error:  # The library, the hub client and the HTTP client share no base class.
        raise InputError(f"{location}: cannot load the dataset ({_one_line(error.__cause__ or error)})") from error
    # As Arrow, columns that nobody asked for (images, audio) are not decoded.
    yield from _rows(dataset.with_format("arrow").iter(_BATCH_ROWS), location)


def _rows_a_batch(footer: Any, location: str) -> int:
    """A few compressed kilobytes can hold gigabytes, so the footer's sizes are read before any row is."""
    first, largest_mean = 1, 1
    for group in map(footer.row_group, range(footer.num_row_groups)):
        mean = group.total_byte_size // max(1, group.num_rows)
        Place(location, "the group that starts at row", first).check_size(mean)
        first, largest_mean = first + group.num_rows, max(largest_mean, mean)
    return min(_BATCH_ROWS, max(1, _BATCH_BYTES // largest_mean))


def _rows(batches: Iterable[Any], location: str) -> Iterator[Row]:
    first = 1
    for batch in batches:
        places = [Place(location, "row", first + index) for index in range(batch.num_rows)]
        if batch.nbytes > limits.MAX_ROW_BYTES:
            for index, place in enumerate(places):
                place.check_size(batch.slice(index, 1).nbytes)
        yield from map(Row, places, _widened(batch).to_pylist(maps_as_pydicts="lossy"))
        first += batch.num_rows


def _widened(batch: Any) -> Any:
    """By way of its shortest spelling, a float32 of 0.1 stays 0.1 and does not become 0.10000000149."""
    for index, column in enumerate(batch.schema):
        if column.type == "float32":
            batch = batch.set_column(index, column.name, batch.column(index).cast("string").cast("float64"))
    return batch


def _one_line(error: BaseException) -> str:
    return " ".join(str(error).split()) or type(error).__name__
