"""A swarm sweep as tasks on a cluster of one node."""

import os
import signal
import subprocess
import sys
from pathlib import Path

import pytest

from on_ray.drivers import ONE_NODE, free_port
from runkit import Checkpoints, read_lines

pytestmark = pytest.mark.ray

APP = [sys.executable, Path(__file__).parents[2] / "apps" / "train_swarm.py"]
SWEEP = """
simulator: CartPole-v1
num_steps: 400
num_worlds: 1
huber: false
max_grad_norm: null
log_interval: 100
warmup: 50
eval_episodes: 2
callbacks: where.py:note
seeds: [1]
grid: {reward_scale: [1, 2, 1e30]}
"""
WHERE = """
import os, pathlib, time, psutil

def note(actor, metrics, folder):
    metrics["on_ray"] = psutil.Process(int(os.environ["RAY_RAYLET_PID"])).name() == "raylet"
    while actor.config.reward_scale == 2 and pathlib.Path("hold").exists():
        pathlib.Path("held").touch()
        time.sleep(0.05)
"""


def test_sweep_runs_stops_and_resumes_as_tasks(drivers, tmp_path_factory):
    home = tmp_path_factory.mktemp("h")
    drivers.environment |= {"HOME": str(home), **ONE_NODE}
    drivers.environment |= {"RAY_AUTH_MODE": "token", "RAY_AUTH_TOKEN": os.urandom(16).hex()}
    Path("sweep.yaml").write_text(SWEEP)
    Path("where.py").write_text(WHERE)
    port = free_port()

    def start():
        flags = ["--config", "sweep.yaml", "--ray-address", f"127.0.0.1:{port}", "--load", "sweep", "--save", "sweep"]
        with drivers.log.open("w") as log:
            drivers.process = subprocess.Popen([*APP, *flags], stdout=log, stderr=log, env=drivers.environment)

    start()
    assert "no Ray cluster can be joined" in drivers.finish(2)
    drivers.start_head(home, port)

    Path("hold").touch()
    start()
    results, log = Path("sweep/results.jsonl"), Path("sweep/logs/reward_scale=2_seed-1.log")
    drivers.until(lambda: Path("held").exists() and results.exists() and len(read_lines(results)) == 2)
    drivers.process.send_signal(signal.SIGTERM)
    drivers.until(lambda: "saving the run" in log.read_text())
    with pytest.raises(subprocess.TimeoutExpired):  # The sweep waits for the save, however long that takes.
        drivers.process.wait(10)
    Path("hold").unlink()
    drivers.finish(143)
    assert Checkpoints("sweep/runs/reward_scale=2_seed-1").steps() == [100]

    start()
    assert "2 of 3 runs to do, 3 at a time" in drivers.finish(1)
    rows = sorted(read_lines(results), key=lambda row: row["settings"].get("reward_scale", 1))
    assert [row["figures"].get("on_ray") for row in rows] == [1, 1, None]
    assert "diverged" in rows[2]["error"]
