"""Whether an actor's settings suit a task."""

from gsp_agents.config import ActorConfig
from gsp_agents.environment import Spec


def check_fit(config: ActorConfig, spec: Spec) -> None:
    if config.continuous and spec.action_count:
        raise ValueError(f"learning_scheme: {config.learning_scheme} needs continuous actions. Use DQN or DDQN here.")
    if not config.continuous and not spec.action_count:
        raise ValueError(f"learning_scheme: {config.learning_scheme} needs discrete actions. Use DDPG, TD3 or RDDPG.")
    for_transport = {
        "gsp": config.gsp,
        "global_knowledge": config.global_knowledge,
        "observation_scaling": config.observation_scaling == "transport",
    }
    for key, is_set in for_transport.items():
        if is_set and not spec.transport:
            raise ValueError(f"{key}: this needs the transport task's sensors and payload, which this task lacks.")
