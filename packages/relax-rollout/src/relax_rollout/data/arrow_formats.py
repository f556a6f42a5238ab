"""Rows of Parquet files and hub datasets. Their libraries are slow to import, so that waits until needed."""

from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

from relax_core.errors import InputError
from relax_rollout.data.locations import HubLocation, local_path
from relax_rollout.data.row import MAX_ROW_BYTES, Place, Row

_BATCH_ROWS = 1024


def read_parquet(path: Path, location: str) -> Iterator[Row]:
    import pyarrow
    import pyarrow.parquet

    try:
        with pyarrow.parquet.ParquetFile(path) as file:
            yield from _rows(file.iter_batches(_BATCH_ROWS), location)
    except (pyarrow.ArrowException, UnicodeDecodeError) as error:
        raise InputError(f"{location}: not a readable Parquet file ({_one_line(error)})") from None


def read_hub(location: str) -> Iterator[Row]:
    import datasets

    repo, config, split = HubLocation.parse(location)
    if not repo:
        raise InputError(f"{location}: name a dataset, as in hf:OWNER/NAME[:CONFIG][@SPLIT].")
    folder = local_path(repo)
    try:
        dataset = datasets.load_dataset(str(folder) if folder.is_dir() else repo, config, split=split)
    except Exception as error:  # The library, the hub client and the HTTP client share no base class.
        raise InputError(f"{location}: cannot load the dataset ({_one_line(error.__cause__ or error)})") from error
    # As Arrow, columns that nobody asked for (images, audio) are not decoded.
    yield from _rows(dataset.with_format("arrow").iter(_BATCH_ROWS), location)


def _rows(batches: Iterable[Any], location: str) -> Iterator[Row]:
    number = 0
    for batch in batches:
        may_hold_large_row = batch.nbytes > MAX_ROW_BYTES
        for index, columns in enumerate(batch.to_pylist(maps_as_pydicts="lossy")):
            number += 1
            place = Place(location, "row", number)
            if may_hold_large_row:
                place.check_size(batch.slice(index, 1).nbytes)
            yield Row(place, columns)


def _one_line(error: BaseException) -> str:
    return " ".join(str(error).split()) or type(error).__name__
