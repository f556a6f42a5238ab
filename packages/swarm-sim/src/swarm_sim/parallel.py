"""Creates the PettingZoo environment. This module imports without PettingZoo."""

from importlib.util import find_spec
from typing import TYPE_CHECKING, Any

from swarm_sim.config import TransportConfig

if TYPE_CHECKING:
    from swarm_sim.pettingzoo_env import TransportEnv


def parallel_env(
    config: TransportConfig | None = None, *, continuous: bool = False, **settings: Any
) -> "TransportEnv":
    """One world as a PettingZoo parallel environment. `settings` override the keys of `config`."""
    if not (find_spec("pettingzoo") and find_spec("gymnasium")):
        raise ModuleNotFoundError(
            "parallel_env needs PettingZoo. From a clone, run: pip install './packages/swarm-sim[pettingzoo]'"
        )
    from swarm_sim.pettingzoo_env import TransportEnv

    base = {name: getattr(config, name) for name in TransportConfig.model_fields} if config else {}
    return TransportEnv(TransportConfig(**base | settings), continuous=continuous)
