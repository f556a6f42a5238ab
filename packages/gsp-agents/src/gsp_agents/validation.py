"""Checks that an actor's settings suit a task, and that a step matches its spec."""

import numpy as np

from gsp_agents.config import ActorConfig
from gsp_agents.environment import Spec, Step, StepError
from gsp_agents.parts import Parts


def check_compatible(config: ActorConfig, spec: Spec, parts: Parts) -> None:
    if config.continuous and spec.action_count:
        raise ValueError(f"learning_scheme: {config.learning_scheme} needs continuous actions. Use DQN or DDQN here.")
    if not config.continuous and not spec.action_count:
        raise ValueError(f"learning_scheme: {config.learning_scheme} needs discrete actions. Use DDPG, TD3 or RDDPG.")
    for_transport = {
        "gsp": config.gsp and not (parts.message and parts.target),
        "global_knowledge": config.global_knowledge,
        "observation_scaling": config.observation_scaling == "transport",
    }
    for key, is_set in for_transport.items():
        if is_set and not spec.transport:
            way = " Give it a message and a target of your own." if key == "gsp" else ""
            raise ValueError(
                f"{key}: this needs the transport task's sensors and payload, which this task lacks.{way}"
            )
    if config.gsp and config.gsp_target == "velocity" and not (parts.target or config.neighbors or config.broadcast):
        raise ValueError("gsp_target: each robot predicts the velocity in its own frame. Set broadcast or neighbors.")


def check_step(step: Step, spec: Spec, worlds: int) -> None:
    ids = step.world_ids
    if ids.max(initial=0) >= worlds:
        raise StepError(f"the step has world {ids.max()}, but this actor or team was made for {worlds} world(s)")
    rows = (len(ids), spec.robots)
    for name, shape in {"observation": (*rows, spec.observation_size), "reward": rows}.items():
        values = getattr(step, name)
        if values.shape != shape:
            raise StepError(f"the step's {name} has the shape {values.shape}, not {shape}: worlds, then robots")
        if not (np.isfinite(values).all() or np.isfinite(values[step.working]).all()):
            raise StepError(f"the simulator's {name} is NaN or infinite")
