"""Training seconds to a held-out score, by how prompts are chosen: uv run benchmarks/llm_curriculum.py

One shuffled file holds equal thirds of easy, learnable and hopeless prompts, and no prompt comes twice. They ask to
repeat a sentence, to name a digit and to multiply, so their wording tells them apart, and their source does not. Every
arm trains for the same seconds, at the same rate, and is evaluated every few of them. That and loading are not timed.
The time to the goal is interpolated between evaluations. The ratio is of the totals, against the fastest other arm.
"""

import argparse
import asyncio
import json
import random
from collections.abc import Callable
from dataclasses import dataclass, field
from itertools import pairwise
from pathlib import Path
from statistics import fmean
from tempfile import TemporaryDirectory
from time import perf_counter

from llm_workloads import GROUP, SMALL_MODEL, alone
from relax_app.layering import compose
from runkit import Layer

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


def after_examples(exchange: Callable[[int], tuple[str, str]], number: int) -> dict:
    """Two worked examples show the form of the answer. Its last word is the label."""
    question, answer = exchange(number)
    return row(answer.split()[-1].rstrip("."), *exchange(31_725), *exchange(58_649), question)


def easy(number: int) -> dict:
    return after_examples(lambda n: (f"Repeat: The door has number {n}.", f"The door has number {n}."), number)


def learnable(number: int) -> dict:
    def exchange(n: int) -> tuple[str, str]:
        digit = f"{('second', 'third', 'fourth')[n % 3]} digit of {n}"
        return f"What is the {digit}?", f"The {digit} is {str(n)[1 + n % 3]}."

    return after_examples(exchange, number)


def hopeless(number: int) -> dict:
    return row(number * 7919, f"What is {number} * 7919?")


def write_data(folder: Path) -> dict:
    """Returns the settings that name the files."""
    numbers = random.Random(0).sample(range(10_000, 100_000), THIRD + HELD_OUT)
    files = {
        "mixed": [kind(number) for kind in (easy, learnable, hopeless) for number in numbers[:THIRD]],
        "learnable": list(map(learnable, numbers[THIRD:])),
        "easy": list(map(easy, numbers[-20:])),
    }
    for name, rows in files.items():
        (folder / f"{name}.json").write_text(json.dumps(rows))
    paths = {name: str(folder / f"{name}.json") for name in files}
    return {"prompt_data": paths.pop("mixed"), "eval_prompt_data": paths}


@dataclass
class Result:
    curve: list[tuple[float, float]] = field(default_factory=list)
    """Training seconds, and the score on the learnable held-out prompts after them."""
    easy: float = 0.0
    """The last score on the easy ones, which shows forgetting."""
    steps: int = 0
    tokens: int = 0

    def seconds_to(self, goal: float) -> float | None:
        for (began, before), (ended, after) in pairwise(self.curve):
            if before < goal <= after:
                return began + (ended - began) * (goal - before) / (after - before)
        return None


def train(settings: dict, budget: float) -> Result:
    from relax_app.plan import make_plan
    from relax_core import RunState

    async def steps() -> Result:
        state, result, seconds = RunState(), Result(), 0.0
        async with make_plan(compose(None, Layer(settings, "the benchmark"))).job.running() as controller:
            while True:
                scores = await controller.evaluate()
                result.curve.append((seconds, scores["eval/learnable"]))
                result.easy, result.steps = scores["eval/easy"], state.step
                if seconds >= budget:
                    return result
                until = min(budget, seconds + budget / EVALUATIONS)
                while seconds < until:
                    began = perf_counter()
                    state, metrics, _ = await controller.step(state)
                    seconds += perf_counter() - began
                    result.tokens += metrics["rollout/response_tokens"]

    return asyncio.run(steps())


def shared_settings(args: argparse.Namespace, folder: Path) -> dict:
    return write_data(folder) | {
        "hf_checkpoint": args.model,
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
    parser.add_argument("--goal", type=float, default=0.55, help="On the learnable held-out prompts.")
    parser.add_argument("--seconds", type=float, default=85, help="Of training, for each arm and seed.")
    parser.add_argument("--prompts", type=int, default=4, help="In a step.")
    parser.add_argument("--response-len", type=int, default=32, help="Hopeless prompts use most of it.")
    args = parser.parse_args()

    times: dict[str, list[float]] = {arm: [] for arm in arms(args.prompts)}
    finals: dict[str, list[float]] = {arm: [] for arm in times}
    print(f"{'seed':<6}{'arm':<12}{f's to {args.goal}':>9}{'final':>7}{'easy':>6}{'steps':>7}{'tokens':>8}")
    with TemporaryDirectory() as folder:
        shared = shared_settings(args, Path(folder))
        for seed in args.seeds:
            for arm, own in arms(args.prompts).items():
                result = alone(train, shared | own | {"seed": seed}, args.seconds)
                (trained, final), reached = result.curve[-1], result.seconds_to(args.goal)
                times[arm].append(reached or trained)
                finals[arm].append(final)
                note = "" if reached else "  never reached it, so its time is a lower bound"
                figures = f"{times[arm][-1]:>9.1f}{final:>7.2f}{result.easy:>6.2f}{result.steps:>7}{result.tokens:>8}"
                print(f"{seed:<6}{arm:<12}{figures}{note}", flush=True)
    ours, final = sum(times.pop(OURS)), fmean(finals.pop(OURS))
    ratios = {
        "curriculum": min(map(sum, times.values())) / ours,
        "curriculum_final_score": final / max(*map(fmean, finals.values()), 1 / HELD_OUT),
    }
    print(json.dumps({"ratios": {name: round(ratio, 2) for name, ratio in ratios.items()}}))


if __name__ == "__main__":
    main()
