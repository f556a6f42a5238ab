"""The scripted policy carries the payload to the goal, from 100 starts at once."""

import numpy as np

from swarm_sim import Transport, TransportConfig, drive_to_goal

config = TransportConfig(num_robots=4, action_repeat=10)
simulator = Transport(config, worlds=100)
tick = simulator.reset(seed=0, held_out=True)
running, arrivals, ticks = np.ones(simulator.worlds, bool), 0, 0
while running.any():
    tick = simulator.step(drive_to_goal(tick.observation, config), active=running)
    arrivals += tick.terminated[running].sum()
    ticks += tick.ticks[running].sum()
    running &= ~(tick.terminated | tick.truncated)
print(f"{arrivals} of {simulator.worlds} payloads arrived, in {ticks / simulator.worlds:.0f} ticks on average")
