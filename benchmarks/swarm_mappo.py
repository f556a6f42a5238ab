"""Seconds until MAPPO reaches a held-out return on VMAS's navigation and balance, beside BenchMARL's.

Ours runs the recipes. BenchMARL tries the recipe's settings and its own tuned ones on the first seed, and keeps the
fastest. Both are scored on the same 200 episodes, as often as their batches allow. The result is the lesser ratio.
"""

import json
import math
import os
import shutil
import statistics
import subprocess

from runkit import Layer
from swarm_app.layering import compose
from swarm_time_to_score import ROOT, seconds_to

TARGETS = {"navigation": 1.0, "balance": 50.0}
SEEDS = range(3)
EVALUATE_EVERY = 20_480


def as_benchmarl(task: str) -> tuple[dict[str, object], int]:
    """The recipe's settings in swarm_benchmarl.py's terms, and its frames."""
    config = compose(ROOT / f"recipes/vmas-{task}.yaml", Layer({}, "the benchmark"))
    settings = {
        "worlds": config.num_worlds,
        "frames_per_batch": config.num_worlds * config.rollout_length,
        "passes": config.ppo_epochs,
        "minibatch_size": config.batch_size // config.simulator_arguments["n_agents"],
        "clip": config.clip_range,
        "entropy": config.entropy_coef,
        "activation": "ReLU",
        "continuous": config.continuous,
    }
    same = ("lr", "gamma", "gae_lambda", "max_grad_norm", "hidden_sizes")
    return settings | {key: getattr(config, key) for key in same}, config.num_steps


def their_run(task: str, seed: int, settings: dict[str, object], frames: int, *flags: object) -> dict[str, float]:
    """BenchMARL's last evaluation."""
    command = [shutil.which("uv") or ROOT / ".tools/bin/uv", "run", "--quiet", "--no-config", "--script"]
    command += [ROOT / "benchmarks/swarm_benchmarl.py", task, "--seed", seed, "--frames", frames, *flags]
    output = subprocess.check_output(
        [*map(str, command), "--settings", json.dumps(settings)], stderr=subprocess.DEVNULL
    )
    return json.loads(output.splitlines()[-1])


def their_seconds(task: str, seed: int, settings: dict[str, object], frames: int, most: float = math.inf) -> float:
    """A seed that ends short of the target counts as reaching it at its last step."""
    flags = ("--target", TARGETS[task], "--max-seconds", most, "--evaluate-every", EVALUATE_EVERY)
    return their_run(task, seed, settings, frames, *flags)["seconds"]


def rates(task: str) -> tuple[float, float]:
    (same, frames), cores = as_benchmarl(task), {"threads": os.cpu_count()}
    first, best = math.inf, same
    for settings in (same, same | cores, cores):
        if (seconds := their_seconds(task, SEEDS[0], settings, frames, first)) < first:
            first, best = seconds, settings
    theirs, ours = [first], []
    for seed in SEEDS:
        goal = ("eval/return", TARGETS[task], f"vmas-{task}.yaml")
        ours.append(seconds_to(*goal, seed=seed, eval_interval=EVALUATE_EVERY, eval_episodes=200))
        theirs += [their_seconds(task, seed, best, frames)] if seed != SEEDS[0] else []
    for side, seconds in (("ours", ours), (f"theirs, with {best}", theirs)):
        print(f"  {task}, seconds to {TARGETS[task]:g}: {', '.join(f'{each:.1f}' for each in seconds)} ({side})")
    return 3600 / statistics.mean(ours), 3600 / statistics.mean(theirs)


def measure() -> dict[str, tuple[float, float]]:
    """Solutions an hour at the mean time, ours and theirs."""
    return {"mappo": min(map(rates, TARGETS), key=lambda pair: pair[0] / pair[1])}
