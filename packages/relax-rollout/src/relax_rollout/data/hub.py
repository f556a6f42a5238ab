"""Rows of a hub dataset, or of a folder laid out like one. `datasets` is slow to import, so it is imported on use."""

import codecs
import dataclasses
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from pathlib import Path
from typing import Any

from relax_core import InputError, suggest
from relax_rollout.data.arrow_formats import BATCH_ROWS, one_line, read_batches
from relax_rollout.data.csv_format import read_csv
from relax_rollout.data.json_formats import read_json, read_jsonl
from relax_rollout.data.locations import HubLocation, local_path
from relax_rollout.data.row import Place, Row

_NOT_ABOUT_PARSING = {"name", "version", "data_dir", "data_files", "description", "sep"}

_Reader = Callable[[Path, str], Iterator[Row]]


def read_hub(location: str, *, csv_delimiter: str | None, held_out: bool) -> Iterator[Row]:
    """With no split named, `held_out` prefers the test or validation split."""
    asked = HubLocation.parse(location)
    if not asked.repo:
        raise InputError(f"{location}: name a dataset, as in hf:OWNER/NAME[:CONFIG][@SPLIT].")
    folder = local_path(asked.repo)
    try:
        if (folder / "state.json").is_file() or (folder / "dataset_dict.json").is_file():
            return _rows_of(_saved_dataset(folder, asked, held_out), location)
        repo = str(folder) if folder.is_dir() else asked.repo
        return _published_rows(asked._replace(repo=repo), location, csv_delimiter, held_out)
    except Exception as error:  # The library, the hub client and the HTTP client share no base class.
        raise InputError(f"{location}: cannot load the dataset ({one_line(error.__cause__ or error)})") from error


def _saved_dataset(folder: Path, asked: HubLocation, held_out: bool) -> Any:
    import datasets

    if asked.config:
        raise InputError("a folder made by save_to_disk has no configs")
    saved = datasets.load_from_disk(str(folder))
    splits = saved if isinstance(saved, datasets.DatasetDict) else {"train": saved}
    if (split := asked.choose_split(splits, held_out)) not in splits:
        raise InputError(f"it has no split '{split}'. {suggest(split, splits)}")
    return splits[split]


def _published_rows(asked: HubLocation, location: str, csv_delimiter: str | None, held_out: bool) -> Iterator[Row]:
    import datasets

    builder = datasets.load_dataset_builder(asked.repo, asked.config)
    files = {str(split): names for split, names in (builder.config.data_files or {}).items()}
    split = asked.choose_split(files, held_out)
    if split in files and (reader := _own_reader(builder, csv_delimiter)):
        manager = datasets.DownloadManager()
        paths = manager.iter_files(manager.download_and_extract(list(files[split])))
        return _rows_of_files(list(map(Path, paths)), reader, location)
    load = partial(datasets.load_dataset, asked.repo, asked.config, split=split)
    dataset = load()
    if builder.name == "csv":  # Left to itself, it reads the label 007 as 7, and NA as missing.
        as_text = datasets.Features(dict.fromkeys(dataset.column_names, datasets.Value("string")))
        dataset = load(features=as_text, na_filter=False)
    return _rows_of(dataset, location)


def _own_reader(builder: Any, csv_delimiter: str | None) -> _Reader | None:
    """Our own reader for the dataset's JSON or CSV files, unless the dataset's card says how to parse them.

    `datasets` would fit the rows into one table, which turns "2024-05-01" into a date and "42" into a number.
    """
    if builder.name not in ("json", "csv"):
        return None
    config, usual = builder.config, type(builder.config)()
    options = {field.name for field in dataclasses.fields(config)} - _NOT_ABOUT_PARSING
    if any(getattr(config, name) != getattr(usual, name) for name in options):
        return None
    if builder.name == "json":
        return None if builder.info.features else _read_any_json
    return partial(read_csv, delimiter=csv_delimiter if config.sep == "," else config.sep)


def _read_any_json(path: Path, location: str) -> Iterator[Row]:
    """In a dataset either suffix may stand for either format."""
    with path.open("rb") as file:
        is_array = file.read(4096).removeprefix(codecs.BOM_UTF8).lstrip().startswith(b"[")
    return read_json(path, location) if is_array else read_jsonl(path, location)


def _rows_of_files(paths: Iterable[Path], reader: _Reader, location: str) -> Iterator[Row]:
    """Rows are numbered across the files. As in a table, a row has None for a column that only earlier rows had."""
    empty: dict[str, Any] = {}
    rows = (row for path in paths for row in reader(path, f"{location}, {path.name}"))
    for number, row in enumerate(rows, start=1):
        empty |= dict.fromkeys(row.columns)
        yield Row(Place(location, "row", number), empty | row.columns)


def _rows_of(dataset: Any, location: str) -> Iterator[Row]:
    # As Arrow, columns that nobody asked for (images, audio) are not decoded.
    return read_batches(dataset.with_format("arrow").iter(BATCH_ROWS), location)
