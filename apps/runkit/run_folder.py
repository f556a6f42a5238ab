"""The folder that holds one run, and the lock that keeps a second run out of it."""

import fcntl
import json
import os.path
import shutil
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, Self

from pydantic import BaseModel

from runkit.atomic import PARTIAL_SUFFIX, share_like, sync, write_atomically
from runkit.checkpoints import Checkpoints
from runkit.config_file import FORMAT_PREFIX, settings_text
from runkit.errors import UsageError
from runkit.json_lines import to_lines
from runkit.manifest import FORMAT_VERSION, MANIFEST
from runkit.metrics_log import MetricsLog
from runkit.ownership import (
    CHECKPOINTS,
    CONFIG,
    EVALUATIONS,
    LOCK,
    PLAN,
    PREVIEWS,
    SAMPLES,
    STAGING,
    manifest_of,
    sample_name,
    sample_steps,
)
from runkit.saved_run import read_metrics
from runkit.secrets import scrubbed, without_known_secrets


class RunFolder:
    """Holds the lock until `close`, or until the process dies. Nothing changes before `start` or `resume`."""

    def __init__(self, path: Path) -> None:
        from filelock import FileLock, Timeout

        self.path = path
        self.has_begun = False
        self._made = [place for place in (path / LOCK, path, *path.parents) if not os.path.lexists(place)]
        path.mkdir(parents=True, exist_ok=True)
        self._lock = FileLock(path / LOCK, thread_local=False)
        try:
            self._lock.acquire(blocking=False)
        except Timeout:
            raise _in_use(path) from None
        self._manifest = manifest_of(path)
        self._metrics = MetricsLog(self._manifest)
        self.checkpoints = Checkpoints(path, self._manifest)

    @property
    def holds_a_run(self) -> bool:
        return self._manifest.started

    def start(self) -> None:
        """Remove what an earlier run wrote here."""
        self.has_begun = True
        self._erase()
        self._manifest.claim(CONFIG)

    def resume(self) -> None:
        """Remove what a killed run left half written. A folder of format 1 gets its manifest here."""
        self._metrics.resume(read_metrics(self.path))
        self.has_begun = True
        self._clean_up()
        # Release the names of deleted files, unless they are behind a link whose disk may just be unmounted.
        gone = {name for name in self._manifest.names if not os.path.lexists(self.path / name)}
        self._manifest.names -= {name for name in gone if not (self.path / name).parent.is_symlink()}
        self._manifest.store()

    def claim(self, *names: str) -> None:
        """Add files to the manifest before other code writes them. A name ending in `/` is a nested run."""
        self._manifest.claim(*names)

    @contextmanager
    def staging(self) -> Iterator[Path]:
        """An empty directory on the run's disk, for files that `move_in` will make the run's."""
        directory = self.path / STAGING
        shutil.rmtree(directory, ignore_errors=True)  # A killed run may have left one.
        directory.mkdir()
        try:
            yield directory
        finally:
            shutil.rmtree(directory, ignore_errors=True)

    def move_in(self, staged: Path, directory: str) -> None:
        files = {f"{directory}/{file.relative_to(staged)}": file for file in staged.rglob("*") if file.is_file()}
        share_like(self.path, files.values())
        self._manifest.claim(*files)
        for name, file in files.items():
            sync(file)
            (self.path / name).parent.mkdir(parents=True, exist_ok=True)
            file.replace(self.path / name)
        for parent in {parent for name in files for parent in Path(name).parents}:
            sync(self.path / parent)

    def write_config(self, config: BaseModel, derived: Collection[str] = ()) -> None:
        """`derived` names the settings that follow from others unless they are chosen."""
        values = config.model_dump(mode="json", round_trip=True)
        text = settings_text(values, chosen=config.model_fields_set, derived=derived)
        self._write(CONFIG, f"{FORMAT_PREFIX}{FORMAT_VERSION}\n{text}")
        self._manifest.record(started=True)

    def write_plan(self, plan: Mapping[str, str]) -> None:
        """Store the description of the run that its report shows."""
        self._write(PLAN, json.dumps({"format_version": FORMAT_VERSION, "plan": scrubbed(dict(plan))}))

    def log(self, step: int, metrics: Mapping[str, float]) -> None:
        """Append a row to `metrics.jsonl` and to TensorBoard."""
        self._metrics.append(step, metrics)

    def amend(self, step: int, metrics: Mapping[str, float]) -> None:
        """Add metrics to the row that `step` already has."""
        self._metrics.replace([{**row, **metrics} if row["step"] == step else row for row in read_metrics(self.path)])

    def write_samples(self, step: int, rows: Iterable[Mapping[str, Any]], directory: str = SAMPLES) -> None:
        self._write(sample_name(step, directory), to_lines(map(without_known_secrets, rows)))

    def write_preview(self, name: str, make: Callable[[], bytes]) -> None:
        """Store an image or audio clip, unless it is there already. `name` is a SHA-256 with .jpg or .wav."""
        if not (self.path / PREVIEWS / name).exists():
            self._write(f"{PREVIEWS}/{name}", make())

    def begin_from(self, run: Path, step: int, checkpoints: Sequence[Path]) -> None:
        """Copy in another run's metrics and evaluations up to `step`, and these of its checkpoints."""
        self._metrics.replace(_metrics_until(run, step))
        for name in (sample_name(each, EVALUATIONS) for each in sample_steps(run, EVALUATIONS) if each <= step):
            self._write(name, (run / name).read_bytes())
        for directory in checkpoints:
            self.checkpoints.copy_in(directory)

    def rewind(self, step: int | None) -> None:
        """Drop the metrics and samples after `step`, or all of them for None. Checkpoints stay."""
        self._metrics.replace([] if step is None else _metrics_until(self.path, step))
        for directory in (SAMPLES, EVALUATIONS):
            later = (each for each in sample_steps(self.path, directory) if step is None or each > step)
            self._manifest.remove(sample_name(each, directory) for each in later)

    def close(self) -> None:
        try:
            self._metrics.close()
            with suppress(OSError):  # Remove the lock and the folders of a run that never began.
                for place in () if self.has_begun else self._made:
                    place.rmdir() if place.is_dir() else place.unlink()
        finally:
            self._made = []
            self._lock.release()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def _write(self, name: str, content: str | bytes) -> None:
        self._manifest.claim(name)
        write_atomically(self.path / name, content)

    def _clean_up(self) -> None:
        self.checkpoints.clean_up()
        for directory in (self.path, self.path / SAMPLES, self.path / EVALUATIONS, self.path / PREVIEWS):
            for partial in directory.glob(f".*{PARTIAL_SUFFIX}"):
                partial.unlink()

    def _erase(self) -> None:
        manifest = self._manifest
        # The config goes first: without it, a half-erased run cannot be mistaken for one to resume.
        manifest.record(started=False)
        manifest.remove([CONFIG])
        manifest.record(saved=False)
        self._clean_up()
        self.checkpoints.prune(keep=0)
        nested_runs = [name for name in manifest.names if name.endswith("/")]
        manifest.record(removed=[name for name in nested_runs if _erase_nested_run(self.path / name)])
        manifest.remove(manifest.names.difference(nested_runs))
        for directory in {CHECKPOINTS, *(str(Path(name).parent) for name in nested_runs)}:
            with suppress(OSError):  # It is absent, or still holds files of the user's.
                (self.path / directory).rmdir()
        manifest.store()


def check_unlocked(path: Path) -> None:
    """Refuse a folder that a run is using, or one of whose nested runs is."""
    for run in (path, *(path / name for name in manifest_of(path).names if name.endswith("/"))):
        try:
            with (run / LOCK).open("rb") as lock:
                fcntl.flock(lock, fcntl.LOCK_SH | fcntl.LOCK_NB)
        except BlockingIOError:
            raise _in_use(run) from None
        except OSError:  # There is no lock file, or this file system has no such locks.
            continue


def _in_use(path: Path) -> UsageError:
    return UsageError(f"{path} is in use by another run; wait for it to end or choose another --save")


def _metrics_until(run: Path, step: int) -> list[dict[str, Any]]:
    return [row for row in read_metrics(run) if row["step"] <= step]


def _erase_nested_run(path: Path) -> bool:
    """Returns whether the folder is gone. If it holds files of the user's it stays, ready for a new run."""
    if path.is_symlink():
        path.unlink()
    elif path.is_dir():
        with RunFolder(path) as inner:
            inner.start()
            if {entry.name for entry in path.iterdir()} - {LOCK, MANIFEST}:
                return False
            (path / MANIFEST).unlink()
            (path / LOCK).unlink()
        path.rmdir()
    return True
