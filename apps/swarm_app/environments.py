"""The environment that `--simulator` names."""

from collections.abc import Callable
from functools import partial
from importlib.util import find_spec

from gsp_agents import Environment, GymnasiumEnvironment, PettingZooEnvironment, Spec
from runkit import UsageError, home_expanded, named_callable
from runkit.user_code import import_members
from swarm_app.argos import ArgosWorlds, sized
from swarm_app.builtin import BuiltinEnvironment, transport_spec
from swarm_app.config import BUILTIN, COPPELIASIM, DEFAULT_PORTS, PETTINGZOO, SwarmConfig
from swarm_app.coppelia import CoppeliaWorlds
from swarm_app.outside import OutsideWorlds
from swarm_app.saved_run import Checkpoint


def connect(config: SwarmConfig, should_stop: Callable[[], bool]) -> OutsideWorlds:
    """An outside simulator's worlds, once one of them has answered."""
    return (CoppeliaWorlds if config.simulator == COPPELIASIM else ArgosWorlds)(config, should_stop)


def expected_spec(config: SwarmConfig, checkpoint: Checkpoint | None) -> Spec:
    """What `connect` should find, as far as the settings and a checkpoint to be loaded tell."""
    spec = transport_spec(config, len(config.ports), continuous=config.continuous)
    if checkpoint and config.simulator != COPPELIASIM:  # Whose sizes are settings.
        saved = checkpoint.spec()
        return sized(spec, saved.robots, saved.observation_size)
    return spec


def open_environment(config: SwarmConfig, worlds: int, *, traced: int = 0) -> Environment:
    if config.simulator == BUILTIN:
        return BuiltinEnvironment(config, worlds, continuous=config.continuous, traced=traced)
    return (_pettingzoo if config.simulator.startswith(PETTINGZOO) else _gymnasium)(config, worlds)


def _pettingzoo(config: SwarmConfig, worlds: int) -> Environment:
    if not find_spec("pettingzoo"):
        raise UsageError("simulator: PettingZoo is not installed. In the repository, run: uv sync --extra pettingzoo")
    from pettingzoo import make
    from pettingzoo.env_registry.exceptions import PettingZooRegistryError

    name = config.simulator.removeprefix(PETTINGZOO)
    maker = (
        named_callable("simulator", name) if ":" in name or name.endswith(".py") else partial(make, "parallel", name)
    )
    try:
        one = partial(maker, **config.simulator_arguments)
        return PettingZooEnvironment(one, worlds, hidden_observations=config.hidden_observations)
    except (PettingZooRegistryError, ImportError, ValueError) as error:
        raise UsageError(f"simulator {name}: {error}") from None
    except (TypeError, AssertionError) as error:
        if not config.simulator_arguments:
            raise
        raise UsageError(f"simulator_arguments: {error}") from None


def _gymnasium(config: SwarmConfig, worlds: int) -> Environment:
    from gymnasium.error import DependencyNotInstalled, Error

    source, _, name = config.simulator.rpartition(":")
    if source:  # Imported as a module, since an entry point that it registers may name it.
        import_members(
            "simulator", str(home_expanded(source).resolve().with_suffix("")) if source.endswith(".py") else source
        )
    try:
        return GymnasiumEnvironment(
            name, worlds, hidden_observations=config.hidden_observations, arguments=config.simulator_arguments
        )
    except DependencyNotInstalled as error:
        advice = "In the repository, run: uv sync --extra box2d" if "box2d" in str(error).lower() else error
        raise UsageError(f"simulator: {name} needs a library that is not installed. {advice}") from None
    except (Error, ModuleNotFoundError) as error:
        ours = ", ".join([BUILTIN, *DEFAULT_PORTS])
        raise UsageError(f"simulator: {name} is not {ours} or a Gymnasium task. {error}") from None
    except (TypeError, AssertionError) as error:
        if not config.simulator_arguments:
            raise
        raise UsageError(f"simulator_arguments: {error}") from None
    except ValueError as error:
        raise UsageError(f"simulator {name}: {error}") from None
