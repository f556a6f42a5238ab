"""The one schema behind flags, YAML files and `train`."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Self

from pydantic import Field, PrivateAttr, field_validator, model_validator

from relax_backends import BackendConfig, ModelConfig
from relax_rollout import DataConfig, TaskConfig
from runkit import CheckpointChoice, RunOptions, WandbConfig, home_expanded
from runkit.sweep import SweepConfig


class RunConfig(RunOptions):
    """The run"""

    folder_prefix = "llm"

    num_rollout: int | None = Field(None, gt=0)
    """Steps to train. A step samples --rollout-batch-size prompts and trains on them."""
    num_epoch: int | None = Field(None, gt=0)
    """Passes over the data, in place of --num-rollout. With neither: one."""
    fine_tune: Path | None = None
    """A run folder, or one of its checkpoints, whose weights start a new run. Its model and chat template are the
    defaults, and the reference model and the critic start from those weights too."""
    fine_tune_checkpoint: CheckpointChoice = "last"
    """The checkpoint that --fine-tune takes: last, best or a step. Without --save-hf, --checkpoint does the same."""
    overwrite: bool = False
    """Replace what --save and --save-hf already hold."""
    save_interval: int = Field(10, gt=0)
    """Steps between checkpoints. The last step and each best evaluation are saved too."""
    keep_checkpoints: int | None = Field(3, gt=0)
    """Keep only this many of the newest checkpoints, and the best. none: keep all."""
    save_hf: Path | None = None
    """A folder for the trained model, in the Hugging Face format. A sweep makes one inside it for each run."""
    checkpoint: CheckpointChoice = "last"
    """The checkpoint for --save-hf and --eval-only: last, best (by its evaluation) or a step.
    Without those, the checkpoint of --load from which a run branches into a new --save folder."""
    allow_data_change: bool = False
    """Let --load go on with other prompts, labels, chat template or seed. Rows that have not had their turn in this
    epoch come first."""
    eval_only: bool = False
    """Evaluate --hf-checkpoint, or a checkpoint of --load, and do not train."""
    export_only: bool = False
    """Write a checkpoint of --load to --save-hf, and do not train."""

    @property
    def branches(self) -> bool:
        """Whether `checkpoint` says where training goes on from."""
        has_new_folder = self.load and self.save and self.load.resolve() != self.save.resolve()
        return bool(self.trains and has_new_folder and not self.save_hf and self.checkpoint != "last")

    @field_validator("save_hf", "fine_tune")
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
        if self.trains and self.checkpoint != "last" and not (self.save_hf or self.branches):
            raise ValueError(
                "checkpoint: a run resumes from the last one. To branch from another, give --load RUN and --save NEW."
            )
        if self.allow_data_change and not (self.trains and self.load):
            raise ValueError("allow_data_change is for a run that trains on with --load.")
        return self


@dataclass(frozen=True)
class _Inherited:
    """Left out of comparisons, so that configs with the same values are equal wherever those came from."""

    names: frozenset[str] = field(default=frozenset(), compare=False)


class TrainConfig(RunConfig, SweepConfig, TaskConfig, BackendConfig, ModelConfig, DataConfig, WandbConfig):
    """Every setting of a run. The order of the bases is that of --help."""

    jobs: int | None = Field(None, ge=1, le=4096)
    """Runs at a time. Unset: one for each GPU, and one on the CPU, with --resource or with SGLang."""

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
