"""A2C (Mnih et al., 2016), for discrete actions. Under IPPO, a learner's head samples, and its batches are rollouts.

train-swarm --simulator CartPole-v1 --learning-scheme IPPO --custom-learner examples/own_parts/on_policy.py:A2C
"""

import torch
from torch import nn
from torch.distributions import Categorical

from gsp_agents import Descent, Head, Learner, Update


def network(inputs, width, outputs):
    return nn.Sequential(nn.Linear(inputs, width), nn.Tanh(), nn.Linear(width, outputs))


class SoftmaxHead(Head):
    def __init__(self, inputs, actions, width):
        super().__init__()
        self.layers = network(inputs, width, actions)

    def logits(self, inputs, action_mask):
        logits = self.layers(inputs)
        # The fill is finite, because a row of padding or a final observation may allow no action.
        return logits if action_mask is None else logits.where(torch.as_tensor(action_mask).to(logits.device), -1e9)

    def forward(self, inputs, memory, action_mask=None):
        return self.logits(inputs, action_mask).argmax(dim=1), memory

    def sample(self, inputs, memory, action_mask=None):
        # A failed robot's inputs may be NaN. Its action is ignored, but `Categorical` would raise an error.
        policy = Categorical(logits=self.logits(inputs.nan_to_num(), action_mask))
        action = policy.sample()
        return action, policy.log_prob(action), memory


class A2C(Learner):
    def __init__(self, config, inputs, spec, device, width=64):
        super().__init__(device)
        self.config, self.device = config, device
        self.head = SoftmaxHead(inputs, spec.action_count, width).to(device)
        self.critic = network(inputs, width, 1).to(device)
        self.descent = Descent(self.parameters(), config.lr, config)

    def update(self, rollout, number, lr_share=1.0):
        """Arrays are [steps, worlds, robots, ...], and the observations have one step more."""
        if not rollout.valid.any():
            return Update({})
        config, inputs = self.config, torch.as_tensor(rollout.observation, device=self.device)
        values = self.critic(inputs)[..., 0]
        advantage = rollout.advantages(values.detach().cpu().numpy(), config.gamma, config.gae_lambda)
        arrays = advantage, rollout.action, rollout.valid
        advantage, action, valid = (torch.as_tensor(each, device=self.device) for each in arrays)

        policy = Categorical(logits=self.head.logits(inputs[:-1], rollout.action_mask))
        actor_loss = -(policy.log_prob(action) * advantage)[valid].mean()
        value_loss = (values[:-1].detach() + advantage - values[:-1])[valid].square().mean()
        entropy = policy.entropy()[valid].mean()
        self.descent.minimise(actor_loss + config.value_coef * value_loss - config.entropy_coef * entropy, lr_share)
        return Update({"actor_loss": actor_loss, "value_loss": value_loss, "entropy": entropy})
