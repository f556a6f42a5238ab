"""The base class that declares a simulator, and the registry that finds one by name."""

import pkgutil
from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, ClassVar

from pydantic import BaseModel, ConfigDict, field_validator

from gsp_agents.environment import Array, Environment, Spec, Step
from gsp_agents.extras import requires_extra

if TYPE_CHECKING:
    from gsp_agents.evaluation import Evaluation


@dataclass(frozen=True, kw_only=True)
class OpenOptions:
    """What the caller asks of an environment. A simulator ignores the options that do not apply to it."""

    worlds: int = 1
    """Parallel copies of the task. An external simulator has one for each port instead."""
    continuous: bool = False
    """The kind of actions, in a task that offers both."""
    flat_actions: bool = False
    """Whether the learner needs one discrete action, and so each combination of a `MultiDiscrete` space is one."""
    joint_state: bool = False
    """Whether the learner reads a step's `state`."""
    traced: int = 0
    """How many worlds record their trajectories."""
    seed: int | None = 0
    """Seeds the start states of an external simulator, which cannot be reset. None draws a fresh seed."""
    held_out: bool = False
    """Whether those are the start states for evaluation."""
    should_stop: Callable[[], bool] = lambda: False
    """Polled during long waits. Once it is true, the wait raises InterruptedError."""
    settings_for: Callable[[Spec], Any] | None = None
    """Gives the final settings of a simulator that learns its task only from the handshake."""
    load_code: Callable[[str], Callable[..., Any]] = pkgutil.resolve_name
    """Turns a `module:name` within the simulator's name into the function or class."""


class Simulator(BaseModel, ABC):
    """Subclass it, implement `open`, and pass the class to `register_simulator`. The fields are its settings.

    `train-swarm` fills each field that is named like one of its own settings. For settings that it lacks, declare a
    `simulator_arguments` field, as a dict or as a pydantic model.
    """

    model_config = ConfigDict(frozen=True, extra="forbid", use_attribute_docstrings=True, allow_inf_nan=False)

    is_transport: ClassVar[bool] = False
    """Whether it plays the payload transport task, whose actions may be discrete or continuous."""
    decides_scenario: ClassVar[bool] = False
    """Whether start states, obstacles and failures are set up in the simulator itself."""
    mixes_team_sizes: ClassVar[bool] = False
    """Whether its `num_robots` may list several sizes."""
    unsupported: ClassVar[Collection[str]] = ()
    """Inherited fields that must stay at their defaults."""
    ignored: ClassVar[Collection[str]] = ()
    """Inherited fields that have no effect, but that a run may carry over from another simulator."""
    unlabelled_targets: ClassVar[Collection[str]] = ()
    """Values of `gsp_target` that its steps cannot label. Such a policy can be evaluated here, but not trained."""
    training_defaults: ClassVar[Mapping[str, Any]] = {}
    """Defaults for `train-swarm` that suit the cost of this simulator's steps."""

    simulator: str = ""
    """The name that selected it."""

    @field_validator("num_robots", mode="before", check_fields=False)
    @classmethod
    def _refuse_several_sizes(cls, given: object) -> object:
        if isinstance(given, list | tuple) and not cls.mixes_team_sizes:
            raise ValueError("should be one number, as this simulator cannot mix team sizes (the built-in one can)")
        return given

    @abstractmethod
    def open(self, options: OpenOptions) -> Environment:
        """Raises ValueError if the settings do not suit the task."""

    def check(self, *, continuous: bool) -> None:
        """Raises ValueError or ModuleNotFoundError for a problem that can be found without opening it."""

    def warnings(self) -> list[str]:
        """Messages about settings that are allowed but probably unintended."""
        return []

    def describe(self) -> str:
        """The task in a few words."""
        return self.simulator

    @property
    def ticks_per_step(self) -> int:
        """For how many simulator ticks each action is repeated."""
        return 1

    def scripted_policy(self, *, continuous: bool) -> Callable[[Step], Array] | None:
        """A hand-written baseline, if the simulator has one."""
        return None

    def extra_metrics(self, environment: Environment, evaluation: "Evaluation") -> dict[str, float]:
        """Task-specific metrics of an evaluation that has just run in `environment`."""
        return {}


# Ours are given as (class, extra) and imported on first use, because their libraries are optional or slow to import.
_SIMULATORS: dict[str, type[Simulator] | tuple[str, str]] = {
    "builtin": ("builtin:BuiltinSimulator", "sim"),
    "argos": ("argos:ArgosSimulator", "zmq"),
    "coppeliasim": ("coppeliasim.simulator:CoppeliaSimulator", "coppeliasim"),
    "pettingzoo:": ("pettingzoo:PettingZooSimulator", "pettingzoo"),
    "vmas:": ("vmas:VmasSimulator", "vmas"),
}
_FALLBACK = ("gymnasium:GymnasiumSimulator", "gymnasium")


def register_simulator(name: str, simulator: type[Simulator]) -> None:
    """Names are not case-sensitive. One that ends in a colon is a prefix, and matches every name that begins so."""
    if not (isinstance(simulator, type) and issubclass(simulator, Simulator)):
        raise TypeError(f"register_simulator needs a subclass of Simulator, not {simulator!r}")
    _SIMULATORS[name.lower()] = simulator


def simulator_names() -> list[str]:
    """The registered names, without the prefixes."""
    return [name for name in _SIMULATORS if not name.endswith(":")]


def simulator_prefix(name: str) -> str:
    """The registered prefix that `name` begins with, or an empty string."""
    return next((key for key in _SIMULATORS if key.endswith(":") and name.lower().startswith(key)), "")


def find_simulator(name: str) -> type[Simulator]:
    """Any name that is not registered is a Gymnasium id. In `module:NAME`, the caller imports the module first."""
    entry = _SIMULATORS.get(simulator_prefix(name) or name.rpartition(":")[2].lower(), _FALLBACK)
    if not isinstance(entry, tuple):
        return entry
    reference, extra = entry
    with requires_extra(extra):
        simulator: type[Simulator] = pkgutil.resolve_name(f"{__package__}.{reference}")
    return simulator


def make_simulator(name: str, /, **settings: Any) -> Simulator:
    """Raises ValueError for a setting that this simulator does not take."""
    kind = find_simulator(name)
    if refused := sorted(settings.keys() & kind.unsupported):
        raise ValueError(f"{refused[0]} has no meaning for the simulator {name}.")
    return kind(simulator=name, **settings)
