"""The settings of a run: its length, its folder, its evaluations and what this invocation does."""

from pathlib import Path
from typing import Literal, Self

from pydantic import BaseModel, ConfigDict, Field, PositiveInt, field_validator, model_validator

from runkit import CheckpointChoice, RunOptions, home_expanded

_DEFAULT_EPISODES = 500


class RayConfig(BaseModel):
    """Sweeps"""

    model_config = ConfigDict(frozen=True, extra="forbid", use_attribute_docstrings=True)

    ray_address: str | None = None
    """Run them as tasks on this Ray cluster: the head node's HOST:PORT, or auto."""


class RunConfig(RunOptions):
    """The run"""

    folder_prefix = "swarm"

    num_steps: PositiveInt | None = None
    """Steps to train, summed over worlds. A step is one decision by every robot of one world."""
    num_episodes: PositiveInt | None = None
    """Episodes to train, summed over worlds, in place of --num-steps."""
    log_interval: PositiveInt = 5000
    """Steps between rows of metrics. Unless set, a twentieth of a new run."""
    eval_interval: PositiveInt = 50_000
    """Steps between evaluations. Each is followed by a checkpoint. Unless set, a tenth of a new run."""
    eval_episodes: int | None = Field(None, ge=1, le=10_000)
    """Episodes in an evaluation. Unset: 100, but training in an external simulator is not evaluated."""
    eval_seed: int = Field(0, ge=0, lt=2**32)
    """Chooses the held-out starts. No value of --seed trains on them."""
    eval_ablations: bool = False
    """With --gsp, evaluate twice more: with the prediction zeroed, and with the true value in its place."""
    fine_tune: Path | None = None
    """A run folder whose networks and settings start a new run, without the warm-up and with epsilon at its floor."""
    fine_tune_checkpoint: CheckpointChoice = "last"
    """The checkpoint that --fine-tune takes: last, best or a step."""
    overwrite: bool = False
    """Replace what --save and --export-onnx already hold."""
    keep_checkpoints: PositiveInt = 2
    """Keep this many of the newest checkpoints, and the best."""
    checkpoint: CheckpointChoice = "last"
    """The checkpoint for --eval-only and --export-onnx: last, best (by success, then return) or a step."""
    eval_only: bool = False
    """Evaluate a checkpoint of --load, or a --baseline, and do not train."""
    baseline: Literal["scripted", "random"] | None = None
    """With --eval-only, evaluate this in place of a trained policy."""
    export_onnx: Path | None = None
    """A folder for the trained policy and its predictor, as ONNX."""
    export_only: bool = False
    """Write a checkpoint of --load to --export-onnx, and do not train."""
    threads: int = Field(1, ge=1, le=1024)
    """Threads for torch. More than one pays only for wide networks or large batches."""

    @property
    def length(self) -> tuple[int, str]:
        """How long to train, and in which unit."""
        return (self.num_steps, "step") if self.num_steps else (self.num_episodes or _DEFAULT_EPISODES, "episode")

    @field_validator("fine_tune", "export_onnx")
    @classmethod
    def _expand_home(cls, path: Path | None) -> Path | None:
        return path and home_expanded(path)

    @model_validator(mode="after")
    def _check_actions(self) -> Self:
        if self.num_steps and self.num_episodes:
            raise ValueError("num_steps and num_episodes both give the run's length. Set one of them.")
        if self.fine_tune and self.save and self.fine_tune.resolve() == self.save.resolve():
            raise ValueError("fine_tune starts a new run, so --save must name another folder.")
        if self.export_only and (self.eval_only or not (self.load and self.export_onnx)):
            raise ValueError("export_only needs --load RUN and --export-onnx FOLDER, and excludes --eval-only.")
        if self.baseline and (not self.eval_only or self.export_onnx):
            raise ValueError("baseline needs --eval-only, and has nothing to export.")
        if self.eval_only and not (self.load or self.baseline):
            raise ValueError("eval_only needs something to evaluate: --load RUN or --baseline.")
        if self.trains and self.checkpoint != "last" and not (self.export_onnx and self.checkpoint == "best"):
            raise ValueError("checkpoint: training resumes from the last one, and can export the last or the best.")
        return self
