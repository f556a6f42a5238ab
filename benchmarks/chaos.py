"""Kills and freezes the processes of runs on Ray, at random: uv run benchmarks/chaos.py

Each seed is one run of a tiny random model, on one of four schedules, that suffers `--faults` faults. A victim is
drawn by kind from all of the run's processes, Ray's and the driver included. Some faults come during a start or a
recovery. Each of `--node-seeds` is a run over three nodes that loses one. The exit code is 1 if a run hangs, ends
though its driver and Ray's head are whole, does not continue with --load, leaves a process behind, or has not trained
on each prompt once. The folder of such a run is kept.

It needs Linux, `unshare` and `ip`, and runs in a network namespace of its own.
"""

import argparse
import json
import os
import random
import shutil
import signal
import sys
import tempfile
import time
import traceback
from collections import Counter
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import psutil

from chaos_nodes import lose_a_node
from chaos_run import DRIVER, HEARTBEAT_SECONDS, ChaosError, Run, Setting, prepared

SCHEDULES = {
    "colocate": {"colocate": True, "resource": {"actor": [2, 0], "rollout": [1, 0]}},
    "async": {
        "fully_async": True,
        "max_staleness": 1,
        "kl_loss_coef": 0.1,
        "global_batch_size": 4,
        "resource": {"actor": [2, 0], "rollout": [2, 0], "reference": [2, 0]},
    },
    "hybrid": {
        "hybrid": True,
        "max_staleness": 2,
        "partial_rollout": True,
        "over_sampling_batch_size": 3,
        "resource": {"actor": [1, 0], "rollout": [2, 0]},
        "rollout_replicas": 2,
    },
    "async-ppo": {
        "fully_async": True,
        "max_staleness": 1,
        "advantage_estimator": "ppo",
        "resource": {"actor": [1, 0], "rollout": [1, 0]},
    },
}
HEAD = {"gcs_server", "raylet"}
AGENTS = {"DashboardAgent", "RuntimeEnvAgent"}
"""A raylet ends when one of its agents does."""
OVERLAPPING_SHARE = 0.25


@dataclass
class Fault:
    kind: str
    harm: str
    victim: psutil.Process
    must_go: bool
    """The run has to end the victim. Nothing need notice another that freezes, so that one is thawed in time."""
    began: float

    def is_over(self) -> bool:
        with suppress(psutil.NoSuchProcess):
            frozen_for = time.monotonic() - self.began
            if not self.must_go and frozen_for > (2 if self.kind == DRIVER else 4) * HEARTBEAT_SECONDS:
                self.victim.resume()
                return True
            return not self.victim.is_running() or self.victim.status() == psutil.STATUS_ZOMBIE
        return True


class Chaos:
    """The faults of one run."""

    def __init__(self, run: Run, seed: int, spared: list[str]) -> None:
        self.hits: Counter[tuple[str, str]] = Counter()
        self._run, self._random, self._spared = run, random.Random(seed), spared
        self._open: list[Fault] = []
        self._may_end = False

    def inflict(self, count: int) -> None:
        self._run.start()
        self._pause(may_overlap=True)
        for number in range(1, count + 1):
            fault = self._strike()
            outcome = self._pause(may_overlap=number < count)
            seconds = time.monotonic() - fault.began
            self._run.say(f"{number:>3} {fault.harm:<7}{fault.kind:<18}{seconds:>5.1f} s  {outcome}")
        while self._open or not self._run.stop(may_fail=self._may_end):
            for fault in self._open:
                fault.began = 0
            self._recover()

    def _strike(self) -> Fault:
        while True:
            if self._run.has_ended():
                self._continue()
            struck = {fault.victim for fault in self._open}
            found = {kind: [each for each in own if each not in struck] for kind, own in self._run.by_kind().items()}
            kinds = sorted(kind for kind, own in found.items() if own and kind not in self._spared)
            if not kinds:
                self._recover()
                continue
            hits = {kind: self.hits[kind, "kill"] + self.hits[kind, "freeze"] for kind in kinds}
            kind = self._random.choice([kind for kind in kinds if hits[kind] == min(hits.values())])
            harm = min(self._random.sample(["kill", "freeze"], 2), key=lambda harm: self.hits[kind, harm])
            victim = self._random.choice(found[kind])
            must_go = harm == "kill" or kind in {*HEAD, "ServeController", *self._run.roles}
            with suppress(psutil.NoSuchProcess):
                victim.send_signal(signal.SIGKILL if harm == "kill" else signal.SIGSTOP)
                self.hits[kind, harm] += 1
                self._may_end |= kind in {DRIVER, *HEAD, *AGENTS}
                self._open.append(fault := Fault(kind, harm, victim, must_go, time.monotonic()))
                return fault

    def _pause(self, *, may_overlap: bool) -> str:
        overlaps, share = self._random.random() < OVERLAPPING_SHARE and may_overlap, self._random.random()
        outcome = "the next fault comes at once" if overlaps else self._recover()
        time.sleep(share * (4 if overlaps else 1))
        return outcome

    def _recover(self) -> str:
        """Wait until the victims are gone and the run has trained on."""
        outcome = "trains on"
        while not (self._run.until(self._is_calm) and self._run.trains_on(self._is_calm)):
            self._continue()
            outcome = "ended, and trains on with --load"
        return outcome

    def _is_calm(self) -> bool:
        self._open = [fault for fault in self._open if not fault.is_over()]
        return not any(fault.must_go or fault.kind == DRIVER for fault in self._open)

    def _continue(self) -> None:
        if not self._may_end:
            raise ChaosError("the run ended, though its driver and Ray's head were whole")
        self._run.expect_none_left(self._is_calm)
        self._open, self._may_end = [], False
        self._run.start()


def suffer(setting: Setting, seed: int, options: argparse.Namespace) -> Counter[tuple[str, str]]:
    schedule = list(SCHEDULES)[seed % len(SCHEDULES)]
    settings = SCHEDULES[schedule] | {"seed": seed, "max_restarts": 4 * options.faults} | options.settings
    with Run(setting, f"seed-{seed}-{schedule}", settings) as run:
        (chaos := Chaos(run, seed, options.spare)).inflict(options.faults)
        run.expect_none_left()
        run.check_prompts()
    return chaos.hits


def attempt(work: Callable[[], Counter[tuple[str, str]]]) -> Counter[tuple[str, str]] | None:
    try:
        return work()
    except ChaosError:  # The run has said why.
        return None
    except Exception:
        traceback.print_exc()
        return None


def seeds(text: str) -> range:
    first, _, last = text.partition("-")
    return range(0) if text == "none" else range(int(first), int(last or first) + 1)


def parse() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--seeds", type=seeds, default="0-7", help="N, FIRST-LAST or none (default: 0-7)")
    parser.add_argument("--faults", type=int, default=25, help="for each seed (default: 25)")
    parser.add_argument("--node-seeds", type=seeds, default="0-1", help="for the runs over three nodes (default: 0-1)")
    parser.add_argument("--jobs", type=int, default=1, help="runs at a time")
    parser.add_argument("--spare", nargs="+", default=[], metavar="KIND", help="kinds of process to leave alone")
    parser.add_argument("--settings", type=json.loads, default={}, help="more settings for each run, as JSON")
    parser.add_argument("--cold", action="store_true", help="have every process import torch itself, which is slow")
    return parser.parse_args()


def leave_the_network() -> None:
    """Ray listens on every interface, and looks for cloud metadata services."""
    if [name for name, interface in psutil.net_if_stats().items() if interface.isup] != ["lo"]:
        offline = ["unshare", "--map-root-user", "--net", "sh", "-c", 'ip link set lo up && exec "$@"', "-"]
        os.execvp(offline[0], [*offline, *sys.orig_argv])


def main() -> int:
    options = parse()
    leave_the_network()
    folder, began = Path(tempfile.mkdtemp(prefix="chaos-")), time.monotonic()
    with prepared(folder, cold=options.cold) as setting, ThreadPoolExecutor(options.jobs) as jobs:
        work = [partial(suffer, setting, seed, options) for seed in options.seeds]
        work += [partial(lose_a_node, setting, seed, options.settings) for seed in options.node_seeds]
        try:
            results = list(jobs.map(attempt, work))
        finally:
            setting.interrupted.set()
    hits = sum(filter(None, results), Counter())
    print(f"\n{'in the runs that passed':<24}{'kills':>6}{'freezes':>9}")
    for kind in sorted({kind for kind, _ in hits}):
        print(f"{kind:<24}{hits[kind, 'kill']:>6}{hits[kind, 'freeze']:>9}")
    if not (failed := results.count(None)):
        shutil.rmtree(folder)
    seconds = round(time.monotonic() - began)
    print(json.dumps({"runs": len(results), "failed": failed, "faults": hits.total(), "seconds": seconds}))
    return 1 if failed else 0


if __name__ == "__main__":
    sys.exit(main())
