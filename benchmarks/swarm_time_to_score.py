"""Seconds of training until a recipe's held-out score reaches a target. Evaluations and checkpoints are off the clock.

Each run is a new process, so it pays for compiling its updates. It may be a process of an earlier release.
"""

import json
import math
import os
import subprocess
import sys
import tempfile
from itertools import pairwise
from pathlib import Path

ROOT = Path(__file__).parents[1]


def seconds_to(metric: str, target: float, recipe: str, root: Path = ROOT, **settings: object) -> float:
    """With the code and recipes under `root`. It is infinite if the run ends short of the target."""
    path = os.pathsep.join(map(str, [root / "apps", *root.glob("packages/*/src")]))
    job = {"metric": metric, "target": target, "recipe": str(root / "recipes" / recipe), "settings": settings}
    environment = os.environ | {"PYTHONPATH": path, "SWARM_JOB": json.dumps(job)}
    done = subprocess.run([sys.executable, __file__], env=environment, capture_output=True, text=True, check=False)
    if done.returncode:
        raise RuntimeError(done.stderr)
    return float(done.stdout.splitlines()[-1])


def reached(actor, metrics, folder) -> bool:
    job = json.loads(os.environ["SWARM_JOB"])
    metrics["robots"] = actor.spec.robots
    return metrics[job["metric"]] >= job["target"]


def main() -> None:
    from swarm_app import train

    job = json.loads(os.environ["SWARM_JOB"])
    settings = job["settings"] | {"log_interval": job["settings"]["eval_interval"], "device": "cpu"}
    with tempfile.TemporaryDirectory() as folder:
        rows = train(job["recipe"], **settings, callbacks=[f"{__file__}:reached"], save=f"{folder}/run").metrics
    seconds = sum(
        (row["step"] - before["step"]) * row["robots"] / row["perf/robot_steps_per_second"]
        for before, row in pairwise(rows)
    )
    print(seconds if rows[-1][job["metric"]] >= job["target"] else math.inf)


if __name__ == "__main__":
    main()
