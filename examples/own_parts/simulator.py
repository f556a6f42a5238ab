"""Robots in a corridor must all reach its end: train-swarm --simulator examples/own_parts/simulator.py:corridor"""

import numpy as np
from pydantic import BaseModel, PositiveInt

from gsp_agents import Simulator, Spec, Step, register_simulator


class Corridor:
    """An `Environment`. Action 0 moves a robot back by one cell, and action 1 moves it forward."""

    def __init__(self, worlds, robots, length):
        self.spec, self.length = Spec(worlds=worlds, robots=robots, observation_size=1, action_count=2), length

    def reset(self, seed, *, held_out=False):
        worlds = self.spec.worlds
        self.cells, self.ticks = np.zeros((worlds, self.spec.robots), int), np.zeros(worlds, int)
        self.ended, self.ready = np.zeros(worlds, bool), np.ones(worlds, bool)

    def send(self, world_ids, actions):
        going_on = ~self.ended[world_ids]  # After an episode's last row, the actions are ignored and a new one begins.
        self.cells[world_ids] = (self.cells[world_ids] + 2 * actions - 1).clip(0, self.length) * going_on[:, None]
        self.ticks[world_ids] = (self.ticks[world_ids] + 1) * going_on
        self.ready[world_ids] = True

    def receive(self):
        ids = np.flatnonzero(self.ready)
        progress = self.cells[ids] / self.length
        arrived, late = (progress == 1).all(axis=1), self.ticks[ids] == 2 * self.length
        self.ended[ids], self.ready[ids] = arrived | late, False
        return Step(
            world_ids=ids,
            observation=progress[..., None],
            reward=(progress - 1) * (self.ticks[ids, None] > 0),
            alive=np.ones(progress.shape, bool),
            terminated=arrived,
            truncated=late & ~arrived,
            interrupted=np.zeros(len(ids), bool),
            success=arrived,
        )

    def state(self):
        return {"cells": self.cells.copy(), "ticks": self.ticks.copy(), "ended": self.ended.copy()}

    def restore(self, state):
        self.cells, self.ticks, self.ended = (state[name].copy() for name in ("cells", "ticks", "ended"))

    def close(self):
        pass


class Arguments(BaseModel, extra="forbid"):
    length: PositiveInt = 5


class CorridorSimulator(Simulator):
    num_robots: int = 4  # train-swarm has a setting of this name, so --num-robots fills it.
    simulator_arguments: Arguments = Arguments()

    def open(self, options):
        return Corridor(options.worlds, self.num_robots, self.simulator_arguments.length)


register_simulator("corridor", CorridorSimulator)
