"""Peak memory of recipes/lora.yaml beside full training: uv run benchmarks/lora_memory.py

Each side is the whole command in a process of its own, with loading, evaluation and checkpoints. They differ only
in --lora-rank, so full training has the adapters' learning rate, and its score is no measure of it.
Other arguments go to both sides, such as --num-rollout 4.
"""

import argparse
import json
import os
import subprocess
import sys
from pathlib import Path
from statistics import median
from tempfile import TemporaryDirectory

from runkit import read_metrics

ROOT = Path(__file__).parents[1]
SIDES = {"LoRA": [], "full": ["--lora-rank", "0"]}


def peak_gib(side: str, flags: list[str]) -> float:
    """Run one side, print its row, and return the most resident memory that its process had."""
    with TemporaryDirectory() as folder:
        run, log = Path(folder, "run"), Path(folder, "log")
        command = [sys.executable, ROOT / "apps/train_llm.py", "--config", ROOT / "recipes/lora.yaml"]
        with log.open("w") as output:
            process = subprocess.Popen(
                [*command, "--device", "cpu", "--save", run, *flags, *SIDES[side]], stdout=output, stderr=output
            )
            _, status, usage = os.wait4(process.pid, 0)
        if status:
            sys.exit(log.read_text())
        rows = read_metrics(run)
        saved = sum(file.stat().st_size for file in run.glob("checkpoints/**/*.safetensors")) / 2**20
    peak = usage.ru_maxrss / (2**30 if sys.platform == "darwin" else 2**20)
    seconds = median(row["perf/step_seconds"] for row in rows if "perf/step_seconds" in row)
    scores = [row["eval/heldout"] for row in rows if "eval/heldout" in row]
    print(f"{side:<6}{peak:>10.2f}{saved:>16.0f}{seconds:>10.1f}{scores[0]:>16.3f}{scores[-1]:>8.3f}", flush=True)
    return peak


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--trials", type=int, default=1)
    args, flags = parser.parse_known_args()

    print(f"{'side':<6}{'peak GiB':>10}{'checkpoint MiB':>16}{'s a step':>10}{'heldout before':>16}{'after':>8}")
    trials = [{side: peak_gib(side, flags) for side in SIDES} for _ in range(args.trials)]
    ratio = min(trial["full"] for trial in trials) / max(trial["LoRA"] for trial in trials)
    print(f"LoRA's peak is {1 / ratio:.0%} of full training's.")
    print(json.dumps({"ratios": {"memory": round(ratio, 2)}}))


if __name__ == "__main__":
    main()
