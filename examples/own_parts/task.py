"""Robots on a line must meet: train-swarm --simulator pettingzoo:examples/own_parts/task.py:Rendezvous"""

import numpy as np
from gymnasium.spaces import Box, Discrete
from pettingzoo import ParallelEnv


class Rendezvous(ParallelEnv):
    def __init__(self, robots=3, steps=30):
        self.metadata = {"name": "rendezvous_v0"}
        self.possible_agents = [f"robot_{number}" for number in range(robots)]
        self.limit = steps

    def observation_space(self, agent):
        return Box(-np.inf, np.inf, (1,))

    def action_space(self, agent):
        return Discrete(3, start=-1)

    def reset(self, seed=None, options=None):
        self.agents, self.time = list(self.possible_agents), 0
        self.places = np.random.default_rng(seed).uniform(-1, 1, len(self.agents))
        return self.offsets(), self.each({})

    def step(self, actions):
        self.places += 0.1 * np.array([actions[agent] for agent in self.agents])
        self.time += 1
        met = bool(np.ptp(self.places) < 0.2)
        late = self.time == self.limit
        if met or late:
            self.agents = []
        offsets = self.offsets()
        rewards = {agent: -abs(float(offset[0])) for agent, offset in offsets.items()}
        return offsets, rewards, self.each(met), self.each(late), self.each({"is_success": met})

    def offsets(self):
        """From each robot to the middle of them all."""
        return dict(zip(self.possible_agents, np.float32(self.places.mean() - self.places)[:, None], strict=True))

    def each(self, value):
        return dict.fromkeys(self.possible_agents, value)
