"""The memory that an actor's replay buffers take when full, including each stream's pending n-step transitions."""

from gsp_agents.config import ActorConfig
from gsp_agents.environment import Spec
from gsp_agents.parts import Parts
from gsp_agents.sizes import FLOAT_BYTES, Sizes


def replay_bytes(config: ActorConfig, spec: Spec, parts: Parts) -> int:
    sizes = Sizes.of(config, spec, parts)
    transition = 2 * sizes.inputs + (spec.action_size or 2) + 2 + spec.action_mask * (spec.action_count or 0)
    prediction = sizes.window * (2 if config.gsp_training == "ddpg" else 1) + sizes.predicted
    waiting = config.sequence_length if config.learning_scheme == "RDDPG" else config.n_step
    return (
        (config.mem_size + spec.streams * max(waiting, config.gsp_horizon)) * (transition + prediction) * FLOAT_BYTES
    )
