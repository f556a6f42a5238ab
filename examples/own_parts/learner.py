"""Dueling DQN (Wang et al., 2016): train-swarm --custom-learner examples/own_parts/learner.py:Dueling"""

from copy import deepcopy

import torch
from torch import nn

from gsp_agents import Descent, Head, Learner, Update


class DuelingHead(Head):
    def __init__(self, inputs, actions, width):
        super().__init__()
        self.layers = nn.Sequential(nn.Linear(inputs, width), nn.ReLU(), nn.Linear(width, 1 + actions))

    def values(self, inputs, action_mask=None):
        state, advantages = self.layers(inputs).tensor_split([1], dim=1)
        values = state + advantages - advantages.mean(dim=1, keepdim=True)
        if action_mask is None:
            return values
        return values.where(torch.as_tensor(action_mask, device=values.device), -torch.inf)

    def forward(self, inputs, memory, action_mask=None):
        return self.values(inputs, action_mask).argmax(dim=1), memory


class Dueling(Learner):
    def __init__(self, config, inputs, spec, device, width=128):
        super().__init__(device)
        self.config, self.device = config, device
        self.head = DuelingHead(inputs, spec.action_count, width).to(device)
        self.target = deepcopy(self.head)
        self.descent = Descent(self.head.parameters(), config.lr, config)

    def update(self, batch, number, lr_share=1.0):
        arrays = batch.observation, batch.action, batch.reward, batch.next_observation, batch.discount
        inputs, action, reward, next_obs, discount = (torch.as_tensor(each, device=self.device) for each in arrays)
        with torch.no_grad():
            target = reward + discount * self.target.values(next_obs, batch.next_action_mask).amax(dim=1)
        errors = target - self.head.values(inputs).gather(1, action[:, None])[:, 0]
        loss = errors.square().mean()
        self.descent.minimise(loss, lr_share)
        if number % self.config.replace_target_counter == 0:
            self.target.load_state_dict(self.head.state_dict())
        return Update({"value_loss": loss.detach()}, errors.detach())
