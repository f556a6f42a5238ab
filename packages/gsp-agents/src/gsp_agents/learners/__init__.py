"""The off-policy learners. Continuous actions are within -1 and 1 here, whatever the task's bounds."""

import numpy as np
import torch

from gsp_agents.config import ActorConfig
from gsp_agents.environment import Spec
from gsp_agents.learners.ddpg import ActorCritics, Ddpg
from gsp_agents.learners.dqn import Dqn
from gsp_agents.learners.learner import Learner
from gsp_agents.learners.rddpg import LstmHead, Rddpg
from gsp_agents.networks import Critic, Mlp, frozen_copy


def build_learner(
    config: ActorConfig, inputs: int, spec: Spec, device: torch.device, rng: np.random.Generator
) -> Learner:
    if spec.action_count:
        q = Mlp(inputs, config.widths, spec.action_count).to(device)
        return Dqn(config, device, q, frozen_copy(q))
    actions = len(spec.action_low)
    if config.learning_scheme == "RDDPG":
        head = LstmHead(config, inputs, actions)
        critic = Critic(inputs + config.meta_param_size, actions, config.widths, small_output=True)
        return Rddpg(config, device, (head, frozen_copy(head)), (critic, frozen_copy(critic)))
    return Ddpg(config, device, ActorCritics.build(config, inputs, actions), rng)
