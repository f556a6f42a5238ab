"""The learners. Continuous actions are within -1 and 1 here, whatever the task's bounds."""

from functools import partial

import numpy as np
import torch
from torch import nn

from gsp_agents.config import ActorConfig
from gsp_agents.environment import Spec
from gsp_agents.learners.ddpg import ActorCritics, Ddpg
from gsp_agents.learners.dqn import Dqn
from gsp_agents.learners.learner import Learner
from gsp_agents.learners.ppo import Ppo
from gsp_agents.learners.qmix import Qmix
from gsp_agents.learners.rddpg import LstmHead, Rddpg
from gsp_agents.learners.sac import Sac
from gsp_agents.networks import DuelingMlp, Mlp, by_kind, frozen_copy


def build_learner(
    config: ActorConfig,
    inputs: int,
    spec: Spec,
    device: torch.device,
    rng: np.random.Generator,
    predicted: int = 0,
    end_to_end: nn.Module | None = None,
) -> Learner:
    """The last `predicted` inputs are the prediction. `end_to_end` turns stored inputs into the learner's."""
    kinds, actions = len(spec.kinds), len(spec.action_low)
    match config.learning_scheme:
        case "DQN" | "DDQN":
            network = partial(DuelingMlp, predicted=predicted) if config.dueling else Mlp
            q = by_kind(kinds, network, inputs, config.widths, spec.action_count).to(device)
            return Dqn(config, device, q, frozen_copy(q), end_to_end)
        case "DDPG" | "TD3":
            return Ddpg(config, device, ActorCritics.build(config, inputs, actions, kinds=kinds), rng)
        case "RDDPG":
            head = LstmHead(config, inputs, actions, kinds)
            critic = by_kind(
                kinds, Mlp, inputs + config.meta_param_size + actions, config.widths, 1, small_output=True
            )
            return Rddpg(config, device, (head, frozen_copy(head)), (critic, frozen_copy(critic)))
        case "SAC":
            return Sac(config, inputs, spec, device, rng)
        case "QMIX":
            return Qmix(config, inputs, spec, device)
        case "IPPO" | "MAPPO":
            return Ppo(config, inputs, spec, device, rng, end_to_end)
