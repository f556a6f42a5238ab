"""Checks that a folder can be used for a run. None of them writes anything."""

import fcntl
import os
from collections.abc import Collection
from pathlib import Path

from runkit.checkpoints import Checkpoints
from runkit.errors import UsageError
from runkit.manifest import MANIFEST, Manifest, in_the_way
from runkit.metrics_log import METRICS, read_metrics
from runkit.ownership import CHECKPOINTS, CONFIG, LOCK, PLAN, REPORT, check_is_run, is_run, manifest_of
from runkit.samples import PREVIEWS, SAMPLES, sample_name, sample_steps
from runkit.schema import flag_name
from runkit.tensorboard_log import TENSORBOARD

# A folder with only these counts as empty. W&B makes its folder even if it fails, and format 1 left the last one.
_IGNORED_NAMES = {LOCK, "wandb", ".runkit-starting"}


def check_available(path: Path, *, overwrite: bool) -> None:
    """Refuse a folder in which a new run cannot start."""
    check_writable(path, "save")
    if not path.exists():
        return
    manifest = manifest_of(path)
    if not overwrite and (manifest.started or is_run(path)):
        resume = f"resume it with --load {path}, " if (path / CONFIG).is_file() else ""
        raise UsageError(f"{path} already holds a run; {resume}replace it with --overwrite, or choose another --save")
    _check_names(manifest, (CONFIG, PLAN, METRICS, REPORT))
    names = {entry.name for entry in path.iterdir()} - _IGNORED_NAMES
    # A manifest means that an interrupted start has already claimed this folder.
    if names and not overwrite and MANIFEST not in names:
        raise UsageError(
            f"{path} holds other files, such as {min(names)}, and no run to --load; "
            "use it anyway with --overwrite, which leaves them alone, or choose another --save"
        )


def check_resumable(path: Path) -> None:
    """Refuse a run that cannot go on in its own folder."""
    check_is_run(path)
    check_writable(path, "save")
    Checkpoints(path).check_none_lost()
    _check_names(manifest_of(path), (PLAN, METRICS, REPORT))
    read_metrics(path)


def check_room(path: Path, *, after: int | None, last: int | None, samples: bool, names: Collection[str]) -> None:
    """Refuse a user's file that has one of these `names`, or that a step later than `after` would replace."""
    manifest = manifest_of(path)
    steps = (step for step in sample_steps(path) if samples and (after or 0) < step <= (last or step))
    _check_names(manifest, [*names, *map(sample_name, steps)])
    Checkpoints(path, manifest).check_room(after, last)


def check_unlocked(path: Path) -> None:
    """Refuse a folder that a run is using, or one of whose nested runs is."""
    for run in (path, *(path / name for name in manifest_of(path).names if name.endswith("/"))):
        try:
            with (run / LOCK).open("rb") as lock:
                fcntl.flock(lock, fcntl.LOCK_SH | fcntl.LOCK_NB)
        except BlockingIOError:
            raise in_use(run) from None
        except OSError:  # There is no lock file, or this file system has no such locks.
            continue


def check_writable(folder: Path, key: str) -> None:
    """Refuse a folder that could not be made or written to. `key` is the setting that names another."""
    nearest = next(place for place in (folder, *folder.absolute().parents) if os.path.lexists(place))
    if not nearest.exists():
        raise UsageError(f"{key}: {nearest} links to {nearest.readlink()}, which is not there")
    if not nearest.is_dir():
        raise UsageError(f"{key}: {folder} cannot be a folder, as a file is in the way; choose another")
    if not os.access(nearest, os.W_OK | os.X_OK):
        raise UsageError(f"{key}: {nearest} is read-only; name another folder with {flag_name(key)}")


def in_use(path: Path) -> UsageError:
    return UsageError(f"{path} is in use by another run; wait for it to end or choose another --save")


def _check_names(manifest: Manifest, names: Collection[str]) -> None:
    for name in filter(manifest.is_foreign, names):
        raise in_the_way(manifest.folder / name)
    directories = {CHECKPOINTS, SAMPLES, PREVIEWS, TENSORBOARD, *(str(Path(name).parent) for name in names)}
    for directory in directories:
        if os.path.lexists(manifest.folder / directory):
            check_writable(manifest.folder / directory, "save")
