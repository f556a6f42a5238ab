"""The memory that an actor's replay buffers take when full, with the steps that each stream holds back."""

from gsp_agents.config import ActorConfig
from gsp_agents.environment import Spec
from gsp_agents.policy import Sizes

_FLOAT_BYTES = 4


def replay_bytes(config: ActorConfig, spec: Spec) -> int:
    sizes = Sizes.of(config, spec)
    transition = 2 * sizes.inputs + (spec.action_size or 2) + 2
    prediction = sizes.window * (2 if config.gsp_training == "ddpg" else 1) + 1
    waiting = config.sequence_length if config.learning_scheme == "RDDPG" else config.n_step
    return (config.mem_size + spec.streams * waiting) * (transition + prediction) * _FLOAT_BYTES
