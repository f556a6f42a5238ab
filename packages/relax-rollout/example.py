"""Read prompts from a CSV file, and score made-up responses with a built-in reward and with a function."""

import asyncio
from pathlib import Path
from tempfile import TemporaryDirectory

from transformers import ByT5Tokenizer

from relax_core import Prompt, Sample
from relax_rollout import DataConfig, RewardConfig, Rewards, load_data

CSV = 'question,answer\nWhat is 3 + 4?,007\nWhat is 10 * 100?,"1,000"\n'
RESPONSES = ["It is 7.", "Perhaps 100, or so I think."]


def brevity(sample: Sample) -> float:
    return 1 / len(sample.response.split())


async def generate(prompt: Prompt, response: str) -> Sample:
    """Stands in for an inference engine."""
    sample = Sample.from_prompt(prompt)
    sample.response = response
    return sample


async def main() -> None:
    with TemporaryDirectory() as folder:
        (file := Path(folder, "sums.csv")).write_text(CSV)
        config = DataConfig(prompt_data=str(file), input_key="question", label_key="answer")
        # This tokenizer works on bytes, so it has no files to download.
        prompts = list(load_data(config, ByT5Tokenizer(), seed=0, max_prompt_tokens=256).prompts())

    for name, rewards in {
        "gsm8k": Rewards(RewardConfig(rm_type="gsm8k")),
        "brevity": Rewards(RewardConfig(), function=brevity),
    }.items():
        rewards.check(prompts)
        for sample in await rewards.score(list(map(generate, prompts, RESPONSES))):
            print(f"{name}: {sample.reward:.2f} for {sample.response!r}, with the label {sample.label}")
        await rewards.close()


if __name__ == "__main__":
    asyncio.run(main())
