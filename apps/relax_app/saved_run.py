"""Reading what a run has saved."""

from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any, Self

from relax_app.scores import best_step
from relax_backends.model.spec import ModelSpec
from relax_backends.trainer.checkpoint import Checkpoint as TrainerFiles
from relax_core import InputError
from relax_core.controller import RunState
from relax_core.ledger import Ledger
from runkit import Checkpoints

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
