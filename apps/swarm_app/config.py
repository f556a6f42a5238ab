"""The one schema behind flags, YAML files and `train`."""

from pathlib import Path
from typing import Literal, Self

from pydantic import (
    BaseModel,
    ConfigDict,
    Field,
    JsonValue,
    NonNegativeInt,
    PositiveInt,
    field_validator,
    model_validator,
)

from gsp_agents import ActorConfig
from runkit import CheckpointChoice, Destination, home_expanded
from swarm_sim import TransportConfig

BUILTIN = "builtin"
_DEFAULT_EPISODES = 500
_STRICT = ConfigDict(frozen=True, extra="forbid", use_attribute_docstrings=True, allow_inf_nan=False, defer_build=True)


class TaskConfig(BaseModel):
    """The task"""

    model_config = _STRICT

    simulator: str = Field(BUILTIN, min_length=1)
    """builtin, or a Gymnasium id such as CartPole-v1 or my_module:MyTask-v0."""
    simulator_arguments: dict[str, JsonValue] = {}
    """Keywords for gymnasium.make."""
    hidden_observations: tuple[NonNegativeInt, ...] = ()
    """Entries of a Gymnasium task's observation that the actor does not see."""
    num_worlds: int = Field(1, ge=1, le=65_536)
    """Copies of the task that train side by side."""


class RunConfig(BaseModel):
    """The run"""

    model_config = _STRICT

    num_steps: PositiveInt | None = None
    """Steps to train, summed over worlds. A step is one decision by every robot of one world."""
    num_episodes: PositiveInt | None = None
    """Episodes to train, summed over worlds, in place of --num-steps. With neither: 500."""
    log_interval: PositiveInt = 5000
    """Steps between rows of metrics."""
    eval_interval: PositiveInt = 50_000
    """Steps between evaluations. Each is followed by a checkpoint."""
    eval_episodes: int = Field(100, ge=1, le=10_000)
    """Held-out starts in an evaluation."""
    eval_seed: int = Field(0, ge=0, lt=2**32)
    """Chooses the held-out starts. No value of --seed trains on them."""
    save: Path | None = None
    """The run folder. Unset: the one given to --load, or a new one under runs/."""
    load: Path | None = None
    """A run folder to resume from its last checkpoint, with its settings."""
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
    dry_run: bool = False
    """Check the settings, print the plan and stop."""

    @property
    def trains(self) -> bool:
        return not (self.eval_only or self.export_only)

    @property
    def length(self) -> tuple[int, str]:
        """How long to train, and in which unit."""
        return (self.num_steps, "step") if self.num_steps else (self.num_episodes or _DEFAULT_EPISODES, "episode")

    @property
    def destination(self) -> Destination:
        return Destination("swarm", self.save, self.load, self.overwrite)

    @field_validator("save", "load", "export_onnx")
    @classmethod
    def _expand_home(cls, path: Path | None) -> Path | None:
        return path and home_expanded(path)

    @model_validator(mode="after")
    def _check_actions(self) -> Self:
        if self.num_steps and self.num_episodes:
            raise ValueError("num_steps and num_episodes both give the run's length. Set one of them.")
        if self.export_only and (self.eval_only or not (self.load and self.export_onnx)):
            raise ValueError("export_only needs --load RUN and --export-onnx FOLDER, and excludes --eval-only.")
        if self.baseline and (not self.eval_only or self.export_onnx):
            raise ValueError("baseline needs --eval-only, and has nothing to export.")
        if self.eval_only and not (self.load or self.baseline):
            raise ValueError("eval_only needs something to evaluate: --load RUN or --baseline.")
        if self.trains and self.checkpoint != "last" and not (self.export_onnx and self.checkpoint == "best"):
            raise ValueError("checkpoint: training resumes from the last one, and can export the last or the best.")
        return self


class SwarmConfig(TaskConfig, RunConfig, TransportConfig, ActorConfig):
    """Every setting of a run."""

    model_config = _STRICT

    @model_validator(mode="after")
    def _check_task(self) -> Self:
        builtin = self.simulator == BUILTIN
        foreign = ("simulator_arguments", "hidden_observations") if builtin else TransportConfig.model_fields
        for key in foreign:
            if getattr(self, key) != type(self).model_fields[key].default:
                raise ValueError(f"{key} has no meaning for the simulator {self.simulator}.")
        if self.baseline == "scripted" and not builtin:
            raise ValueError("baseline: only the built-in simulator has a scripted policy.")
        return self
