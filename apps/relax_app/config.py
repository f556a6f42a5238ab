"""The one schema behind flags, YAML files and `train`."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Self

from pydantic import ConfigDict, Field, PrivateAttr, field_validator, model_validator

from relax_backends import BackendConfig, ModelConfig
from relax_core import Settings
from relax_rollout import DataConfig, TaskConfig
from runkit import CheckpointChoice, Destination, WandbConfig, home_expanded


class RunConfig(Settings):
    """The run"""

    model_config = ConfigDict(defer_build=True)  # --help needs the fields, but no validator.

    num_rollout: int | None = Field(None, gt=0)
    """Steps to train. A step samples --rollout-batch-size prompts and trains on them."""
    num_epoch: int | None = Field(None, gt=0)
    """Passes over the data, in place of --num-rollout. With neither: one."""
    save: Path | None = None
    """The run folder. Unset: the one given to --load, or a new one under runs/."""
    load: Path | None = None
    """A run folder to resume from its last checkpoint, with its settings."""
    overwrite: bool = False
    """Replace what --save and --save-hf already hold."""
    save_interval: int = Field(10, gt=0)
    """Steps between checkpoints. The last step and each best evaluation are saved too."""
    keep_checkpoints: int | None = Field(3, gt=0)
    """Keep only this many of the newest checkpoints, and the best. none: keep all."""
    save_hf: Path | None = None
    """A folder for the trained model, in the Hugging Face format."""
    checkpoint: CheckpointChoice = "last"
    """The checkpoint for --save-hf and --eval-only: last, best (by mean evaluation reward) or a step."""
    eval_only: bool = False
    """Evaluate --hf-checkpoint, or a checkpoint of --load, and do not train."""
    export_only: bool = False
    """Write a checkpoint of --load to --save-hf, and do not train."""
    dry_run: bool = False
    """Check the settings and data, print the plan and stop."""

    @property
    def trains(self) -> bool:
        return not (self.eval_only or self.export_only)

    @property
    def destination(self) -> Destination:
        return Destination("llm", self.save, self.load, self.overwrite)

    @field_validator("save", "load", "save_hf")
    @classmethod
    def _expand_home(cls, path: Path | None) -> Path | None:
        return path and home_expanded(path)

    @model_validator(mode="after")
    def _check_run(self) -> Self:
        if self.num_rollout and self.num_epoch:
            raise ValueError("num_rollout and num_epoch both give the run's length. Set one of them.")
        if self.export_only and (self.eval_only or not (self.load and self.save_hf)):
            raise ValueError("export_only needs --load RUN and --save-hf FOLDER, and excludes --eval-only.")
        if not self.trains and not self.load and (self.save_hf or self.checkpoint != "last"):
            raise ValueError("Without training there is no checkpoint to choose or export. Add --load RUN.")
        if self.trains and self.checkpoint != "last" and not self.save_hf:
            raise ValueError("checkpoint is for --save-hf and --eval-only. Training always resumes from the last one.")
        return self


@dataclass(frozen=True)
class _Inherited:
    """Configs with the same values are equal, wherever those came from."""

    names: frozenset[str] = field(default=frozenset(), compare=False)


class TrainConfig(RunConfig, TaskConfig, BackendConfig, ModelConfig, DataConfig, WandbConfig):
    """Every setting of a run. The order of the bases is that of --help."""

    fills_implied_defaults = False
    _inherited: _Inherited = PrivateAttr(default_factory=_Inherited)

    @property
    def chosen_for_this_run(self) -> set[str]:
        """The settings that must take effect. Those from a stored run or another trainer's script need not."""
        return self.model_fields_set - self._inherited.names

    def inheriting(self, names: set[str]) -> Self:
        copy = self.model_copy()
        copy._inherited = _Inherited(frozenset(names))
        return copy

    @model_validator(mode="after")
    def _check_evaluation(self) -> Self:
        if not self.eval_prompt_data and (self.eval_only or self.checkpoint == "best"):
            raise ValueError("eval_only and checkpoint 'best' need an evaluation set: --eval-prompt-data NAME PATH.")
        return self
