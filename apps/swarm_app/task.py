"""The settings that choose the task, and the simulator that `--simulator` names."""

from typing import Annotated

from pydantic import AfterValidator, BaseModel, ConfigDict, Field, JsonValue, NonNegativeInt

from gsp_agents import CoppeliaConfig, ExternalConfig, Simulator, find_simulator, simulator_names, simulator_prefix
from runkit import home_expanded
from swarm_app.user_code import import_members
from swarm_sim import TransportConfig

_SIMULATOR_KEYS = (
    "simulator_arguments",
    "hidden_observations",
    *TransportConfig.model_fields,
    *ExternalConfig.model_fields,
    *CoppeliaConfig.model_fields,
)


def canonical_name(name: str) -> str:
    """Registered names may be written in any case, such as ARGoS. A Gymnasium id keeps its case."""
    return name.lower() if name.lower() in simulator_names() else name


class TaskConfig(BaseModel):
    """The task"""

    model_config = ConfigDict(frozen=True, extra="forbid", use_attribute_docstrings=True, allow_inf_nan=False)

    simulator: Annotated[str, AfterValidator(canonical_name)] = Field("builtin", min_length=1)
    """builtin, argos, coppeliasim, a Gymnasium id such as CartPole-v1, file.py:NAME for a task or simulator that the
    file registers, pettingzoo:ID, pettingzoo:file.py:name or vmas:NAME."""
    simulator_arguments: dict[str, JsonValue] = {}
    """Keywords for a Gymnasium, PettingZoo or VMAS task, or for a simulator of your own."""
    hidden_observations: tuple[NonNegativeInt, ...] = ()
    """Entries of a Gymnasium, PettingZoo or VMAS task's observation that the actor does not see."""
    num_worlds: int = Field(1, ge=1, le=65_536)
    """Copies of the task that train side by side. An external simulator has one for each port."""


def registering_module(name: str) -> str:
    """The `file.py` or `package.module` of a name such as `file.py:NAME`, or an empty string."""
    return "" if simulator_prefix(name) else name.rpartition(":")[0]


def simulator_type(name: str) -> type[Simulator]:
    """Imports the user's module first, if the name has one."""
    if source := registering_module(name):
        # A file is imported as a module, because a Gymnasium entry point that it registers may refer to it.
        module = str(home_expanded(source).resolve().with_suffix("")) if source.endswith(".py") else source
        import_members("simulator", module)
    return find_simulator(name)


def foreign_keys(kind: type[Simulator]) -> list[str]:
    """The settings that belong only to other simulators."""
    return [key for key in _SIMULATOR_KEYS if key not in kind.model_fields or key in kind.unsupported]
