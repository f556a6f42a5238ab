"""Training seconds to a held-out score, by how prompts are chosen: uv run benchmarks/llm_curriculum.py

One shuffled file holds equal thirds of easy, learnable and hopeless prompts, and no prompt comes twice. They ask to
repeat a sentence, to add up digits and to multiply, so their wording tells them apart, and their source does not.
The model comes from recipes/warm-start.yaml, and the arms have the settings of the recipe that follows it.

The sampler's arm goes first. The seconds of its --steps are the budget at which all final scores are taken. An arm
that is short of the goal trains on, up to twice the budget. Loading and evaluation are not timed, and the time to the
goal is interpolated between evaluations. The ratio is of the totals, against the fastest other arm.
"""

import argparse
import asyncio
import json
import random
import subprocess
import sys
from dataclasses import dataclass, field
from itertools import pairwise
from math import inf
from pathlib import Path
from statistics import fmean
from tempfile import TemporaryDirectory
from time import perf_counter

from llm_workloads import GROUP, SMALL_MODEL, alone
from relax_app.layering import compose
from relax_rollout.data.tasks import generate_rows
from runkit import Layer

ROOT = Path(__file__).parents[1]
THIRD, HELD_OUT, EVALUATIONS = 1000, 100, 8
OURS = "pass-rate"


def arms(prompts: int) -> dict[str, dict]:
    """With three times the prompts, a uniform step has as many learnable ones as a perfect sampler's."""
    return {
        OURS: {"rollout_batch_size": prompts, "prompt_sampler": "pass-rate"},
        "uniform": {"rollout_batch_size": prompts},
        "uniform x3": {"rollout_batch_size": 3 * prompts},
        "dynamic": {"rollout_batch_size": prompts, "dynamic_sampling": True, "over_sampling_batch_size": 2 * prompts},
    }


def row(label: object, *turns: str) -> dict:
    messages = [{"role": ("user", "assistant")[index % 2], "content": text} for index, text in enumerate(turns)]
    return {"input": messages, "label": str(label)}


def easy(number: int) -> dict:
    """Two worked examples show the form of the answer."""
    sentences = [f"The door has number {each}." for each in (31_725, 58_649, number)]
    turns = [turn for sentence in sentences for turn in (f"Repeat: {sentence}", sentence)]
    return row(number, *turns[:-1])


def learnable(task: str, count: int) -> list[dict]:
    return [row(each["label"], each["input"]) for each in generate_rows(task)[:count]]


def hopeless(number: int) -> dict:
    return row(number * 7919, f"What is {number} * 7919?")


def warm_start(args: argparse.Namespace, folder: Path) -> str:
    """Returns the model that every arm starts from."""
    command = [sys.executable, ROOT / "apps/train_llm.py", "--config", ROOT / "recipes/warm-start.yaml"]
    command += ["--hf-checkpoint", args.model, "--device", args.device]
    subprocess.run([*command, "--save", folder / "run", "--save-hf", folder / "model"], check=True, stdout=sys.stderr)
    return str(folder / "model")


def write_data(folder: Path) -> dict:
    """Returns the settings that name the files."""
    numbers = random.Random(0).sample(range(10_000, 100_000), THIRD + 20)
    files = {
        "mixed": [*map(easy, numbers[:THIRD]), *learnable("digit-sums", THIRD), *map(hopeless, numbers[:THIRD])],
        "learnable": learnable("digit-sums/heldout", HELD_OUT),
        "easy": list(map(easy, numbers[THIRD:])),
    }
    for name, rows in files.items():
        (folder / f"{name}.json").write_text(json.dumps(rows))
    paths = {name: str(folder / f"{name}.json") for name in files}
    return {"prompt_data": paths.pop("mixed"), "eval_prompt_data": paths}


@dataclass
class Result:
    curve: list[tuple[float, float]] = field(default_factory=list)
    """Training seconds, and the score on the learnable held-out prompts after them."""
    budget: float = inf
    final: dict[str, float] = field(default_factory=dict)
    """The scores at the budget. That on the easy prompts shows forgetting."""
    steps: int = 0
    """Within the budget."""

    def seconds_to(self, goal: float) -> float:
        for (began, before), (ended, after) in pairwise(self.curve):
            if before < goal <= after:
                return began + (ended - began) * (goal - before) / (after - before)
        return inf


def train(settings: dict, goal: float, steps: int, budget: float | None) -> Result:
    """With no budget, it is what `steps` take."""
    from relax_app.plan import make_plan
    from relax_core import RunState

    async def run() -> Result:
        state, result, seconds = RunState(), Result(), 0.0
        async with make_plan(compose(None, Layer(settings, "the benchmark"))).job.running() as controller:
            while True:
                spent = seconds / budget if budget else state.step / steps
                if spent * EVALUATIONS >= len(result.curve):
                    scores = await controller.evaluate()
                    result.curve.append((seconds, scores["eval/learnable"]))
                    if spent >= 1 and not result.final:
                        result.budget, result.final, result.steps = seconds, scores, state.step
                    if spent >= 2 or (result.final and result.seconds_to(goal) < inf):
                        return result
                began = perf_counter()
                state, _, _ = await controller.step(state)
                seconds += perf_counter() - began

    return asyncio.run(run())


def shared_settings(args: argparse.Namespace, folder: Path) -> dict:
    return write_data(folder) | {
        "hf_checkpoint": warm_start(args, folder),
        "device": args.device,
        "apply_chat_template": True,
        "rm_type": "gsm8k",
        "lr": 1e-5,
        "n_samples_per_prompt": GROUP,
        "rollout_max_response_len": args.response_len,
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=SMALL_MODEL)
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cpu")
    parser.add_argument("--seeds", type=int, nargs="+", default=[0, 1, 2])
    parser.add_argument("--goal", type=float, default=0.7, help="On the learnable held-out prompts.")
    parser.add_argument("--steps", type=int, default=24, help="Of the sampler's arm.")
    parser.add_argument("--prompts", type=int, default=8, help="In a step.")
    parser.add_argument("--response-len", type=int, default=40, help="Hopeless prompts use most of it.")
    args = parser.parse_args()

    times: dict[str, list[float]] = {arm: [] for arm in arms(args.prompts)}
    finals: dict[str, list[float]] = {arm: [] for arm in times}
    print(f"{'seed':<6}{'arm':<12}{f's to {args.goal}':>9}{'budget':>8}{'final':>7}{'easy':>6}{'steps':>7}")
    with TemporaryDirectory() as folder:
        shared = shared_settings(args, Path(folder))
        for seed in args.seeds:
            budget = None
            for arm, own in arms(args.prompts).items():
                result = alone(train, shared | own | {"seed": seed}, args.goal, args.steps, budget)
                budget, seconds = budget or result.budget, result.seconds_to(args.goal)
                # A peer that misses the goal is counted as having reached it when it stopped.
                times[arm].append(seconds if arm == OURS else min(seconds, result.curve[-1][0]))
                finals[arm].append(result.final["eval/learnable"])
                scores = f"{finals[arm][-1]:>7.2f}{result.final['eval/easy']:>6.2f}"
                print(f"{seed:<6}{arm:<12}{seconds:>9.1f}{result.budget:>8.1f}{scores}{result.steps:>7}", flush=True)
    ours, final = sum(times.pop(OURS)), fmean(finals.pop(OURS))
    ratios = {
        "curriculum": min(map(sum, times.values())) / ours,
        "curriculum_final_score": final / max(*map(fmean, finals.values()), 1 / HELD_OUT),
    }
    print(json.dumps({"ratios": {name: round(ratio, 2) for name, ratio in ratios.items()}}))


if __name__ == "__main__":
    main()
