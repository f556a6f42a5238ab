"""The one schema behind flags, YAML files and `train`."""

from collections.abc import Iterable
from pathlib import Path
from typing import Literal, Self

from pydantic import BaseModel, ConfigDict, Field, PositiveInt, PrivateAttr, field_validator, model_validator

from gsp_agents import (
    ActorConfig,
    CoppeliaConfig,
    ExternalConfig,
    ExternalSimulator,
    Simulator,
    TeamSizes,
    listed_sizes,
    simulator_names,
)
from runkit import CheckpointChoice, Layer, RunOptions, UsageError, WandbConfig, home_expanded, resolve
from runkit.sweep import SweepConfig
from swarm_app.task import TaskConfig, foreign_keys, registering_module, simulator_type
from swarm_app.user_code import CustomConfig
from swarm_sim import PUBLISHED_DEGREES, TransportConfig

_DEFAULT_EPISODES = 500
_DEFAULT_EVAL_EPISODES = 100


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
    """Replace what --save, --export-onnx and --export-c already hold."""
    keep_checkpoints: PositiveInt = 2
    """Keep this many of the newest checkpoints, and the best."""
    checkpoint: CheckpointChoice = "last"
    """The checkpoint for --eval-only and for an export: last, best (by success, then return) or a step."""
    eval_only: bool = False
    """Evaluate a checkpoint of --load, or a --baseline, and do not train."""
    baseline: Literal["scripted", "random"] | None = None
    """With --eval-only, evaluate this in place of a trained policy."""
    export_onnx: Path | None = None
    """A folder for the trained policy and its predictor, as ONNX."""
    export_c: Path | None = None
    """A folder for one robot's policy, as a C file and its header."""
    export_c_weights: Literal["float32", "int8"] = "float32"
    """How the C file stores its weights. int8 has a scale for each row, and takes about a third of the flash."""
    export_only: bool = False
    """Write a checkpoint of --load to --export-onnx or --export-c, and do not train."""
    threads: int = Field(1, ge=1, le=1024)
    """Threads for torch. More than one pays only for wide networks or large batches."""

    @property
    def length(self) -> tuple[int, str]:
        """How long to train, and in which unit."""
        return (self.num_steps, "step") if self.num_steps else (self.num_episodes or _DEFAULT_EPISODES, "episode")

    @property
    def exports(self) -> list[str]:
        """The keys that ask for an export."""
        return [key for key in ("export_onnx", "export_c") if getattr(self, key)]

    @field_validator("fine_tune", "export_onnx", "export_c")
    @classmethod
    def _expand_home(cls, path: Path | None) -> Path | None:
        return path and home_expanded(path)

    @model_validator(mode="after")
    def _check_actions(self) -> Self:
        if self.num_steps and self.num_episodes:
            raise ValueError("num_steps and num_episodes both give the run's length. Set one of them.")
        if self.fine_tune and self.save and self.fine_tune.resolve() == self.save.resolve():
            raise ValueError("fine_tune starts a new run, so --save must name another folder.")
        if self.export_only and (self.eval_only or not (self.load and self.exports)):
            raise ValueError("export_only needs --load RUN and --export-onnx or --export-c, and excludes --eval-only.")
        if self.baseline and (not self.eval_only or self.exports):
            raise ValueError("baseline needs --eval-only, and has nothing to export.")
        if self.eval_only and not (self.load or self.baseline):
            raise ValueError("eval_only needs something to evaluate: --load RUN or --baseline.")
        if self.trains and self.checkpoint != "last" and not (self.exports and self.checkpoint == "best"):
            raise ValueError("checkpoint: training resumes from the last one, and can export the last or the best.")
        return self


class SwarmConfig(
    TaskConfig,
    ExternalConfig,
    CoppeliaConfig,
    RunConfig,
    SweepConfig,
    RayConfig,
    TransportConfig,
    ActorConfig,
    CustomConfig,
    WandbConfig,
):
    """Every setting of a run."""

    model_config = ConfigDict(defer_build=True)
    _asked: frozenset[str] = PrivateAttr(frozenset())

    num_robots: TeamSizes = TransportConfig.model_fields["num_robots"].default  # type: ignore[assignment]
    """Robots that grip the payload. With several numbers, the built-in simulator's worlds take these sizes in turn."""

    @property
    def team_sizes(self) -> tuple[int, ...]:
        """From the smallest."""
        return listed_sizes(self.num_robots)

    @property
    def asked(self) -> frozenset[str]:
        """The keys that were chosen for this invocation, as opposed to inherited."""
        return self._asked

    def asked_for(self, keys: Iterable[str]) -> Self:
        config = self.model_copy()
        config._asked = frozenset(keys)
        return config

    @property
    def simulator_type(self) -> type[Simulator]:
        return simulator_type(self.simulator)

    def make_simulator(self) -> Simulator:
        """The simulator with its share of the settings. Its `model_fields_set` are those that were asked for."""
        kind = self.simulator_type
        values = {key: getattr(self, key) for key in kind.model_fields if key in type(self).model_fields}
        return resolve(kind, Layer(values, "", defaults=frozenset(values.keys() - self.asked)))

    @property
    def is_external(self) -> bool:
        return issubclass(self.simulator_type, ExternalSimulator)

    @property
    def episodes_evaluated(self) -> int:
        return self.eval_episodes or (0 if self.is_external and self.trains else _DEFAULT_EVAL_EPISODES)

    def changed(self, keys: Iterable[str]) -> list[str]:
        """Those of `keys` that are not at their defaults."""
        return [key for key in keys if getattr(self, key) != type(self).model_fields[key].default]

    def check_covers_team_sizes(self, key: str, count: int | None) -> None:
        """Raises UsageError if `count` worlds or episodes, which `key` sets, would leave a team size out."""
        if count and count < (sizes := len(self.team_sizes)):
            raise UsageError(f"{key}: {count} is too few for the {sizes} sizes in num_robots. Set at least {sizes}.")

    def check_scenario(self) -> None:
        """Left to the simulator, which `check_task` builds."""

    def check_task(self) -> None:
        """Raises UsageError for settings that the simulator does not take."""
        name = self.simulator
        keys = self.changed(foreign_keys(self.simulator_type))
        # GSP-RL's files and stored runs give the published angle explicitly, whatever their task.
        if keys := [key for key in keys if (key, getattr(self, key)) != ("prox_filter_angle_deg", PUBLISHED_DEGREES)]:
            hint = f" Any name but {', '.join(simulator_names())} is taken for a Gymnasium id."
            if keys[0] == "simulator_arguments" and registering_module(name):
                hint = " Its Simulator class needs a field of that name."
            elif name in simulator_names() or ":" in name:
                hint = ""
            raise UsageError(f"{keys[0]} has no meaning for the simulator {name}.{hint}")
        scripted = self.make_simulator().scripted_policy(continuous=self.continuous)
        if self.baseline == "scripted" and not scripted:
            raise UsageError(f"baseline: the simulator {name} has no scripted policy. The built-in one has.")
        if len(self.team_sizes) > 1 and self.depends_on_team_size and not self.baseline:
            raise UsageError("num_robots: without pooling, the networks fit one number of robots. Set --pooling.")
        if self.eval_ablations and self.is_external:
            raise UsageError("eval_ablations: an external simulator cannot play the same starts again.")

    @model_validator(mode="after")
    def _check_task(self) -> Self:
        if not registering_module(self.simulator):  # Reading a config runs no user code. `compose` checks those.
            self.check_task()
        return self

    @model_validator(mode="after")
    def _check_exports_and_sweep(self) -> Self:
        if self.is_sweep and self.exports:
            raise ValueError(f"{self.exports[0]} is for one run. Give --load one of the folders in the sweep's runs/.")
        if self.gsp and self.gsp_placebo and self.exports:
            raise ValueError(f"{self.exports[0]}: gsp_placebo trains a control, which cannot be exported.")
        if not self.is_sweep and self.ray_address is not None:
            raise ValueError("ray_address is for a sweep: set seeds or grid.")
        return self
