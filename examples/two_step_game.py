"""The two-step game of the QMIX paper (Rashid et al., 2018): train-swarm --config recipes/two-step-game.yaml

The first agent picks one of two games, and then both play it. One always pays 7. The other pays 8 if both agents take
action 1, and at most 1 otherwise, so it looks the worse to an agent that takes its partner's exploration for chance.
"""

import numpy as np
from gymnasium.spaces import Box, Discrete
from pettingzoo import ParallelEnv

START, SAFE, RISKY = range(3)
PAYOFFS = {SAFE: [[7, 7], [7, 7]], RISKY: [[0, 1], [1, 8]]}


class TwoStepGame(ParallelEnv):
    def __init__(self):
        self.metadata = {"name": "two_step_game_v0"}
        self.possible_agents = ["first", "second"]

    def observation_space(self, agent):
        return Box(0, 1, (5,))

    def action_space(self, agent):
        return Discrete(2)

    def reset(self, seed=None, options=None):
        self.agents, self.stage = list(self.possible_agents), START
        return self.observations(), self.each({})

    def step(self, actions):
        reward, over = 0, self.stage != START
        if over:
            reward, self.agents = PAYOFFS[self.stage][actions["first"]][actions["second"]], []
        else:
            self.stage = RISKY if actions["first"] else SAFE
        return self.observations(), self.each(reward), self.each(over), self.each(False), self.each({})

    def observations(self):
        """The stage and the agent's own number, both one-hot."""
        rows = np.hstack([np.eye(3)[[self.stage] * 2], np.eye(2)], dtype=np.float32)
        return dict(zip(self.possible_agents, rows, strict=True))

    def each(self, value):
        return dict.fromkeys(self.possible_agents, value)
