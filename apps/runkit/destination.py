"""What `--save`, `--load` and `--overwrite` mean together, and whether the folder that they name can be used."""

import logging
import os
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from itertools import count
from pathlib import Path
from time import strftime
from typing import Any

from pydantic import BaseModel

from runkit.checkpoints import Checkpoints
from runkit.config_file import read_config
from runkit.errors import UsageError
from runkit.manifest import MANIFEST, Manifest, in_the_way
from runkit.ownership import (
    CHECKPOINTS,
    CONFIG,
    EVALUATIONS,
    LOCK,
    METRICS,
    PLAN,
    PREVIEWS,
    REPORT,
    SAMPLES,
    STAGING,
    TENSORBOARD,
    check_is_run,
    is_run,
    manifest_of,
    sample_name,
    sample_steps,
)
from runkit.run_folder import RunFolder, check_unlocked
from runkit.saved_run import read_metrics
from runkit.schema import flag_name, spell
from runkit.secrets import masked, redacted, variables_in

logger = logging.getLogger(__name__)

# A folder with only these counts as empty. W&B makes its folder even if it fails, and format 1 left the last one.
_IGNORED_NAMES = {LOCK, STAGING, "wandb", ".runkit-starting"}


@dataclass(frozen=True)
class Destination:
    """The run folder that an invocation writes to. A new one is named `runs/PREFIX-TIME` unless `save` names it."""

    prefix: str
    save: Path | None
    load: Path | None
    overwrite: bool

    @property
    def loads_a_run(self) -> bool:
        """False for `--load DIR --save DIR` until DIR holds a run."""
        return self.load is not None and is_run(self.load)

    @property
    def resumes_in_place(self) -> bool:
        if self.load is None or not self.loads_a_run:
            return False
        return self.save is None or self.save.resolve() == self.load.resolve()

    @property
    def path(self) -> Path:
        """The run folder, or the folder in which a new one will be made."""
        return self.save or self.load or Path("runs")

    def has_checkpoint(self) -> bool:
        """Whether there is one to resume from. A run that never saved restarts; one that lost them is refused."""
        if self.load is None or not self.loads_a_run:
            return False
        checkpoints = Checkpoints(self.load)
        checkpoints.check_none_lost()
        return bool(checkpoints.steps())

    def check(self, *, trains: bool) -> None:
        """Refuse a folder that cannot be used. It writes nothing, so --dry-run can call it too."""
        if self.save and not self.resumes_in_place:
            self._check_available(self.save)
            if self.load and self.loads_a_run:
                read_metrics(self.load)
                if self.overwrite and self.load.resolve().is_relative_to(self.save.resolve()):
                    raise UsageError(f"save: --overwrite would clear {self.save}, which holds the run to --load")
        elif not trains:
            return
        elif self.load:
            check_is_run(self.load)
            check_writable(self.load, "save")
            Checkpoints(self.load).check_none_lost()
            _check_names(manifest_of(self.load), (PLAN, METRICS, REPORT))
            read_metrics(self.load)  # It refuses a damaged file.
        else:
            check_writable(self.path, "save")
        if self.save or self.load:
            check_unlocked(self.path)

    def check_room(
        self, start: int | None, last: int | None = None, *, samples: bool = False, names: Collection[str] = ()
    ) -> None:
        """Refuse a user's file where the run will write: in `names`, or for the steps from checkpoint `start` on."""
        if self.save or self.load:
            after, manifest = start if self.resumes_in_place else None, manifest_of(self.path)
            steps = (step for step in sample_steps(self.path) if samples and (after or 0) < step <= (last or step))
            evaluated = sample_steps(self.path, EVALUATIONS) if samples else ()
            due = (step for step in evaluated if (after or 0) <= step <= (last or step))
            _check_names(manifest, [*names, *map(sample_name, steps), *(sample_name(s, EVALUATIONS) for s in due)])
            Checkpoints(self.path, manifest).check_room(after, last)

    def hold(self, start: int | None = None) -> RunFolder:
        """Lock the folder, and change nothing in it yet. `start` is the step that the run resumes from."""
        folder = RunFolder(self.path if self.save or self.load else self._unused_folder())
        try:
            # Another process may have used the folder since it was checked.
            if not self.resumes_in_place:
                self._check_available(folder.path)
            elif max(folder.checkpoints.steps(), default=None) != start:
                raise UsageError(f"{folder.path} was changed by another run just now. Try again")
        except BaseException:
            folder.close()
            raise
        return folder

    def begin(self, folder: RunFolder, start: int | None = None, carried: Collection[Path] = ()) -> None:
        """Make the first change to a locked folder. Call it only once every check has passed.

        A run that resumes in another folder copies its metrics and the `carried` checkpoints there.
        """
        if self.resumes_in_place:
            if (last := max((row["step"] for row in read_metrics(folder.path)), default=0)) > (start or 0):
                logger.info("Steps %d to %d have no checkpoint, and are trained again.", (start or 0) + 1, last)
            folder.resume()
            folder.rewind(start)
            return
        folder.start()
        if self.load and start is not None:
            folder.begin_from(self.load, start, sorted(carried))

    def store_config(self, folder: RunFolder, config: BaseModel, derived: Collection[str] = ()) -> None:
        """Write config.yaml, and log the settings that a resumed run changes."""
        values = config.model_dump(mode="json")
        if self.resumes_in_place:
            before = masked(read_config(folder.path / CONFIG).values)
            for key, value in masked(values).items():
                # The migration of format 1 turns some unset names into "", which is not a change.
                if before.get(key, value) != value and (before[key], value) != (None, ""):
                    logger.info("From here on %s is %s, not %s.", key, spell(value), spell(before[key]))
        if names := variables_in(redacted(values)):
            logger.info("Secrets are not stored. A resume reads them from %s.", ", ".join(names))
        folder.write_config(config, derived)

    def _check_available(self, path: Path) -> None:
        """Refuse a folder in which a new run cannot start."""
        check_writable(path, "save")
        if not path.exists():
            return
        manifest = manifest_of(path)
        if not self.overwrite and (manifest.started or is_run(path)):
            resume = f"resume it with --load {path}, " if (path / CONFIG).is_file() else ""
            raise UsageError(
                f"{path} already holds a run; {resume}replace it with --overwrite, or choose another --save"
            )
        _check_names(manifest, (CONFIG, PLAN, METRICS, REPORT))
        names = {entry.name for entry in path.iterdir()} - _IGNORED_NAMES
        # A manifest means that an interrupted start has already claimed this folder.
        if names and not self.overwrite and MANIFEST not in names:
            raise UsageError(
                f"{path} holds other files, such as {min(names)}, and no run to --load; "
                "use it anyway with --overwrite, which leaves them alone, or choose another --save"
            )

    def _unused_folder(self) -> Path:
        name = strftime(f"{self.prefix}-%Y%m%d-%H%M%S")
        candidates = (Path("runs", f"{name}-{number}" if number > 1 else name) for number in count(1))
        return next(path for path in candidates if not path.exists())


def resumed_config(stated: Mapping[str, Any]) -> Path | None:
    """The config file of the run that these unchecked settings load, if they load one."""
    if not stated.get("load"):
        return None
    folder = home_expanded(str(stated["load"]))
    # One command with --load DIR --save DIR both starts a run and resumes it, as job schedulers need.
    saves_there = stated.get("save") and home_expanded(str(stated["save"])).resolve() == folder.resolve()
    if saves_there and not is_run(folder):
        return None
    check_is_run(folder)
    return folder / CONFIG


def home_expanded(path: str | Path) -> Path:
    """Expand `~` in a path that no shell has seen. Path.expanduser would raise on `~no-such-user`."""
    return Path(os.path.expanduser(path))  # noqa: PTH111


def check_writable(folder: Path, key: str) -> None:
    """Refuse a folder that could not be made or written to. `key` is the setting that names another."""
    nearest = next(place for place in (folder, *folder.absolute().parents) if os.path.lexists(place))
    if not nearest.exists():
        raise UsageError(f"{key}: {nearest} links to {nearest.readlink()}, which is not there")
    if not nearest.is_dir():
        raise UsageError(f"{key}: {folder} cannot be a folder, as a file is in the way; choose another")
    if not os.access(nearest, os.W_OK | os.X_OK):
        raise UsageError(f"{key}: {nearest} is read-only; name another folder with {flag_name(key)}")


def _check_names(manifest: Manifest, names: Collection[str]) -> None:
    for name in filter(manifest.is_foreign, names):
        raise in_the_way(manifest.folder / name)
    directories = {
        CHECKPOINTS,
        SAMPLES,
        EVALUATIONS,
        PREVIEWS,
        TENSORBOARD,
        *(str(Path(name).parent) for name in names),
    }
    for directory in directories:
        if os.path.lexists(manifest.folder / directory):
            check_writable(manifest.folder / directory, "save")
