"""Read the rows of a file, a hub dataset or a built-in task."""

import random
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from itertools import pairwise
from pathlib import Path
from typing import Any

from relax_core import InputError, suggest
from relax_rollout.data.arrow_formats import read_parquet
from relax_rollout.data.csv_format import read_csv
from relax_rollout.data.hub import read_hub
from relax_rollout.data.json_formats import read_json, read_jsonl
from relax_rollout.data.locations import BUILTIN, HUB, local_path
from relax_rollout.data.row import Place, Row
from relax_rollout.data.tasks import generate_rows


def read_rows(location: str, *, csv_delimiter: str | None, held_out: bool = False) -> Iterator[Row]:
    """Every row, lazily and in order. There is at least one. `held_out` prefers a dataset's split for evaluation."""
    if location.startswith(BUILTIN):
        generated = enumerate(generate_rows(location.removeprefix(BUILTIN)), start=1)
        rows: Iterator[Row] = (Row(Place(location, "row", number), columns) for number, columns in generated)
    elif location.startswith(HUB):
        rows = read_hub(location, csv_delimiter=csv_delimiter, held_out=held_out)
    else:
        rows = _read_file(location, csv_delimiter)
    if (first := next(rows, None)) is None:
        raise InputError(f"{location}: there are no rows in it.")
    yield first
    yield from rows


def numbered_rows(location: str, rows: Sequence[dict[str, Any]]) -> Iterator[Row]:
    if not rows:
        raise InputError(f"{location}: there are no rows in it.")
    return (Row(Place(location, "row", number), columns) for number, columns in enumerate(rows, start=1))


def stratified_rows(read: Callable[[], Iterator[Row]], count: int) -> Iterator[Row]:
    """One row from each of `count` equal slices, so that every task of a sorted file is represented.

    The row is random, as a fixed stride could hit only one of several alternating tasks. It does not depend on the
    run's seed, so that runs can be compared.
    """
    total = sum(1 for _ in read())
    count, rng = min(count, total), random.Random(0)
    edges = [total * index // count for index in range(count + 1)]
    chosen = {start + int(rng.random() * (end - start)) for start, end in pairwise(edges)}
    return (row for index, row in enumerate(read()) if index in chosen)


def _read_file(location: str, csv_delimiter: str | None) -> Iterator[Row]:
    readers: dict[str, Callable[[Path, str], Iterator[Row]]] = {
        ".jsonl": read_jsonl,
        ".json": read_json,
        ".csv": partial(read_csv, delimiter=csv_delimiter),
        ".tsv": partial(read_csv, delimiter="\t"),
        ".parquet": read_parquet,
    }
    if "://" in location:
        raise InputError("Prompts are not read from a URL. Download the file, or write hf:OWNER/NAME for a dataset.")
    path = local_path(location)
    suffix = path.suffix.lower()
    try:
        if path.is_dir():
            raise InputError(f"{location}: this is a folder. Name a file, or write hf:{location} for a dataset.")
        if not path.exists():
            nearby = [other.name for other in path.parent.glob("*") if other.suffix.lower() in readers]
            raise InputError(f"{location}: no such file. {_hint_for_missing(path, nearby)}")
        if suffix in (".xlsx", ".xls", ".ods", ".numbers"):
            raise InputError(f"{location}: a spreadsheet cannot be read. Save it as CSV, in UTF-8.")
        if suffix not in readers:
            raise InputError(f"{location}: unknown file suffix '{path.suffix}'. {suggest(suffix, readers)}")
        yield from readers[suffix](path, location)
    except OSError as error:
        raise InputError(f"{location}: cannot read the file ({error.strerror or error}).") from None


def _hint_for_missing(path: Path, nearby: list[str]) -> str:
    if not path.suffix:
        return "A hub dataset is written hf:OWNER/NAME, and a built-in task builtin:NAME."
    hint = suggest(path.name, nearby)
    # A folder of shards would otherwise be listed in full.
    return hint if nearby and len(hint) < 200 else f"Looked for {path}."
