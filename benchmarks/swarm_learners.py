"""Updates beside Stable-Baselines3: batches of 64 from a buffer of 31-float observations, sampling included.

Both sides have the same layers and Huber or squared loss, and DQN clips its gradient on both. Stable-Baselines3 gets
fused Adam and many updates a call. Each side runs on whichever number of threads suits it best.
"""

import os
import statistics
import time
from collections.abc import Callable
from functools import partial

import gymnasium
import numpy as np
import torch
from stable_baselines3 import DQN, TD3
from stable_baselines3.common.logger import Logger

from gsp_agents import Actor, GymnasiumEnvironment, TrainingLoop

OBSERVATION_SIZE, BATCH, ROWS = 31, 64, 10_000
ROUNDS = 5
FUSED = {"optimizer_kwargs": {"fused": True}}


class Noise(gymnasium.Env):
    """Fills both sides' buffers."""

    observation_space = gymnasium.spaces.Box(-1, 1, (OBSERVATION_SIZE,))

    def __init__(self, continuous: bool) -> None:
        self.action_space = gymnasium.spaces.Box(-1, 1, (2,)) if continuous else gymnasium.spaces.Discrete(9)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        return self.step(None)[0], {}

    def step(self, action):
        values = self.np_random.random(OBSERVATION_SIZE + 1, np.float32)
        return values[1:], float(values[0]), False, False, {}


gymnasium.register("Noise-v0", Noise, max_episode_steps=100)


def our_updates(continuous: bool, **settings) -> Callable[[int], None]:
    environment = GymnasiumEnvironment("Noise-v0", 50, arguments={"continuous": continuous})
    actor = Actor({"batch_size": BATCH, "warmup": ROWS, "gamma": 0.99, **settings}, environment.spec)
    TrainingLoop(actor, environment).run(ROWS)

    def update(times: int) -> None:
        for _ in range(times):
            assert actor.learn()

    return update


def their_updates(algorithm, continuous: bool, widths: list[int], device: str) -> Callable[[int], None]:
    model = algorithm(
        "MlpPolicy",
        gymnasium.make("Noise-v0", continuous=continuous),
        buffer_size=ROWS,
        learning_starts=ROWS,
        batch_size=BATCH,
        policy_kwargs={"net_arch": widths, **FUSED},
        device=device,
    )
    model.set_logger(Logger(None, []))
    model.learn(ROWS)
    return lambda times: model.train(times, BATCH)


def measure(device: str = "cpu", cuda_graphs: bool = False) -> dict[str, tuple[float, float]]:
    """Updates a second, ours and theirs."""
    ours = partial(our_updates, device=device, cuda_graphs=cuda_graphs)
    dqn = (
        ours(False, learning_scheme="DQN", huber=True, max_grad_norm=10),
        their_updates(DQN, False, [64, 128], device),
    )
    td3 = ours(True, learning_scheme="TD3", weight_decay=0), their_updates(TD3, True, [400, 300], device)
    usual = torch.get_num_threads()
    try:
        return {"dqn": alternate(*dqn, times=1000), "td3": alternate(*td3, times=200)}
    finally:
        torch.set_num_threads(usual)


def alternate(*sides: Callable[[int], None], times: int) -> tuple[float, float]:
    choices = [threads for threads in (1, 2, 4, 8) if threads <= (os.cpu_count() or 1)]
    rounds = [[[rate(side, times, threads) for threads in choices] for side in sides] for _ in range(ROUNDS)]
    ours, theirs = (max(map(statistics.median, zip(*of_side, strict=True))) for of_side in zip(*rounds, strict=True))
    return ours, theirs


def rate(update: Callable[[int], None], times: int, threads: int) -> float:
    torch.set_num_threads(threads)
    start = time.perf_counter()
    update(times)
    if torch.cuda.is_initialized():
        torch.cuda.synchronize()
    return times / (time.perf_counter() - start)
