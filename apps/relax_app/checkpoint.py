"""An LLM run's checkpoints, and the `training_run.json` that says which one an export came from."""

import hashlib
import json
import logging
from pathlib import Path
from typing import Any, Self

from pydantic import TypeAdapter

from relax_app.scores import best_step
from relax_backends import Checkpoint as TrainerFiles
from relax_backends import Models, verify_checksums
from relax_core import InputError, Ledger, RunState
from relax_rollout import Data
from runkit import SavedCheckpoint

logger = logging.getLogger(__name__)

ORIGIN = "training_run.json"

Identity = dict[str, str | None]


class Checkpoint(SavedCheckpoint):
    best_step = staticmethod(best_step)

    @classmethod
    def read(cls, run: Path, which: str = "last") -> Self:
        checkpoint = super().read(run, which)
        if not _ledger_balances(checkpoint.saved):
            raise checkpoint.damaged_state()
        if not checkpoint.has_checksums:
            verify_checksums(checkpoint.directory)  # In format 1, only the trainer stored checksums.
        return checkpoint

    @property
    def state(self) -> RunState:
        return RunState(self.step, Ledger(**self.saved["ledger"]))

    @property
    def identity(self) -> Identity:
        return dict(self.saved["identity"])

    def write_origin(self, export: Path) -> None:
        (export / ORIGIN).write_text(json.dumps({"format_version": 1, "run": _run_id(self.run), "step": self.step}))

    def require(self, models: Models, data: Data | None = None) -> None:
        """Refuse models or training data that differ from those it was trained with."""
        is_its_export = exported_step(models.policy.files.folder, self.run) is not None
        models.require_same(self.identity, self.run, is_its_export=is_its_export)
        TrainerFiles(self.directory, models.policy).check_settings(models.policy)
        if not data or not data.train or self.identity["data"] == data.train.fingerprint:
            return
        if not self.has_checksums and (data.converted or data.render.adaptations):
            logger.warning(
                "The release that trained %s left parts of these prompts out, or misread them. From here on they are "
                "whole, so it cannot be checked that the data is otherwise the same.",
                self.run,
            )
        else:
            raise InputError(
                f"{self.run} was trained with other prompts, labels, chat template, shuffling or seed than are given "
                "now. If you mean to go on with these, add --allow-data-change. For a new run from its weights, use "
                f"--fine-tune {self.run} in place of --load."
            )


def exported_step(folder: Path, run: Path) -> int | None:
    """None unless the folder holds an export of this run."""
    try:
        origin = json.loads((folder / ORIGIN).read_bytes())
        return int(origin["step"]) if origin["run"] == _run_id(run) else None
    except (OSError, ValueError, KeyError, TypeError):
        return None


def _run_id(run: Path) -> str:
    """Tells apart folders of the same name, without putting a local path in a model that may be published."""
    return hashlib.sha256(bytes(run.resolve())).hexdigest()[:16]


def _ledger_balances(saved: dict[str, Any]) -> bool:
    """Format 1 has no checksum of the state, so check that the ledger accounts for each prompt exactly once."""
    try:
        ledger = TypeAdapter(Ledger).validate_python(saved["ledger"])
        has_its_keys = saved["ledger"].keys() == vars(ledger).keys() and saved["identity"].keys() >= {"model", "data"}
    except (ValueError, KeyError, AttributeError):
        return False
    waiting = {number for number in ledger.waiting if number < ledger.issued}
    settled = ledger.trained + sum(ledger.filtered.values()) + sum(ledger.failed.values())
    return has_its_keys and ledger.issued == settled + len(waiting)
