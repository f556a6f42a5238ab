"""A judge's balanced accuracy on sums: uv run benchmarks/judge_accuracy.py [--config recipes/judge.yaml]

Each held-out question gets one right and one wrong answer, in the same wording. Half of the wrong ones are slips of 1
or 10, and half are any other sum. An unreadable verdict counts as a mistake. A judge that guesses scores 0.5.
"""

import argparse
import asyncio
import json
import random
from pathlib import Path

from relax_app.layering import compose
from relax_backends import EmbeddedEngine, EngineConfig, ModelConfig, Policy, inspect_model
from relax_core import Prompt, Sample
from relax_rollout import RewardConfig, Rewards
from relax_rollout.chat.template import ChatTemplate
from relax_rollout.data.tasks import generate_rows
from relax_rollout.genrm import GenRM
from runkit import Layer

RECIPE = Path(__file__).parents[1] / "recipes" / "judge.yaml"
WORDINGS = ("{sum}", "{a} + {b} = {sum}", "The sum of {a} and {b} is {sum}.", "The answer is {sum}.")


def answers(questions: int) -> list[Sample]:
    """Right and wrong in turn."""
    rng, samples = random.Random(0), []
    for index, row in enumerate(generate_rows("sums/heldout")[:questions]):
        right, wording = int(row["label"]), rng.choice(WORDINGS)
        others = [number for number in range(20, 199) if number != right]
        wrong = right + rng.choice([-10, -1, 1, 10]) if index % 2 else rng.choice(others)
        a, b = row["input"].removeprefix("What is ").removesuffix("?").split(" + ")
        for value in (right, wrong):
            samples.append(Sample.from_prompt(Prompt(tokens=[], text=row["input"], label=row["label"])))
            samples[-1].response = wording.format(a=a, b=b, sum=value)
    return samples


async def verdicts(config: RewardConfig, samples: list[Sample]) -> list[float | None]:
    spec = inspect_model(ModelConfig(hf_checkpoint=config.genrm_model_path), setting="genrm_model_path")
    engine = EmbeddedEngine(Policy(spec), EngineConfig())
    judge = GenRM(engine, spec.tokenizer, config.judge_sampling, ChatTemplate(spec.tokenizer).render)
    rewards = Rewards(config.model_copy(update={"rm_type": "genrm", "custom_rm_path": None, "reward_parts": []}))
    rewards.use_judge(judge.judge)
    try:
        scored = await rewards.score([asyncio.sleep(0, sample) for sample in samples])
    finally:
        await rewards.close()
        await judge.close()
    return [None if sample.error else sample.reward for sample in scored]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--config", type=Path, default=RECIPE, help="settings with a judge")
    parser.add_argument("--questions", type=int, default=200, choices=range(1, 201), metavar="1..200")
    options = parser.parse_args()
    config = RewardConfig.part_of(compose(options.config, Layer({}, "flags")))
    if not config.genrm_model_path:
        parser.error(f"{options.config} sets no genrm_model_path")
    scores = asyncio.run(verdicts(config, answers(options.questions)))

    middle = (min(config.genrm_verdicts.values()) + max(config.genrm_verdicts.values())) / 2
    tallies = {}
    print(f"{'answers':8} {'accepted':>9} {'rejected':>9} {'unreadable':>11}")
    for kind, own in (("right", scores[::2]), ("wrong", scores[1::2])):
        accepted, unreadable = sum(score > middle for score in own if score is not None), own.count(None)
        tallies[kind] = {"accepted": accepted, "rejected": len(own) - accepted - unreadable, "unreadable": unreadable}
        print(f"{kind:8} {accepted:9} {tallies[kind]['rejected']:9} {unreadable:11}")
    accuracy = (tallies["right"]["accepted"] + tallies["wrong"]["rejected"]) / len(scores)
    print(json.dumps({"judge": config.genrm_model_path, "balanced_accuracy": accuracy, **tallies}))


if __name__ == "__main__":
    main()
