"""The one schema behind flags, YAML files and `train`."""

from collections.abc import Iterable
from itertools import chain
from pathlib import Path
from typing import Annotated, Literal, Self

from pydantic import (
    AfterValidator,
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    JsonValue,
    NonNegativeInt,
    PositiveInt,
    PrivateAttr,
    field_validator,
    model_validator,
)

from gsp_agents import ActorConfig
from runkit import CheckpointChoice, RunOptions, WandbConfig, home_expanded
from runkit.sweep import SweepConfig
from swarm_app.coppelia_config import CoppeliaConfig
from swarm_app.custom import CustomConfig
from swarm_sim import TransportConfig
from swarm_sim.config import ConditionsConfig
from swarm_sim.mask import PUBLISHED_DEGREES

BUILTIN, ARGOS, COPPELIASIM = "builtin", "argos", "coppeliasim"
DEFAULT_PORTS = {ARGOS: 55555, COPPELIASIM: 23000}
"""The simulators that run in another process."""
PETTINGZOO = "pettingzoo:"
_DEFAULT_EPISODES = 500
_DEFAULT_EVAL_EPISODES = 100
_STRICT = ConfigDict(frozen=True, extra="forbid", use_attribute_docstrings=True, allow_inf_nan=False, defer_build=True)


def simulator_named(name: str) -> str:
    """Their makers write ARGoS and CoppeliaSim. A Gymnasium id keeps its case."""
    return name.lower() if name.lower() in DEFAULT_PORTS else name


def _one_or_several(given: object) -> object:
    ports = [given] if isinstance(given, int | str) else given
    if isinstance(ports, list | tuple) and any(isinstance(port, bool) for port in ports):
        raise ValueError("should be a number or a list of numbers")
    return ports


def _each_once(ports: tuple[int, ...]) -> tuple[int, ...]:
    if len(set(ports)) < len(ports):
        raise ValueError("should name each port once")
    return ports


Ports = Annotated[
    tuple[Annotated[int, Field(ge=1, le=65_535)], ...],
    Field(min_length=1, max_length=256),
    BeforeValidator(_one_or_several),
    AfterValidator(_each_once),
]
Host = Annotated[str, Field(pattern=r"^[\w.:*-]+$")]


def address_of(host: str, ports: tuple[int, ...]) -> str:
    is_range = len(ports) > 2 and ports == tuple(range(ports[0], ports[-1] + 1))
    return f"{host}:{ports[0]}-{ports[-1]}" if is_range else f"{host}:{','.join(map(str, ports))}"


class TaskConfig(BaseModel):
    """The task"""

    model_config = _STRICT

    simulator: Annotated[str, AfterValidator(simulator_named)] = Field(BUILTIN, min_length=1)
    """builtin, argos, coppeliasim, a Gymnasium id such as CartPole-v1, file.py:ID for one that the file registers,
    pettingzoo:ID or pettingzoo:file.py:name."""
    simulator_arguments: dict[str, JsonValue] = {}
    """Keywords for a Gymnasium or PettingZoo task."""
    hidden_observations: tuple[NonNegativeInt, ...] = ()
    """Entries of such a task's observation that the actor does not see."""
    num_worlds: int = Field(1, ge=1, le=65_536)
    """Copies of the task that train side by side. An outside simulator has one for each port."""


class OutsideConfig(BaseModel):
    """Outside simulators"""

    model_config = _STRICT

    port: Ports | None = None
    """One port for each world. Unset: 55555 for argos, 23000 for coppeliasim."""
    host: Host = "127.0.0.1"
    """The address that the trainer binds for argos (0.0.0.0 is every interface), or connects to for coppeliasim."""
    simulator_timeout: float = Field(60.0, gt=0, le=10**6)
    """Seconds to wait for a simulator, at the start and at every tick."""


class RayConfig(BaseModel):
    """Sweeps"""

    model_config = _STRICT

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
    """Episodes in an evaluation. Unset: 100, but training in an outside simulator is not evaluated."""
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


class SwarmConfig(
    TaskConfig,
    OutsideConfig,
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

    model_config = _STRICT
    _asked: frozenset[str] = PrivateAttr(frozenset())

    @property
    def asked(self) -> frozenset[str]:
        """The keys that were chosen for this invocation, as opposed to inherited."""
        return self._asked

    def asked_for(self, keys: Iterable[str]) -> Self:
        config = self.model_copy()
        config._asked = frozenset(keys)
        return config

    @property
    def has_transport_settings(self) -> bool:
        return self.simulator == BUILTIN or self.is_outside

    @property
    def is_outside(self) -> bool:
        return self.simulator in DEFAULT_PORTS

    @property
    def ports(self) -> tuple[int, ...]:
        """An outside simulator's."""
        return self.port or (DEFAULT_PORTS[self.simulator],)

    @property
    def address(self) -> str:
        return address_of(self.host, self.ports)

    @property
    def episodes_evaluated(self) -> int:
        return self.eval_episodes or (0 if self.is_outside and self.trains else _DEFAULT_EVAL_EPISODES)

    def changed(self, keys: Iterable[str]) -> list[str]:
        """Those of `keys` that are not at their defaults."""
        return [key for key in keys if getattr(self, key) != type(self).model_fields[key].default]

    def check_scenario(self) -> None:
        if self.simulator == BUILTIN:
            super().check_scenario()

    @model_validator(mode="after")
    def _check_task(self) -> Self:
        keys = self.changed(foreign_keys(self.simulator))
        # GSP-RL's files and stored runs spell the published angle out, whatever their task.
        if keys := [key for key in keys if (key, getattr(self, key)) != ("prox_filter_angle_deg", PUBLISHED_DEGREES)]:
            ours = [BUILTIN, *DEFAULT_PORTS]
            is_known = self.simulator in ours or self.simulator.startswith(PETTINGZOO)
            hint = "" if is_known else f" Any name but {', '.join(ours)} is taken for a Gymnasium id."
            raise ValueError(f"{keys[0]} has no meaning for the simulator {self.simulator}.{hint}")
        if self.baseline == "scripted" and self.simulator != BUILTIN:
            raise ValueError("baseline: only the built-in simulator has a scripted policy.")
        if self.eval_ablations and self.is_outside:
            raise ValueError("eval_ablations: an outside simulator cannot play the same starts again.")
        return self

    @model_validator(mode="after")
    def _check_sweep(self) -> Self:
        if self.is_sweep and (keys := self.changed(["eval_only", "export_onnx"])):
            raise ValueError(f"{keys[0]} is for one run. Give --load one of the folders in the sweep's runs/.")
        if not self.is_sweep and (keys := self.changed(["jobs", "ray_address"])):
            raise ValueError(f"{keys[0]} is for a sweep: set seeds or grid.")
        return self


def foreign_keys(simulator: str) -> list[str]:
    """The settings that belong to other simulators."""
    transport = [key for key in TransportConfig.model_fields if key not in ConditionsConfig.model_fields]
    outside = [*OutsideConfig.model_fields]
    gymnasium = ["simulator_arguments", "hidden_observations"]
    own = {
        BUILTIN: [*TransportConfig.model_fields],
        ARGOS: transport + outside,
        COPPELIASIM: [*transport, *outside, *CoppeliaConfig.model_fields],
    }
    every = dict.fromkeys(chain(gymnasium, *own.values()))
    return [key for key in every if key not in own.get(simulator, gymnasium)]
