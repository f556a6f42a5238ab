"""Simulator steps beside VMAS's transport task: 256 worlds of 4 robots under random actions.

The physics differ. VMAS's agents are free point masses that push a box, with no range sensors. Ours have theirs on,
among 2 obstacles, and pay for their resets; VMAS is never reset.
"""

import os
import statistics
import time
from collections.abc import Callable

import numpy as np
import torch
import vmas

from swarm_sim import Transport, TransportConfig

WORLDS, ROBOTS = 256, 4
ROUNDS = 5
PEER_STEPS = 100


def measure() -> dict[str, tuple[float, float]]:
    """Robot steps a second: ours on one thread, and VMAS's on whichever number of threads suits it best."""
    config = TransportConfig(num_robots=ROBOTS, num_obstacles=2)
    ours = Transport(config, WORLDS)
    ours.reset(0)
    # A whole episode and its reset.
    our_actions = np.random.default_rng(0).integers(ours.action_count, size=(config.max_ticks + 1, WORLDS, ROBOTS))

    theirs = vmas.make_env("transport", num_envs=WORLDS, n_agents=ROBOTS, seed=0, grad_enabled=False)
    their_actions = [theirs.get_random_actions() for _ in range(PEER_STEPS)]

    def run_ours() -> int:
        return sum(int(ours.step(actions).ticks.sum()) for actions in our_actions) * ROBOTS

    @torch.no_grad()
    def run_theirs() -> int:
        for actions in their_actions:
            theirs.step(actions)
        return PEER_STEPS * WORLDS * ROBOTS

    def their_rate(threads: int) -> float:
        torch.set_num_threads(threads)
        return rate(run_theirs)

    usual, cores = torch.get_num_threads(), os.cpu_count() or 1
    try:
        run_theirs()
        best = max((threads for threads in (1, 2, 4, 8) if threads <= cores), key=their_rate)
        our_rates, their_rates = zip(*[(rate(run_ours), their_rate(best)) for _ in range(ROUNDS)], strict=True)
    finally:
        torch.set_num_threads(usual)
    return {"simulator": (statistics.median(our_rates), statistics.median(their_rates))}


def rate(work: Callable[[], int]) -> float:
    start = time.perf_counter()
    return work() / (time.perf_counter() - start)
