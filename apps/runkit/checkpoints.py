"""`checkpoints/step-N`: directories that appear whole or not at all."""

import json
import re
import shutil
from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Annotated, Any

from pydantic import AfterValidator, Field

from runkit.atomic import share_like, sync
from runkit.errors import UsageError

CHECKPOINTS = "checkpoints"
FORMAT_VERSION = 1
_STATE = "state.json"


def _checked_choice(which: str) -> str:
    if which.isdecimal():
        return str(int(which))
    if which not in ("last", "best"):
        raise ValueError("should be last, best or a step's number")
    return which


CheckpointChoice = Annotated[str, Field(coerce_numbers_to_str=True), AfterValidator(_checked_choice)]


class Checkpoints:
    """A run folder's checkpoints. Anyone may read; only the holder of the folder's lock may write or prune."""

    def __init__(self, run_folder_path: str | Path) -> None:
        self._root = Path(run_folder_path) / CHECKPOINTS

    @contextmanager
    def writing(self, step: int, state: Mapping[str, Any]) -> Iterator[Path]:
        """Yield a directory to fill. On a clean exit it becomes the step's checkpoint, replacing any earlier one."""
        self.clean_up()
        final, partial = self._directory(step), self._directory(step, ".partial-")
        partial.mkdir(parents=True)
        try:
            yield partial
            files = sorted(path for path in partial.rglob("*") if path.is_file())
            share_like(partial, files)
            sizes = {file.relative_to(partial).as_posix(): file.stat().st_size for file in files}
            record = {"format_version": FORMAT_VERSION, "step": step, "state": dict(state), "files": sizes}
            with (partial / _STATE).open("x", encoding="utf-8") as file:
                json.dump(record, file)
            for path in (*partial.rglob("*"), partial):
                sync(path)
            if final.exists():
                final.rename(self._directory(step, ".replaced-"))
            partial.rename(final)
            sync(self._root)
            sync(self._root.parent)
        finally:
            self.clean_up()

    def steps(self) -> list[int]:
        matches = (re.fullmatch("step-([0-9]+)", path.name) for path in self._root.glob("step-*"))
        return sorted({int(match[1]) for match in matches if match and self._directory(int(match[1])).is_dir()})

    @property
    def root(self) -> Path:
        return self._root

    def bytes_held(self) -> int:
        files = (file for step in self.steps() for file in self._directory(step).rglob("*"))
        return sum(file.stat().st_size for file in files if file.is_file())

    def choose(self, which: str, best: Callable[[Path, list[int]], int | None]) -> int:
        """The step that a `CheckpointChoice` names. `best` picks among the run's steps, if any was evaluated."""
        run = self._root.parent
        if not (steps := self.steps()):
            raise UsageError(f"{run} has no checkpoint yet.")
        step = steps[-1] if which == "last" else best(run, steps) if which == "best" else int(which)
        if step is None:
            raise UsageError(f"No checkpoint of {run} was evaluated, so none is the best.")
        return step

    def read(self, step: int) -> tuple[Path, dict[str, Any]]:
        """A checkpoint's directory and the state saved with it, once its files are found whole."""
        directory = self._directory(step)
        if not directory.is_dir():
            available = ", ".join(map(str, self.steps())) or "none"
            raise UsageError(f"{self._root} has no checkpoint for step {step}; available: {available}")
        try:
            record = json.loads((directory / _STATE).read_text(encoding="utf-8"))
            version = record["format_version"]
            if version <= FORMAT_VERSION:
                state, sizes = record["state"], dict(record["files"])
        except (FileNotFoundError, ValueError, KeyError, TypeError):
            raise UsageError(f"{directory / _STATE} is missing, truncated or damaged{self._way_out(step)}") from None
        if version > FORMAT_VERSION:
            raise UsageError(f"{directory} has format {version}, newer than this release's {FORMAT_VERSION}; upgrade")
        for name, size in sizes.items():
            file = directory / name
            if not file.is_file():
                raise UsageError(f"{file} is missing from the checkpoint{self._way_out(step)}")
            if (found := file.stat().st_size) != size:
                problem = f"{file} is truncated or changed: {found} bytes, but {size} were saved"
                raise UsageError(problem + self._way_out(step))
        return directory, state

    def prune(self, keep: int, protect: Collection[int] = ()) -> None:
        """Delete all but the newest `keep` checkpoints and those in `protect`."""
        if keep < 0:
            raise ValueError(f"keep must be at least 0, got {keep}")
        self.clean_up()
        for step in self.steps()[::-1][keep:]:
            if step not in protect:
                shutil.rmtree(self._directory(step).rename(self._directory(step, ".partial-")))

    def clean_up(self) -> None:
        """Deal with whatever a killed or failed write or prune left behind."""
        for replaced in list(self._root.glob(".replaced-step-*")):
            final = replaced.with_name(replaced.name.removeprefix(".replaced-"))
            if final.exists():
                shutil.rmtree(replaced)
            else:  # Its replacement never arrived.
                replaced.rename(final)
        for partial in list(self._root.glob(".partial-step-*")):
            shutil.rmtree(partial)

    def _way_out(self, damaged: int) -> str:
        earlier = [step for step in self.steps() if step < damaged]
        return f". To go on from step {earlier[-1]}, move {self._directory(damaged)} away" if earlier else ""

    def _directory(self, step: int, prefix: str = "") -> Path:
        return self._root / f"{prefix}step-{step:06d}"
