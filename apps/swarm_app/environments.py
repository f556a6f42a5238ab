"""The environment that `--simulator` names."""

from gsp_agents import Environment, GymnasiumEnvironment
from runkit import UsageError
from swarm_app.builtin import BuiltinEnvironment
from swarm_app.config import BUILTIN, SwarmConfig


def open_environment(config: SwarmConfig, worlds: int, *, traced: int = 0) -> Environment:
    if config.simulator == BUILTIN:
        return BuiltinEnvironment(config, worlds, continuous=config.continuous, traced=traced)
    from gymnasium.error import DependencyNotInstalled, Error

    name = config.simulator
    try:
        return GymnasiumEnvironment(
            name, worlds, hidden_observations=config.hidden_observations, arguments=config.simulator_arguments
        )
    except DependencyNotInstalled as error:
        advice = "In the repository, run: uv sync --extra box2d" if "box2d" in str(error).lower() else error
        raise UsageError(f"simulator: {name} needs a library that is not installed. {advice}") from None
    except (Error, ModuleNotFoundError) as error:
        raise UsageError(f"simulator: {name} is not {BUILTIN} or a Gymnasium task. {error}") from None
    except (TypeError, AssertionError) as error:
        if not config.simulator_arguments:
            raise
        raise UsageError(f"simulator_arguments: {error}") from None
    except ValueError as error:
        raise UsageError(f"simulator {name}: {error}") from None
