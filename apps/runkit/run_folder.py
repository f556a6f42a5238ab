"""The folder that holds one run, and the lock that keeps a second run out of it."""

import json
import os
import re
import shutil
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, Self

from pydantic import BaseModel

from runkit.atomic import PARTIAL_SUFFIX, write_atomically
from runkit.checkpoints import CHECKPOINTS, Checkpoints
from runkit.config_file import to_yaml
from runkit.errors import UsageError
from runkit.json_lines import to_lines
from runkit.metrics_log import MetricsLog, read_metrics
from runkit.samples import PREVIEW_NAME, PREVIEWS, SAMPLES, sample_file, sample_steps
from runkit.schema import flag_name
from runkit.tensorboard_log import TENSORBOARD

FORMAT_VERSION = 1
# A comment, so that config.yaml stays a valid --config file.
_FORMAT_PREFIX = "# Run folder format "
CONFIG = "config.yaml"
PLAN = "plan.json"
_VIEWS = (PLAN, "report.html", "status.json", "trace.json")
_LOCK = ".runkit-lock"
# There from `create` until `write_config`. It tells a start that was killed from a folder of the user's files.
_STARTING = ".runkit-starting"


class RunFolder:
    """Get one from `create` or `open`. It holds the lock until `close`, or until the process dies."""

    def __init__(self, path: Path) -> None:
        from filelock import FileLock, Timeout

        self.path = path
        self.checkpoints = Checkpoints(path)
        self._metrics = MetricsLog(path)
        self._lock = FileLock(path / _LOCK, thread_local=False)
        try:
            self._lock.acquire(blocking=False)
        except Timeout:
            raise UsageError(f"{path} is in use by another run; wait for it to end or choose another --save") from None

    @staticmethod
    def check_available(path: str | Path, *, overwrite: bool = False) -> None:
        """Refuse what `create` would, without writing anything."""
        path = Path(path)
        check_writable(path, "save")
        if path.exists() and not overwrite:
            _require_unused(path)

    @classmethod
    def create(cls, path: str | Path, *, overwrite: bool = False) -> Self:
        """Start a run. `overwrite` removes an earlier run's files, and no others."""
        path = Path(path)
        if not (path / _LOCK).exists():
            # Before locking too, so that a refusal leaves no lock file in a user's folder.
            cls.check_available(path, overwrite=overwrite)
        path.mkdir(parents=True, exist_ok=True)
        with cls._locked(path) as folder:
            if not overwrite:
                _require_unused(path)
            (path / _STARTING).touch()
            folder._erase()
        return folder

    @classmethod
    def open(cls, path: str | Path) -> Self:
        """Continue an existing run."""
        path = Path(path)
        check_is_run(path)
        with cls._locked(path) as folder:
            (path / _STARTING).unlink(missing_ok=True)
            folder._clean_up()
            folder._metrics.resume()
        return folder

    def write_config(self, config: BaseModel) -> None:
        text = to_yaml(config.model_dump(mode="json", round_trip=True))
        write_atomically(self.path / CONFIG, f"{_FORMAT_PREFIX}{FORMAT_VERSION}\n{text}")
        (self.path / _STARTING).unlink(missing_ok=True)

    def write_plan(self, plan: Mapping[str, str]) -> None:
        """What the run does, in words, for its report."""
        write_atomically(self.path / PLAN, json.dumps({"format_version": FORMAT_VERSION, "plan": dict(plan)}))

    def log(self, step: int, metrics: Mapping[str, float]) -> None:
        """Append a row to `metrics.jsonl` and to TensorBoard."""
        self._metrics.append(step, metrics)

    def amend(self, step: int, metrics: Mapping[str, float]) -> None:
        """Add figures to the row that `step` already has."""
        self._metrics.amend(step, metrics)

    def write_samples(self, step: int, rows: Iterable[Mapping[str, Any]]) -> None:
        write_atomically(sample_file(self.path, step), to_lines(rows))

    def write_preview(self, name: str, make: Callable[[], bytes]) -> None:
        """Store a picture or a sound, once. `name` is a SHA-256 with .jpg or .wav."""
        if not (file := self.path / PREVIEWS / name).exists():
            write_atomically(file, make())

    def begin_from(self, run: Path, step: int) -> None:
        """Copy in another run's checkpoint and the metrics that led to it."""
        source, state = Checkpoints(run).read(step)
        for row in read_metrics(run):
            if row["step"] <= step:
                figures = {key: value for key, value in row.items() if key not in ("step", "seconds")}
                self.log(row["step"], {key: value for key, value in figures.items() if value is not None})
        with self.checkpoints.writing(step, state) as directory:
            shutil.copytree(source, directory, dirs_exist_ok=True, ignore=shutil.ignore_patterns("state.json"))

    def rewind(self, step: int | None) -> None:
        """Drop the metrics and samples after `step`, or all of them for None. Checkpoints stay."""
        self._metrics.rewind(step)
        for later in sample_steps(self.path):
            if step is None or later > step:
                sample_file(self.path, later).unlink()

    def close(self) -> None:
        try:
            self._metrics.close()
        finally:
            self._lock.release()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    @classmethod
    @contextmanager
    def _locked(cls, path: Path) -> Iterator[Self]:
        """A folder that stays locked after the block, unless the block fails."""
        folder = cls(path)
        try:
            yield folder
        except BaseException:
            folder.close()
            raise

    def _clean_up(self) -> None:
        self.checkpoints.clean_up()
        for directory in (self.path, self.path / SAMPLES, self.path / PREVIEWS):
            for partial in directory.glob(f".*{PARTIAL_SUFFIX}"):
                partial.unlink()

    def _erase(self) -> None:
        # The config goes first: without it, a half-erased run cannot be mistaken for one to resume.
        for name in (CONFIG, *_VIEWS):
            (self.path / name).unlink(missing_ok=True)
        self._clean_up()
        self.rewind(None)
        self.checkpoints.prune(keep=0)
        for file in (self.path / PREVIEWS).glob("*"):
            if PREVIEW_NAME.fullmatch(file.name):
                file.unlink()
        for name in (CHECKPOINTS, SAMPLES, PREVIEWS, TENSORBOARD):
            with suppress(OSError):  # It is absent, or still holds files of the user's.
                (self.path / name).rmdir()


def check_is_run(path: Path) -> None:
    if not (path / CONFIG).is_file():
        reason = f"it has no {CONFIG}" if path.is_dir() else "there is no such folder"
        raise UsageError(f"{path} is not a run folder: {reason}")
    # Bytes, which leaves a complaint about the encoding to read_config.
    header = re.search(f"{_FORMAT_PREFIX}([0-9]+)".encode(), (path / CONFIG).read_bytes().partition(b"\n")[0])
    if header and (version := int(header[1])) > FORMAT_VERSION:
        raise UsageError(f"{path} has format {version}, newer than this release's {FORMAT_VERSION}; upgrade")


def check_writable(folder: Path, key: str) -> None:
    """Refuse a folder that could not be made or written to. `key` is the setting that names another."""
    nearest = next(place for place in (folder, *folder.absolute().parents) if os.path.exists(place))  # noqa: PTH110
    if not nearest.is_dir():
        raise UsageError(f"{key}: {folder} cannot be a folder, as a file is in the way; choose another")
    if not os.access(nearest, os.W_OK | os.X_OK):
        raise UsageError(f"{key}: {nearest} is read-only; name another folder with {flag_name(key)}")


def _require_unused(path: Path) -> None:
    names = {entry.name for entry in path.iterdir()} - {_LOCK}
    if CONFIG in names:
        raise UsageError(
            f"{path} already holds a run; resume it with --load {path}, replace it with --overwrite, "
            "or choose another --save"
        )
    if names and _STARTING not in names:
        raise UsageError(
            f"{path} holds other files, such as {min(names)}, and no run to --load; "
            "use it anyway with --overwrite, or choose another --save"
        )
