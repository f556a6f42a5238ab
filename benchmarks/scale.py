"""Time and memory at ten times the usual size, one setting at a time: uv run benchmarks/scale.py

Each run is a whole `train()` in a process of its own, with its data, run folder and checkpoint, after a tiny run that
pays for the imports. Memory is the peak's growth over that run's. The language model is a random Qwen3 of 2 layers,
and the swarm is the quickstart's. The ratio is the work's growth over the worse of the other two: 1 is linear.
"""

import argparse
import json
import resource
import sys
import time
from contextlib import redirect_stderr, redirect_stdout
from io import StringIO
from pathlib import Path
from tempfile import TemporaryDirectory

from llm_workloads import alone, save_random_model

MODEL = {
    "vocab_size": 8192,
    "hidden_size": 256,
    "intermediate_size": 768,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 64,
}
LLM = {"rollout_batch_size": 8, "n_samples_per_prompt": 8, "rollout_max_response_len": 128, "rows": 1000}
SWARM = {"num_robots": 4, "num_steps": 20_000, "eval_episodes": 10}
# Learning is rare here, or it would hide what filling and saving the buffer cost.
FILLED = SWARM | {"mem_size": 1_000_000, "learn_every": 1000, "action_repeat": 1, "num_worlds": 1024}
CASES = {
    "prompts": (LLM, "rollout_batch_size"),
    "samples": (LLM, "n_samples_per_prompt"),
    "response_length": (LLM, "rollout_max_response_len"),
    "dataset_rows": (LLM | {"rows": 100_000}, "rows"),
    "robots": (SWARM, "num_robots"),
    "buffer_size": (FILLED, "mem_size"),
}


async def alternating(sample) -> int:
    return sample.trajectory_id % 2


def peak_mib() -> float:
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / (2**20 if sys.platform == "darwin" else 2**10)


def cost(train, tiny: dict, settings: dict) -> tuple[float, float]:
    with TemporaryDirectory() as folder, redirect_stdout(StringIO()), redirect_stderr(StringIO()):
        train(**settings | tiny, save=Path(folder, "tiny"))
        began, before = time.perf_counter(), peak_mib()
        train(**settings, save=Path(folder, "run"))
        return time.perf_counter() - began, peak_mib() - before


def llm_cost(model: str, settings: dict) -> tuple[float, float]:
    from relax_app import train

    def written(name: str, rows: int) -> str:
        with Path(folder, name).open("w") as file:
            file.writelines(json.dumps({"input": f"What is {row} + {row % 97}?"}) + "\n" for row in range(rows))
        return file.name

    with TemporaryDirectory() as folder:
        settings |= {"hf_checkpoint": model, "device": "cpu", "num_rollout": 2, "reward": alternating}
        settings["apply_chat_template"] = False
        settings["prompt_data"] = written("all.jsonl", settings.pop("rows"))
        tiny = {"rollout_batch_size": 1, "n_samples_per_prompt": 2, "rollout_max_response_len": 2}
        return cost(train, tiny | {"prompt_data": written("few.jsonl", 2)}, settings)


def swarm_cost(_: str, settings: dict) -> tuple[float, float]:
    from swarm_app import train

    if "mem_size" in settings:
        settings["num_steps"] = settings["mem_size"] // settings["num_robots"]
    tiny = {"num_steps": 64, "num_worlds": 64, "mem_size": 1000, "num_robots": 4}
    return cost(train, tiny, settings | {"device": "cpu", "eval_interval": settings["num_steps"]})


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", choices=CASES, default=list(CASES))
    args = parser.parse_args()
    ratios = {}
    print(f"{'case':<17}{'usual':>10}{'seconds':>9}{'at 10x':>9}{'growth':>8}{'MiB':>8}{'at 10x':>8}{'growth':>8}")
    with TemporaryDirectory() as folder:
        model = alone(save_random_model, folder, MODEL)
        for name in args.only:
            settings, key = CASES[name]
            measure = llm_cost if "rows" in settings else swarm_cost
            usual, larger = (alone(measure, model, settings | {key: times * settings[key]}) for times in (1, 10))
            slower, fuller = (after / max(before, 1e-3) for before, after in zip(usual, larger, strict=True))
            ratios[name] = round(10 / max(slower, fuller), 2)
            print(
                f"{name:<17}{settings[key]:>10,}{usual[0]:>9.1f}{larger[0]:>9.1f}{slower:>8.1f}"
                f"{usual[1]:>8.0f}{larger[1]:>8.0f}{fuller:>8.1f}",
                flush=True,
            )
    print(json.dumps({"ratios": ratios}))


if __name__ == "__main__":
    main()
