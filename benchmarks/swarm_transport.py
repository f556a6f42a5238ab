"""Seconds until 0.95 of 100 held-out starts among 2 obstacles succeed, beside release 0.1.0.

Each side runs its own code, simulator and recipes/transport-obstacles.yaml, and is scored every 10,000 steps. The
release comes from this repository's history.
"""

import io
import statistics
import subprocess
import tarfile
import tempfile
from pathlib import Path

from swarm_time_to_score import ROOT, seconds_to

RELEASE = "888d342"
SEEDS = range(3)
GOAL = ("eval/success_rate", 0.95, "transport-obstacles.yaml")


def measure() -> dict[str, tuple[float, float]]:
    """Solutions an hour at the mean time, ours and theirs."""
    archive = subprocess.check_output(["git", "archive", RELEASE, "apps", "packages", "recipes"], cwd=ROOT)
    with tempfile.TemporaryDirectory() as release, tarfile.open(fileobj=io.BytesIO(archive)) as files:
        files.extractall(release, filter="data")
        pairs = [
            [seconds_to(*GOAL, root, seed=seed, eval_interval=10_000) for root in (ROOT, Path(release))]
            for seed in SEEDS
        ]
    ours, theirs = zip(*pairs, strict=True)
    for side, seconds in (("ours", ours), ("theirs", theirs)):
        print(f"  seconds to 0.95, {side}: {', '.join(f'{each:.1f}' for each in seconds)}")
    return {"transport": (3600 / statistics.mean(ours), 3600 / statistics.mean(theirs))}
