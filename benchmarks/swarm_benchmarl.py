# /// script
# requires-python = ">=3.11"
# dependencies = ["benchmarl==1.5.2", "torch==2.13.0", "torchrl==0.11.1", "vmas==1.5.2"]
# ///
"""Trains BenchMARL's MAPPO on a VMAS task, and prints a JSON line for each evaluation.

BenchMARL needs older av and tensordict than the workspace has, so this script has an environment of its own and
imports nothing of ours. Its deterministic policy plays, off the clock, the episodes that `--simulator vmas:TASK` holds
out for seed 0 in as many worlds. The clock starts once the experiment is built. BenchMARL logs, renders and saves
nothing, and it gets fused Adam and unchecked distributions, which are faster than its defaults.
"""

import argparse
import json
import logging
import math
import os
import sys
import tempfile
import time
from dataclasses import dataclass

os.environ["TQDM_DISABLE"] = "1"

import torch
import vmas
from benchmarl.algorithms import MappoConfig
from benchmarl.environments import VmasTask
from benchmarl.experiment import Callback, Experiment, ExperimentConfig
from benchmarl.models import MlpConfig
from tensordict import TensorDict
from torchrl.envs import ExplorationType, set_exploration_type
from vmas.simulator.environment import Environment

TASKS = ("navigation", "balance", "transport")
HELD_OUT_SEED = 2**31  # The seed that our adapter gives VMAS for held-out seed 0.
GROUP = "agents"


@dataclass(frozen=True)
class Settings:
    """The defaults are BenchMARL's fine_tuned/vmas configuration. It has no learning rate schedule."""

    worlds: int = 600
    frames_per_batch: int = 60_000
    """A frame is one step of one world, with all its agents."""
    passes: int = 45
    minibatch_size: int = 4096
    """In frames."""
    lr: float = 5e-5
    gamma: float = 0.9
    gae_lambda: float = 0.9
    clip: float = 0.2
    entropy: float = 0.0
    max_grad_norm: float = 5.0
    hidden_sizes: tuple[int, ...] = (256, 256)
    activation: str = "Tanh"
    """A class in torch.nn."""
    continuous: bool = True
    threads: int = 1


class Referee(Callback):
    """Keeps the training clock, scores the policy, and ends the process at the target or the time cap."""

    def __init__(self, arguments: argparse.Namespace) -> None:
        super().__init__()
        self._arguments = arguments
        self._seconds = self._cpu_seconds = 0.0
        self._scored_at = 0

    def start_clock(self) -> None:
        self._since, self._cpu_since = time.perf_counter(), time.process_time()

    def on_train_end(self, training_td: TensorDict, group: str) -> None:
        self._seconds += time.perf_counter() - self._since
        self._cpu_seconds += time.process_time() - self._cpu_since
        arguments, frames = self._arguments, self.experiment.total_frames
        last = frames >= arguments.frames or self._seconds >= arguments.max_seconds
        if last or frames - self._scored_at >= arguments.evaluate_every:
            self._scored_at, score = frames, self._evaluate()
            seconds = {"seconds": round(self._seconds, 3), "cpu_seconds": round(self._cpu_seconds, 3)}
            print(json.dumps({"frames": frames, **seconds, "return": score}), flush=True)
            if last or score >= arguments.target:
                sys.exit()
        self.start_clock()

    def _evaluate(self) -> float:
        # All VMAS environments share one random state, so seeding this one would also reseed the training worlds.
        training_state = list(Environment.vmas_random_state)
        try:
            with torch.random.fork_rng([]), torch.no_grad(), set_exploration_type(ExplorationType.DETERMINISTIC):
                return self._play()
        finally:
            Environment.vmas_random_state[:] = training_state

    def _play(self) -> float:
        """The mean over episodes of the sum over steps of the agents' mean reward."""
        experiment, episodes = self.experiment, self._arguments.episodes
        environment = vmas.make_env(
            self._arguments.task,
            num_envs=episodes,
            continuous_actions=experiment.continuous_actions,
            clamp_actions=True,
            **experiment.task.config,
        )
        observations = environment.reset(seed=HELD_OUT_SEED)
        returns, running = torch.zeros(episodes, dtype=torch.float64), torch.ones(episodes, dtype=torch.bool)
        while running.any():
            agents = TensorDict({"observation": torch.stack(observations, dim=1)}, [episodes, len(observations)])
            actions = experiment.policy(TensorDict({GROUP: agents}, [episodes]))[GROUP, "action"]
            observations, rewards, done, _ = environment.step(list(actions.unbind(1)))
            returns += torch.stack(rewards).mean(dim=0).where(running, 0)
            running &= ~done
        return returns.mean().item()


def make_experiment(arguments: argparse.Namespace, folder: str, referee: Referee) -> Experiment:
    settings: Settings = arguments.settings
    config = ExperimentConfig.get_from_yaml()
    config.max_n_frames = math.ceil(arguments.frames / settings.frames_per_batch) * settings.frames_per_batch
    config.on_policy_n_envs_per_worker = settings.worlds
    config.on_policy_collected_frames_per_batch = settings.frames_per_batch
    config.on_policy_n_minibatch_iters = settings.passes
    config.on_policy_minibatch_size = settings.minibatch_size
    config.lr, config.gamma, config.clip_grad_val = settings.lr, settings.gamma, settings.max_grad_norm
    config.prefer_continuous_actions = settings.continuous
    config.adam_extra_kwargs = {"fused": True}
    config.evaluation = config.render = config.create_json = False
    config.loggers, config.save_folder = [], folder

    algorithm = MappoConfig.get_from_yaml()
    algorithm.lmbda = settings.gae_lambda
    algorithm.clip_epsilon, algorithm.entropy_coef = settings.clip, settings.entropy

    model = MlpConfig.get_from_yaml()
    model.num_cells, model.activation_class = list(settings.hidden_sizes), getattr(torch.nn, settings.activation)

    task = VmasTask[arguments.task.upper()].get_from_yaml()
    experiment = Experiment(task, algorithm, model, arguments.seed, config, callbacks=[referee])
    # It would summarise each batch even with no logger.
    experiment.logger.log_collection = lambda *_, **__: 0.0
    return experiment


def parse_settings(text: str) -> Settings:
    try:
        settings = Settings(**json.loads(text))
    except (TypeError, ValueError) as error:
        raise argparse.ArgumentTypeError(f"{error}. The keys are {', '.join(vars(Settings()))}") from None
    if settings.frames_per_batch % settings.worlds:
        raise argparse.ArgumentTypeError("frames_per_batch must be a multiple of worlds")
    return settings


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("task", choices=TASKS)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--frames", type=int, required=True, help="rounded up to whole batches")
    parser.add_argument("--settings", type=parse_settings, default=Settings(), help=f"JSON changes to {Settings()}")
    parser.add_argument("--episodes", type=int, default=200, help="held-out episodes in an evaluation")
    parser.add_argument("--evaluate-every", type=int, default=0, help="frames between evaluations; 0 is each batch")
    parser.add_argument("--target", type=float, default=math.inf, help="stop at this return")
    parser.add_argument("--max-seconds", type=float, default=math.inf, help="stop after the batch that passes this")
    arguments = parser.parse_args()

    torch.set_num_threads(arguments.settings.threads)
    torch.distributions.Distribution.set_default_validate_args(False)
    logging.getLogger("torchrl").setLevel(logging.WARNING)  # It logs to standard output.
    referee = Referee(arguments)
    with tempfile.TemporaryDirectory() as folder:
        experiment = make_experiment(arguments, folder, referee)
        referee.start_clock()
        experiment.run()


if __name__ == "__main__":
    main()
