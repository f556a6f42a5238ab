"""Seconds of training until CartPole is solved, beside Stable-Baselines3's DQN with the RL Zoo's tuned settings.

Ours runs recipes/cartpole.yaml. Every 1,000 steps each side's greedy policy plays the same 20 held-out episodes, off
the clock, and a mean return of 475 solves the task. Each side has one thread, which suits both best.
"""

import statistics
import time
from collections.abc import Callable
from pathlib import Path

import torch
from stable_baselines3 import DQN
from stable_baselines3.common.callbacks import BaseCallback

from gsp_agents import Actor, ActorConfig, GymnasiumEnvironment, TrainingLoop, evaluate
from runkit import Layer
from swarm_app.layering import compose

TASK, SOLVED, CHECK_EVERY, EPISODES = "CartPole-v1", 475, 1000, 20
SEEDS = range(5)
RECIPE = Path(__file__).parents[1] / "recipes/cartpole.yaml"
ZOO_STEPS = 50_000
ZOO = {
    "learning_rate": 2.3e-3,
    "batch_size": 64,
    "buffer_size": 100_000,
    "learning_starts": 1000,
    "gamma": 0.99,
    "target_update_interval": 10,
    "train_freq": 256,
    "gradient_steps": 128,
    "exploration_fraction": 0.16,
    "exploration_final_eps": 0.04,
    "policy_kwargs": {"net_arch": [256, 256], "optimizer_kwargs": {"fused": True}},
}


class Referee:
    def __init__(self) -> None:
        self._environment = GymnasiumEnvironment(TASK, EPISODES)
        self.seconds, self._since = 0.0, time.perf_counter()

    def solved(self, policy: Callable) -> bool:
        self.seconds += time.perf_counter() - self._since
        score = evaluate(policy, self._environment).returns.mean()
        self._since = time.perf_counter()
        return score >= SOLVED


def our_seconds(**chosen: object) -> float:
    recipe = dict(compose(RECIPE, Layer({}, "the benchmark")))
    settings = {key: value for key, value in recipe.items() if key in ActorConfig.model_fields}
    environment = GymnasiumEnvironment(TASK, recipe["num_worlds"])
    loop = TrainingLoop(Actor(settings | chosen, environment.spec), environment)
    referee = Referee()
    for steps in range(CHECK_EVERY, recipe["num_steps"] + 1, CHECK_EVERY):
        loop.run(steps)
        if referee.solved(loop.actor.team(EPISODES)):
            return referee.seconds
    return float("inf")


def their_seconds(seed: int, device: str) -> float:
    """A seed that is never solved counts as solved at its last step."""
    model = DQN("MlpPolicy", TASK, seed=seed, device=device, **ZOO)

    def greedy(step):
        return model.predict(step.observation[:, 0], deterministic=True)[0][:, None]

    class UntilSolved(BaseCallback):
        def _on_step(self) -> bool:
            return bool(self.num_timesteps % CHECK_EVERY) or not referee.solved(greedy)

    referee = Referee()
    model.learn(ZOO_STEPS, UntilSolved())
    return referee.seconds


def measure(device: str = "cpu", cuda_graphs: bool = False) -> dict[str, tuple[float, float]]:
    """Solutions an hour at the median seed's time, ours and theirs."""
    usual = torch.get_num_threads()
    torch.set_num_threads(1)
    try:
        pairs = [
            (our_seconds(seed=seed, device=device, cuda_graphs=cuda_graphs), their_seconds(seed, device))
            for seed in SEEDS
        ]
    finally:
        torch.set_num_threads(usual)
    ours, theirs = zip(*pairs, strict=True)
    for side, seconds in (("ours", ours), ("theirs", theirs)):
        print(f"  seconds to solve, {side}: {', '.join(f'{each:.1f}' for each in seconds)}")
    return {"cartpole": (3600 / statistics.median(ours), 3600 / statistics.median(theirs))}
