"""The simulators by name."""

import pkgutil
from typing import Any

from gsp_agents.extras import requires_extra
from gsp_agents.simulators.simulator import Simulator

# Ours are given as (class, extra) and imported on first use, because their libraries are optional or slow to import.
_SIMULATORS: dict[str, type[Simulator] | tuple[str, str]] = {
    "builtin": ("builtin:BuiltinSimulator", "sim"),
    "argos": ("argos:ArgosSimulator", "zmq"),
    "coppeliasim": ("coppeliasim.simulator:CoppeliaSimulator", "coppeliasim"),
    "pettingzoo:": ("pettingzoo:PettingZooSimulator", "pettingzoo"),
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
