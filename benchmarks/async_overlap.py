"""Fully async training beside colocated, both on Ray: uv run benchmarks/async_overlap.py

Rewards come from a local server and differ within every group, so no sample is skipped. The server first answers at
once, and then after seeded log-normal delays (sigma 1), scaled so that a colocated step waits as long as it computes.
The first and last steps are not timed: in them the async pipeline fills and drains.

`trainer_busy` is the share of the time in which the trainer computes, with those delays and enough steps in flight
to cover the longest of them.
"""

import argparse
import json
import subprocess
import sys
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from itertools import chain, repeat
from pathlib import Path
from statistics import fmean
from tempfile import TemporaryDirectory
from typing import NamedTuple

import numpy as np

from runkit import read_metrics

APP = Path(__file__).parents[1] / "apps" / "train_llm.py"
PROMPTS, GROUP, STALENESS = 4, 4, 2
DEEP_STALENESS = 6
KEYS = ("async", "async_compute_bound", "ray_over_embedded", "trainer_busy")
ON_RAY = ["--resource", '{"actor": [1, 0], "rollout": [1, 0]}']
SCHEDULES = {
    "embedded": [],
    "colocate": [*ON_RAY, "--colocate"],
    "async": [*ON_RAY, "--fully-async"],
}


@contextmanager
def reward_server(delays: np.ndarray) -> Iterator[str]:
    """The nth request gets the nth delay."""
    answers = zip(chain(delays.flat, repeat(0)), np.random.default_rng(1).random(10**5), strict=False)
    lock = threading.Lock()

    class Handler(BaseHTTPRequestHandler):
        def do_POST(self) -> None:
            self.rfile.read(int(self.headers["Content-Length"]))
            with lock:
                delay, reward = next(answers)
            time.sleep(delay)
            self.send_response(200)
            self.end_headers()
            self.wfile.write(json.dumps(reward).encode())

        def log_message(self, *_) -> None:
            pass

    ThreadingHTTPServer.request_queue_size = 256
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield f"http://127.0.0.1:{server.server_port}"
        server.shutdown()


class Timing(NamedTuple):
    seconds: float
    """Of a step."""
    trainer_busy: float


def timed_steps(model: str, schedule: str, delays: np.ndarray, staleness: int = STALENESS) -> Timing:
    with reward_server(delays) as url, TemporaryDirectory() as folder:
        flags = (
            "--prompt-data builtin:sums --apply-chat-template --rollout-max-response-len 16 --device cpu "
            f"--rollout-batch-size {PROMPTS} --n-samples-per-prompt {GROUP} --num-rollout {len(delays)} "
            f"--rm-type remote_rm --rm-url {url} --reward-timeout 600 --save-interval {len(delays)}"
        )
        command = [sys.executable, APP, "--hf-checkpoint", model, *flags.split(), *SCHEDULES[schedule]]
        command += ["--max-staleness", str(staleness)] if schedule == "async" else []
        result = subprocess.run([*command, "--save", folder], capture_output=True, text=True, check=False)
        if result.returncode:
            sys.exit(result.stderr)
        rows = read_metrics(folder)[staleness:-staleness]
    assert all(row["train/samples_forwarded"] == PROMPTS * GROUP for row in rows)
    seconds = (rows[-1]["seconds"] - rows[0]["seconds"]) / (len(rows) - 1)
    busy = fmean(row["perf/trainer_busy_seconds"] for row in rows[1:]) / seconds
    rewards = "delayed" if delays.any() else "at once"
    print(f"{schedule:<10}{rewards:<9}{seconds:>9.2f}{PROMPTS * GROUP / seconds:>11.2f}{busy:>14.2f}", flush=True)
    return Timing(seconds, busy)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--steps", type=int, default=10, help="Timed steps in each run.")
    parser.add_argument("--only", nargs="+", choices=KEYS, default=KEYS, metavar="KEY", help=", ".join(KEYS))
    args = parser.parse_args()

    def draws(staleness: int) -> np.ndarray:
        return np.random.default_rng(0).lognormal(sigma=1, size=(2 * staleness + 1 + args.steps, PROMPTS * GROUP))

    @cache
    def busy(schedule: str) -> float:
        return timed_steps(args.model, schedule, 0 * draws(STALENESS)).seconds

    def waiting(schedule: str, staleness: int = STALENESS) -> Timing:
        # A colocated step waits for its slowest reward.
        scale = busy("colocate") / draws(STALENESS)[STALENESS + 1 : -STALENESS].max(axis=1).mean()
        return timed_steps(args.model, schedule, scale * draws(staleness), staleness)

    ratios = {
        "ray_over_embedded": lambda: busy("embedded") / busy("colocate"),
        "async_compute_bound": lambda: busy("colocate") / busy("async"),
        "async": lambda: waiting("colocate").seconds / waiting("async").seconds,
        "trainer_busy": lambda: waiting("async", DEEP_STALENESS).trainer_busy,
    }
    print(f"{'schedule':<10}{'rewards':<9}{'s a step':>9}{'samples/s':>11}{'trainer busy':>14}")
    print(json.dumps({"ratios": {name: round(ratio(), 2) for name, ratio in ratios.items() if name in args.only}}))


if __name__ == "__main__":
    main()
