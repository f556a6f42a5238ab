"""Reading what a run has saved."""

import logging
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any, Self

from pydantic import TypeAdapter

from relax_app.export_origin import is_export_of
from relax_app.scores import best_step
from relax_backends import Checkpoint as TrainerFiles
from relax_backends import Models, verify_checksums
from relax_core import InputError, Ledger, RunState
from relax_rollout import Data
from runkit import Checkpoints
from runkit.checkpoint_record import STATE, CheckpointRecord

logger = logging.getLogger(__name__)

Identity = dict[str, str | None]


@dataclass(frozen=True)
class Checkpoint:
    run: Path
    directory: Path
    state: RunState
    identity: Identity
    is_of_format_1: bool = False

    @classmethod
    def read(cls, run: Path, which: str = "last") -> Self:
        """`which` is last, best or a step."""
        checkpoints = Checkpoints(run)
        step = checkpoints.choose(which, best_step)
        directory, saved = checkpoints.read(step)
        if not _adds_up(saved):
            raise InputError(f"{directory / STATE} is damaged{checkpoints.way_out(step)}")
        if is_of_format_1 := CheckpointRecord.read(directory).checksums is None:
            verify_checksums(directory)  # The trainer's own are the only ones.
        return cls(run, directory, RunState(step, Ledger(**saved["ledger"])), saved["identity"], is_of_format_1)

    def require(self, models: Models, data: Data | None = None) -> None:
        """Refuse other models or other training data than it was trained with."""
        models.require_same(self.identity, self.run, is_its_export=is_export_of(models.policy.files.folder, self.run))
        TrainerFiles(self.directory).check_settings(models.policy)
        if not data or not data.train or self.identity["data"] == data.train.fingerprint:
            return
        if self.is_of_format_1 and (data.converted or data.render.adaptations):
            logger.warning(
                "The release that trained %s left parts of these prompts out, or misread them. From here on they are "
                "whole, so it cannot be checked that the data is otherwise the same.",
                self.run,
            )
        else:
            raise InputError(
                f"{self.run} was trained with other prompts, labels, chat template, shuffling or seed than are given "
                "now, so its checkpoints do not fit. For a new run from its weights, first export them: "
                f"--load {self.run} --export-only --save-hf OUT"
            )


def _adds_up(saved: dict[str, Any]) -> bool:
    """A state of format 1 has no checksum, but it accounts for each prompt exactly once."""
    try:
        ledger = TypeAdapter(Ledger).validate_python(saved["ledger"])
        has_its_keys = saved["ledger"].keys() == vars(ledger).keys() and saved["identity"].keys() >= {"model", "data"}
    except (ValueError, KeyError, AttributeError):
        return False
    waiting = {number for number in ledger.waiting if number < ledger.issued}
    settled = ledger.trained + sum(ledger.filtered.values()) + sum(ledger.failed.values())
    return has_its_keys and ledger.issued == settled + len(waiting)


def stored_state(state: RunState, identity: Identity) -> dict[str, Any]:
    return {"ledger": asdict(state.ledger), "identity": identity}
