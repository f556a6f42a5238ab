"""`checkpoints/step-N`: directories that are written atomically."""

import logging
import os.path
import shutil
from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import contextmanager
from functools import cached_property
from pathlib import Path
from typing import Annotated, Any

from pydantic import AfterValidator, Field

from runkit.atomic import share_like, sync
from runkit.checkpoint_record import STATE, CheckpointRecord, DamagedError
from runkit.errors import UsageError
from runkit.manifest import Manifest, in_the_way
from runkit.ownership import CHECKPOINT_NAME, CHECKPOINTS, CONFIG, manifest_of
from runkit.saved_run import read_metrics

logger = logging.getLogger(__name__)

_PARTIAL = ".partial-"
_REPLACED = ".replaced-"


def _checked_choice(which: str) -> str:
    if which.isdecimal():
        return str(int(which))
    if which not in ("last", "best"):
        raise ValueError("should be last, best or a step's number")
    return which


CheckpointChoice = Annotated[str, Field(coerce_numbers_to_str=True), AfterValidator(_checked_choice)]


def split_checkpoint(path: Path) -> tuple[Path, int | None]:
    """The run and the step of `RUN/checkpoints/step-N`. Any other path is a run, with no step."""
    match = CHECKPOINT_NAME.fullmatch(path.name) if path.parent.name == CHECKPOINTS else None
    return (path.parent.parent, int(match[1])) if match else (path, None)


class Checkpoints:
    """A run folder's checkpoints. Anyone may read; only the holder of the folder's lock may write or prune."""

    def __init__(self, run_folder_path: str | Path, manifest: Manifest | None = None) -> None:
        self.root = Path(run_folder_path) / CHECKPOINTS
        if manifest:
            self._manifest = manifest

    @cached_property
    def _manifest(self) -> Manifest:
        return manifest_of(self.root.parent)

    @contextmanager
    def writing(self, step: int, state: Mapping[str, Any], copied: CheckpointRecord | None = None) -> Iterator[Path]:
        """A directory to fill. On a clean exit it becomes the step's checkpoint, replacing any earlier one.

        A caller that copies a `state.json` in gives its record as `copied`.
        """
        self.clean_up()
        final, partial = self._directory(step), self._directory(step, _PARTIAL)
        if os.path.lexists(final) and not self._is_ours(step):
            raise in_the_way(final)
        partial.mkdir(parents=True)
        try:
            yield partial
            record = copied or CheckpointRecord.write(partial, step, state)
            share_like(partial, (partial / name for name in record.files))
            for path in (*partial.rglob("*"), partial):
                sync(path)
            self._manifest.record(wrote=[f"{self._name(step)}/{name}" for name in (STATE, *record.files)])
            if os.path.lexists(final):
                final.rename(self._directory(step, _REPLACED))
            partial.rename(final)
            sync(self.root)
            sync(self.root.parent)
            self._manifest.record(saved=True)
        finally:
            self.clean_up()

    def copy_in(self, source: Path) -> None:
        """Copy another run's checkpoint, which `read` has verified. It keeps its format and its checksums."""
        record = CheckpointRecord.read(source)
        with self.writing(record.step, record.state, copied=record) as directory:
            for name in (STATE, *record.files):
                (directory / name).parent.mkdir(parents=True, exist_ok=True)
                shutil.copyfile(source / name, directory / name)

    def steps(self) -> list[int]:
        """The saved steps. A checkpoint that the user copied in counts too, but is never pruned."""
        return [
            step
            for step in sorted({*self._listed(), *self._listed(_REPLACED)})
            if self._found(step).is_dir() and (self._is_ours(step) or self._is_readable(step))
        ]

    def bytes_held(self) -> int:
        """The size of the run's own checkpoints, without those that link to another disk."""
        local = (step for step in self.steps() if not self._directory(step).is_symlink())
        files = (self.root.parent / name for step in local for name in self._manifest.within(self._name(step)))
        return sum(file.lstat().st_size for file in files if file.is_file())

    def choose(self, which: str, best: Callable[[Path, list[int]], int | None]) -> int:
        """The step that a `CheckpointChoice` names. `best` picks among the run's steps, if any was evaluated."""
        run = self.root.parent
        if which == "last":
            self.check_none_lost()
        else:
            wanted = best(run, self._listed()) if which == "best" else int(which)
            self.check_none_lost(needed=lambda step: step == wanted)
        if not (steps := self.steps()):
            raise UsageError(f"{run} has no checkpoint yet.")
        step = steps[-1] if which == "last" else best(run, steps) if which == "best" else int(which)
        if step is None:
            raise UsageError(f"No checkpoint of {run} was evaluated, so none is the best.")
        if which == "best":
            overall = best(run, [row["step"] for row in read_metrics(run) if row["step"] or 0 in steps])
            if overall != step:
                logger.warning("Step %s scored best, but its checkpoint is gone. Step %d is next.", overall, step)
        return step

    def read(self, step: int) -> tuple[Path, dict[str, Any]]:
        """A checkpoint's directory and the state saved with it, once all its files match their checksums."""
        if not (directory := self._found(step)).is_dir():
            available = ", ".join(map(str, self.steps())) or "none"
            raise UsageError(f"{self.root} has no checkpoint for step {step}; available: {available}")
        try:
            record = CheckpointRecord.read(directory)
            if record.step != step:
                raise DamagedError(f"{directory / STATE} is damaged or misplaced, as it is of step {record.step}")
            record.verify(directory)
        except DamagedError as error:
            raise DamagedError(f"{error}{self.recovery_hint(step)}") from None
        return directory, record.state

    def check_none_lost(self, *, needed: Callable[[int], bool] | None = None) -> None:
        """Refuse a run whose checkpoints are gone, or where a `needed` one (by default the last) is a broken link."""
        run, steps = self.root.parent, self.steps()
        needed = needed or (lambda step: step > max(steps, default=-1))
        for link in (self.root, *map(self._directory, filter(needed, self._listed()))):
            if link.is_symlink() and not link.exists():
                raise UsageError(f"{link} links to {link.readlink()}, which is not there. Mount it, or mend the link")
        if self._manifest.saved and not steps:
            raise UsageError(
                f"{self.root} has lost the run's checkpoints. Put them back, or start again from step 0 with "
                f"--config {run / CONFIG} --save {run} --overwrite"
            )

    def check_room(self, after: int | None, last: int | None = None) -> None:
        """Refuse files in the way of the checkpoints from `after` (None for a new run) to `last`."""
        for step in self._listed():
            directory = self._directory(step)
            may_be_written = (after is None or step > after) and (last is None or step <= last)
            if not self._is_ours(step):
                if may_be_written or (after is None and self._is_readable(step)):
                    raise in_the_way(directory)
            elif after is None and may_be_written and (others := self._foreign_files(step, directory)):
                raise UsageError(f"{others[0]} was not written by the run, whose checkpoint would go. Move it away")

    def prune(self, keep: int, protect: Collection[int] = ()) -> None:
        """Delete all but the newest `keep` checkpoints and those in `protect`. A link's target is kept."""
        self.clean_up()
        for step in self.steps()[::-1][keep:] if keep else self._listed():
            if step not in protect and self._is_ours(step):
                self._remove(step)

    def clean_up(self) -> None:
        """Complete or undo a write or prune that was killed or failed."""
        for step in self._listed(_REPLACED):
            final, replaced = self._directory(step), self._directory(step, _REPLACED)
            if not os.path.lexists(final):  # Its replacement never arrived.
                replaced.rename(final)
                continue
            for file in self._foreign_files(step, replaced):
                (target := final / file.relative_to(replaced)).parent.mkdir(parents=True, exist_ok=True)
                file.rename(target)
            _delete(replaced)
        for step in self._listed(_PARTIAL):
            _delete(self._directory(step, _PARTIAL))

    def recovery_hint(self, damaged: int) -> str:
        """A sentence to append to an error about this step, which says how to resume from an earlier one."""
        earlier = [step for step in self.steps() if step < damaged]
        return f". To go on from step {earlier[-1]}, move {self._directory(damaged)} away" if earlier else ""

    def _remove(self, step: int) -> None:
        directory, names = self._directory(step), self._manifest.within(self._name(step))
        if directory.is_symlink():
            logger.info("Step %d is dropped from the run. Its files stay in %s.", step, directory.readlink())
        if others := self._foreign_files(step, directory):
            # Without its state.json it is no longer a checkpoint, so that goes first. Links are not followed.
            self._manifest.remove([f"{self._name(step)}/{STATE}"])
            self._manifest.remove(n for n in names if not any(map((self.root.parent / n).is_relative_to, others)))
        else:
            _delete(directory.rename(self._directory(step, _PARTIAL)))
        self._manifest.record(removed=names)

    def _foreign_files(self, step: int, directory: Path) -> list[Path]:
        if directory.is_symlink():
            return []
        files = (path for path in sorted(directory.rglob("*")) if path.is_symlink() or not path.is_dir())
        names = self._manifest.names
        return [file for file in files if f"{self._name(step)}/{file.relative_to(directory).as_posix()}" not in names]

    def _listed(self, prefix: str = "") -> list[int]:
        names = (path.name for path in self.root.iterdir()) if self.root.is_dir() else ()
        matches = (CHECKPOINT_NAME.fullmatch(name.removeprefix(prefix)) for name in names if name.startswith(prefix))
        return sorted(int(match[1]) for match in matches if match)

    def _is_ours(self, step: int) -> bool:
        return f"{self._name(step)}/{STATE}" in self._manifest.names

    def _is_readable(self, step: int) -> bool:
        try:
            CheckpointRecord.read(self._found(step))
        except DamagedError:
            return False
        return True

    def _found(self, step: int) -> Path:
        """A kill may have come between setting a checkpoint aside and putting its replacement there."""
        final = self._directory(step)
        return final if os.path.lexists(final) else self._directory(step, _REPLACED)

    def _name(self, step: int) -> str:
        return f"{CHECKPOINTS}/{self._directory(step).name}"

    def _directory(self, step: int, prefix: str = "") -> Path:
        return self.root / f"{prefix}step-{step:06d}"


def _delete(directory: Path) -> None:
    if directory.is_symlink():
        directory.unlink()
    else:
        shutil.rmtree(directory)
