"""The off-policy learners. Continuous actions are within -1 and 1 here, whatever the task's bounds."""

import numpy as np
import torch

from gsp_agents.config import ActorConfig
from gsp_agents.environment import Spec
from gsp_agents.learners.ddpg import Ddpg
from gsp_agents.learners.dqn import Dqn
from gsp_agents.learners.learner import Learner
from gsp_agents.learners.rddpg import Rddpg


def build_learner(
    config: ActorConfig, inputs: int, spec: Spec, device: torch.device, rng: np.random.Generator
) -> Learner:
    if spec.action_count:
        return Dqn(config, inputs, spec.action_count, device)
    if config.learning_scheme == "RDDPG":
        return Rddpg(config, inputs, len(spec.action_low), device)
    return Ddpg(config, inputs, len(spec.action_low), device, rng)
