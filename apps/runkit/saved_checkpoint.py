"""One verified checkpoint, and which one an invocation starts from."""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

from runkit.checkpoint_record import STATE, CheckpointRecord, DamagedError
from runkit.checkpoints import Checkpoints
from runkit.run_options import RunOptions


@dataclass(frozen=True)
class SavedCheckpoint(ABC):
    run: Path
    step: int
    directory: Path
    saved: dict[str, Any]
    """The state that the app saved with it."""

    @staticmethod
    @abstractmethod
    def best_step(run: Path, among: list[int]) -> int | None:
        """The one of these steps with the best evaluation, or None if none was evaluated."""

    @classmethod
    def read(cls, run: Path, which: str = "last") -> Self:
        """`which` is last, best or a step."""
        checkpoints = Checkpoints(run)
        step = checkpoints.choose(which, cls.best_step)
        return cls(run, step, *checkpoints.read(step))

    @classmethod
    def to_load(cls, config: RunOptions) -> Self | None:
        """The checkpoint that this invocation resumes, evaluates or exports."""
        if not config.load or (config.trains and not config.destination.has_checkpoint()):
            return None
        return cls.read(config.load, "last" if config.trains else config.checkpoint)

    @property
    def has_checksums(self) -> bool:
        """False for a checkpoint of format 1."""
        return CheckpointRecord.read(self.directory).checksums is not None

    def damaged_state(self) -> DamagedError:
        """The error to raise if `saved` turns out to be invalid."""
        return DamagedError(f"{self.directory / STATE} is damaged{Checkpoints(self.run).recovery_hint(self.step)}")

    def to_copy(self, config: RunOptions) -> list[Path]:
        """The checkpoints that a run copies if it resumes in a new folder: this one and the best so far.

        The best is also verified if it will be exported, so that damage is found before the training.
        """
        if config.destination.resumes_in_place and config.checkpoint != "best":
            return [self.directory]
        checkpoints = Checkpoints(self.run)
        steps = checkpoints.steps()
        if (best := self.best_step(self.run, [step for step in steps if step <= self.step])) is None:
            return [self.directory]
        if self.step == steps[-1]:
            best = checkpoints.choose("best", self.best_step)  # This also notices one that is lost.
        return [self.directory] if best == self.step else [checkpoints.read(best)[0], self.directory]
