"""Whether memory stays flat over a long run: uv run benchmarks/long_runs.py

Each trainer runs as a command, with evaluations and checkpoints on the way. Memory is what all its processes hold
resident, less mapped files, and each figure is the median over one fifth of the steps. The first fifth includes the
warm-up, so the ratio is the last fifth's over the second's: 1 is flat. It needs Linux, and `ray` starts a cluster.
"""

import argparse
import json
import shlex
import subprocess
import sys
import time
from contextlib import suppress
from pathlib import Path
from statistics import median
from tempfile import TemporaryDirectory

import psutil

from llm_workloads import alone, save_random_model
from runkit import read_metrics

ROOT = Path(__file__).parents[1]
MODEL = {
    "vocab_size": 512,
    "hidden_size": 64,
    "intermediate_size": 128,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 16,
}
LLM = (
    "apps/train_llm.py --hf-checkpoint MODEL --custom-rm-path recipes/digit_share.py:reward --eval-interval 20"
    " --save-interval 20 --eval-max-prompts 16"
)
ON_RAY = """--fully-async --resource '{"actor": [1, 0], "rollout": [1, 0]}'"""
CASES = {
    "embedded": (f"{LLM} --num-rollout", 1000),
    "ray": (f"{LLM} {ON_RAY} --num-rollout", 200),
    # At 20 ticks a step, 10 million ticks. The buffer is full within the first fifth.
    "swarm": ("apps/train_swarm.py --mem-size 50000 --log-interval 5000 --num-steps", 500_000),
}


def mib(process: psutil.Process) -> float:
    total = 0
    with suppress(psutil.NoSuchProcess):
        for member in (process, *process.children(recursive=True)):
            with suppress(psutil.NoSuchProcess):
                memory = member.memory_info()
                total += memory.rss - memory.shared
    return total / 2**20


def fifths(command: str, steps: int, folder: Path) -> list[float]:
    readings: list[list[float]] = [[] for _ in range(5)]
    words = [sys.executable, *shlex.split(command), str(steps), "--device", "cpu", "--save", str(folder)]
    log = folder.with_suffix(".log")
    with log.open("w") as output, psutil.Popen(words, cwd=ROOT, stdout=output, stderr=subprocess.STDOUT) as process:
        while process.poll() is None:
            rows = read_metrics(folder) if (folder / "metrics.jsonl").exists() else []
            if rows and 0 < rows[-1]["step"] < steps:
                readings[rows[-1]["step"] * 5 // steps].append(mib(process))
            time.sleep(1)
    if process.returncode:
        sys.exit(log.read_text())
    return [median(fifth) for fifth in readings]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", choices=CASES, default=list(CASES))
    ratios = {}
    with TemporaryDirectory() as folder:
        names = parser.parse_args().only
        model = alone(save_random_model, f"{folder}/model", MODEL)
        for name in names:
            command, steps = CASES[name]
            memory = fifths(command.replace("MODEL", shlex.quote(model)), steps, Path(folder, name))
            print(f"{name:<9}{steps:>8,} steps, MiB:", *(f"{each:>7,.0f}" for each in memory), flush=True)
            ratios[name] = round(memory[-1] / memory[1], 3)
    print(json.dumps(ratios))


if __name__ == "__main__":
    main()
