"""Learners beside Stable-Baselines3's. DQN and TD3 update on batches of 64 from a buffer of 31-float observations.

Both sides have the same layers and Huber or squared loss, and DQN clips its gradient on both. Sampling is timed.
Stable-Baselines3 gets fused Adam and many updates a call. Each side runs on its best number of threads.
"""

import math
import os
import statistics
import time
from collections.abc import Callable
from functools import partial

import gymnasium
import numpy as np
import torch
from stable_baselines3 import DQN, PPO, TD3
from stable_baselines3.common.env_util import make_vec_env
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


def measure_dqn(device: str, cuda_graphs: bool) -> dict[str, tuple[float, float]]:
    """Updates a second, ours and theirs."""
    ours = our_updates(
        False, learning_scheme="DQN", huber=True, max_grad_norm=10, device=device, cuda_graphs=cuda_graphs
    )
    return {"dqn": alternate(ours, their_updates(DQN, False, [64, 128], device), times=1000)}


def measure_td3(device: str, cuda_graphs: bool) -> dict[str, tuple[float, float]]:
    ours = our_updates(True, learning_scheme="TD3", weight_decay=0, device=device, cuda_graphs=cuda_graphs)
    return {"td3": alternate(ours, their_updates(TD3, True, [400, 300], device), times=200)}


def measure_ppo(device: str, cuda_graphs: bool) -> dict[str, tuple[float, float]]:
    """Frames of CartPole a second, with acting and the task's own steps, at Stable-Baselines3's default settings."""
    worlds, length = 8, 2048
    settings = {"learning_scheme": "IPPO", "rollout_length": length, "batch_size": 64, "ppo_epochs": 10, "lr": 3e-4}
    settings |= {"gamma": 0.99, "entropy_coef": 0, "max_grad_norm": 0.5, "weight_decay": 0, "hidden_sizes": [64, 64]}
    environment = GymnasiumEnvironment("CartPole-v1", worlds)
    loop = TrainingLoop(
        Actor(settings | {"device": device, "cuda_graphs": cuda_graphs}, environment.spec), environment
    )
    networks = {"activation_fn": torch.nn.ReLU, **FUSED}
    model = PPO(
        "MlpPolicy", make_vec_env("CartPole-v1", worlds), n_steps=length, policy_kwargs=networks, device=device
    )

    def ours(frames: int) -> None:
        # An episode's final observation is one of our steps, but no frame.
        updates, steps, episodes = loop.actor.updates, loop.actor.steps, loop.episodes
        loop.run(
            math.inf,
            lambda: loop.actor.updates > updates and loop.actor.steps - steps - (loop.episodes - episodes) >= frames,
        )

    return {"ppo": alternate(ours, partial(model.learn, reset_num_timesteps=False), times=worlds * length)}


def alternate(*sides: Callable[[int], object], times: int) -> tuple[float, float]:
    usual, choices = torch.get_num_threads(), [threads for threads in (1, 2, 4, 8) if threads <= (os.cpu_count() or 1)]
    try:
        rounds = [[[rate(side, times, threads) for threads in choices] for side in sides] for _ in range(ROUNDS)]
    finally:
        torch.set_num_threads(usual)
    ours, theirs = (max(map(statistics.median, zip(*of_side, strict=True))) for of_side in zip(*rounds, strict=True))
    return ours, theirs


def rate(update: Callable[[int], object], times: int, threads: int) -> float:
    torch.set_num_threads(threads)
    start = time.perf_counter()
    update(times)
    if torch.cuda.is_initialized():
        torch.cuda.synchronize()
    return times / (time.perf_counter() - start)
