"""Reading what a run has saved."""

from dataclasses import asdict, dataclass
from pathlib import Path
from statistics import fmean
from typing import Any, Self

from relax_backends.model.spec import ModelSpec
from relax_backends.trainer.checkpoint import Checkpoint as TrainerFiles
from relax_core import InputError
from relax_core.controller import RunState
from relax_core.ledger import Ledger
from runkit import Checkpoints, read_metrics

Identity = dict[str, str | None]

_WHAT_CHANGED = {
    "model": "another model than --hf-checkpoint names",
    "data": "other prompts, labels, chat template, shuffling or seed than are given now",
}


@dataclass(frozen=True)
class Checkpoint:
    run: Path
    directory: Path
    state: RunState
    identity: Identity

    @classmethod
    def read(cls, run: Path, which: str = "last") -> Self:
        """`which` is last, best or a step."""
        checkpoints = Checkpoints(run)
        step = checkpoints.choose(which, best_step)
        directory, saved = checkpoints.read(step)
        return cls(run, directory, RunState(step, Ledger(**saved["ledger"])), saved["identity"])

    def require(self, identity: Identity, model: ModelSpec) -> None:
        for part, fingerprint in identity.items():
            if fingerprint is not None and self.identity[part] != fingerprint:
                raise InputError(
                    f"{self.run} was trained with {_WHAT_CHANGED[part]}, so its checkpoints do not fit. "
                    f"For a new run from its weights, first export them: --load {self.run} --export-only --save-hf OUT"
                )
        TrainerFiles(self.directory).check_settings(model)


def stored_state(state: RunState, identity: Identity) -> dict[str, Any]:
    return {"ledger": asdict(state.ledger), "identity": identity}


def eval_rewards(row: dict[str, Any]) -> dict[str, float]:
    """A metrics row's `eval/NAME` figures. Each has a length beside it, which its other figures do not."""
    return {key: value for key, value in row.items() if f"{key}/response_length" in row}


def best_step(run: Path, among: list[int]) -> int | None:
    """The earliest of these steps with the highest mean evaluation reward."""
    rows = [row for row in read_metrics(run) if row["step"] in among and eval_rewards(row)]
    return max(rows, key=lambda row: fmean(eval_rewards(row).values()))["step"] if rows else None
