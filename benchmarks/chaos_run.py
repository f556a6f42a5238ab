"""One run of `train-llm` for `chaos.py`, watched from outside: through its processes and its run folder."""

import json
import os
import re
import shutil
import signal
import subprocess
import sys
import threading
import time
import uuid
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Self

import psutil

from runkit import Checkpoints, read_metrics, read_samples
from runkit.config_file import to_yaml

ROOT = Path(__file__).resolve().parents[1]
DRIVER = "driver"
HEARTBEAT_SECONDS = 6
HANG_SECONDS = 180
EXIT_SECONDS = 45
PROMPTS, BATCH, GROUP = 8000, 2, 4
_ONE_SMALL_STEP = f"--num-rollout 1 --rollout-batch-size {BATCH} --rollout-max-response-len 4"

# It runs in the reward's worker processes. Its sleep leaves the cores to the processes that are starting.
REWARD = """
import time

def reward(sample):
    time.sleep(0.04)
    return sum(map(ord, sample.response)) % 97 / 97
"""
RAY_SETTINGS = {
    "RAY_worker_niceness": "0",  # Otherwise any other work on the machine starves the roles past their time-outs.
    # By default Ray takes a minute to give up a frozen node.
    "RAY_health_check_period_ms": "1000",
    "RAY_health_check_timeout_ms": "2000",
    "RAY_health_check_failure_threshold": "4",
}


class ChaosError(Exception):
    """A run did not do as it must."""


@dataclass
class Setting:
    """What all the runs share."""

    folder: Path
    environment: dict[str, str]
    real_pid: Callable[[int], int] = lambda pid: pid
    """A process may only stand in for a fork of the tests' fork server, which has imported torch already."""
    interrupted: threading.Event = field(default_factory=threading.Event)


@contextmanager
def prepared(folder: Path, *, cold: bool) -> Iterator[Setting]:
    sys.path.append(str(ROOT / "tests"))
    from conftest import PRELOADED, PRELOADED_ON_RAY
    from fork_server import ForkServers
    from tiny_models import save_tiny_model

    setting = Setting(folder, os.environ | RAY_SETTINGS)
    with ExitStack() as stack:
        if not cold:
            servers = stack.enter_context(ForkServers())
            servers.start(PRELOADED, ray_modules=PRELOADED_ON_RAY)
            paths = filter(None, [str(servers.folder), os.environ.get("PYTHONPATH")])
            setting.environment["PYTHONPATH"], setting.real_pid = os.pathsep.join(paths), servers.real_pid
        save_tiny_model(folder / "model", "llama")
        (folder / "reward.py").write_text(REWARD)
        for name, numbers in {"train": range(PROMPTS), "heldout": range(-4, 0)}.items():
            (folder / f"{name}.jsonl").write_text("".join(f'{{"input": "{n}:", "label": {n}}}\n' for n in numbers))
        # A checkout's first run compiles the CPU's kernels. On Ray every process would, which looks like a hang.
        flags = "--hf-checkpoint model --prompt-data heldout.jsonl --custom-rm-path reward.py:reward --save first"
        first_run = [sys.executable, ROOT / "apps/train_llm.py", *flags.split(), *_ONE_SMALL_STEP.split()]
        subprocess.run(first_run, cwd=folder, env=setting.environment, check=True, capture_output=True)
        yield setting


class Run:
    """Its processes inherit a marker variable, which finds them even once they are orphans."""

    def __init__(self, setting: Setting, name: str, settings: dict[str, Any]) -> None:
        self.name, self.folder, self._setting = name, setting.folder / name, setting
        self.environment = setting.environment | {"CHAOS_RUN": uuid.uuid4().hex}
        self.roles: set[str] = set()
        """The kinds of process that have been seen as services."""
        self.launcher: Sequence[str] = ()
        self._seen: set[psutil.Process] = set()
        self._saved = self.folder / "run"
        self._settings = {
            "hf_checkpoint": str(setting.folder / "model"),
            "prompt_data": str(setting.folder / "train.jsonl"),
            "eval_prompt_data": {"heldout": str(setting.folder / "heldout.jsonl")},
            "custom_rm_path": f"{setting.folder}/reward.py:reward",
            "rollout_batch_size": BATCH,
            "n_samples_per_prompt": GROUP,
            "rollout_max_response_len": 4,
            "num_rollout": PROMPTS // 3,
            "eval_interval": 3,
            "save_interval": 2,
            "keep_checkpoints": 2,
            "lr": 1e-5,
            "heartbeat_timeout": HEARTBEAT_SECONDS,
            "sync_timeout": 30,
            "hang_timeout": HANG_SECONDS // 2,
            "rollout_shuffle": False,
            "reward_timeout": HEARTBEAT_SECONDS,
            **settings,
        }

    def __enter__(self) -> Self:
        self.folder.mkdir()
        (self.folder / "job.yaml").write_text(to_yaml(self._settings))
        return self

    def __exit__(self, kind: object, error: BaseException | None, trace: object) -> None:
        for process in self.processes():
            with suppress(psutil.NoSuchProcess):
                process.kill()
        if error:
            self.say(f"FAILED: {error}. See {self.folder}/driver.log")
        else:
            shutil.rmtree(self.folder)

    def say(self, text: str) -> None:
        print(f"{self.name:<20}{text}\n", end="", flush=True)
        with (self.folder / "driver.log").open("a") as log:
            log.write(f"chaos: {text}\n")

    def start(self) -> None:
        """A run that was lost before it had a folder of its own starts anew, as its user would."""
        has_begun = (self._saved / "config.yaml").exists()
        flags = ["--load", "run"] if has_begun else ["--config", "job.yaml", "--save", "run", "--overwrite"]
        command = [*self.launcher, sys.executable, ROOT / "apps/train_llm.py", *flags]
        self._started = time.time()
        with (self.folder / "driver.log").open("a") as log:
            options: Any = {"cwd": self.folder, "env": self.environment, "stdin": subprocess.DEVNULL}
            self._driver = subprocess.Popen(command, stdout=log, stderr=log, start_new_session=True, **options)

    def has_ended(self) -> bool:
        return self._driver.poll() is not None

    def stop(self, *, may_fail: bool) -> bool:
        """Have it save and end. Returns False if it was lost instead."""
        self._driver.terminate()
        return self.finish(128 + signal.SIGTERM, may_fail=may_fail)

    def finish(self, code: int = 0, *, may_fail: bool = False) -> bool:
        self.until(lambda: False)
        if self._driver.returncode != code and not may_fail:
            raise ChaosError(f"the driver's exit code is {self._driver.returncode}, not {code}")
        return self._driver.returncode == code

    def until(self, condition: Callable[[], object]) -> bool:
        """Returns False if the run ends first."""
        deadline = time.monotonic() + HANG_SECONDS
        while not self.has_ended():
            if condition():
                return True
            if time.monotonic() > deadline or self._setting.interrupted.is_set():
                raise ChaosError(f"it hangs, or was interrupted. Its status: {self.status()}")
            time.sleep(0.1)
        return False

    def trains_on(self, meanwhile: Callable[[], object] = lambda: None) -> bool:
        """Wait for two more steps, with every service up."""
        since, versions = time.time(), list[int]()

        def has_advanced() -> bool:
            meanwhile()
            status = self.status()
            services = status.get("services", {}).values()
            is_up = all(each["state"] == "up" and all(map(psutil.pid_exists, each["pids"])) for each in services)
            if status.get("state") == "running" and status["time"] > since and is_up:
                versions.append(status["version"])
            else:
                versions.clear()
            return bool(versions) and versions[-1] > min(versions) + 1

        return self.until(has_advanced)

    def status(self) -> dict[str, Any]:
        with suppress(FileNotFoundError):
            if (status := json.loads((self._saved / "status.json").read_text()))["time"] > self._started:
                return dict(status)
        return {}

    def processes(self) -> set[psutil.Process]:
        mark = self.environment["CHAOS_RUN"]
        for process in psutil.process_iter():
            with suppress(psutil.Error):
                if process.environ().get("CHAOS_RUN") == mark:
                    real = psutil.Process(self._setting.real_pid(process.pid))
                    self._seen |= {process, real, *real.children(recursive=True)}
        self._seen = set(filter(_is_alive, self._seen))
        return set(self._seen)

    def by_kind(self) -> dict[str, list[psutil.Process]]:
        processes, real_pid = self.processes(), self._setting.real_pid
        services = self.status().get("services", {})
        known = {pid: re.sub(r"-\d+$", "", name) for name, service in services.items() for pid in service["pids"]}
        self.roles |= set(known.values())
        known[real_pid(self._driver.pid)] = DRIVER
        stand_ins = {real_pid(process.pid): process for process in processes if real_pid(process.pid) != process.pid}
        found = defaultdict(list)
        for process in sorted(processes, key=lambda process: process.pid):
            with suppress(psutil.Error, ValueError):  # A process that is ending has no command line.
                if real_pid(process.pid) == process.pid:
                    found[known.get(process.pid) or _kind(process, stand_ins.get(process.pid))].append(process)
        return found

    def expect_none_left(self, meanwhile: Callable[[], object] = lambda: None, *, titled: str = "") -> None:
        deadline = time.monotonic() + EXIT_SECONDS
        while left := [title for title in map(_title, self.processes()) if title and titled in title]:
            meanwhile()
            if time.monotonic() > deadline:
                raise ChaosError(f"processes are left: {', '.join(title[:100] for title in left)}")
            time.sleep(0.2)

    def check_prompts(self) -> None:
        """First from `samples/` alone: no prompt comes twice in the data, and they are issued in its order."""
        checkpoints = Checkpoints(self._saved)
        directory, state = checkpoints.read(last := checkpoints.steps()[-1])
        rows = [row for row in read_metrics(self._saved) if row["step"]]
        samples = [(step, row) for step in range(1, last + 1) for row in read_samples(self._saved, step)]
        counts, steps = Counter(int(row["label"]) for _, row in samples), {(row["label"], s) for s, row in samples}
        skipped = set(range(max(counts))) - set(counts)
        staleness = self._settings.get("max_staleness", 0)
        in_flight = (staleness + 1) * self._settings.get("over_sampling_batch_size", 0)
        ledger, trainer = state["ledger"], json.loads((directory / "trainer.json").read_text())
        failed = sum(ledger["failed"].values())
        lags = {step - 1 - version for step, row in samples for version in row["versions"]}
        facts = {
            "a prompt is in two steps, or has the wrong number of samples": (
                set(counts.values()) == {GROUP} and len(steps) == len(counts)
            ),
            f"{len(skipped)} prompts were skipped, first {sorted(skipped)[:10]}": len(skipped) <= in_flight,
            "the steps are not all there, and full": (
                [row["step"] for row in rows] == [*range(1, last + 1)] and len(counts) >= BATCH * last
            ),
            f"the ledger disagrees with samples/: {ledger}": (
                set(counts) == set(range(ledger["issued"])) - set(ledger["waiting"])
                and ledger["trained"] + failed == len(counts)
            ),
            "the weights have another number of updates than the metrics": (
                trainer["updates"] == sum(row["train/updates"] for row in rows)
            ),
            f"tokens lag by {sorted(lags)} versions": lags <= set(range(staleness + 1)),
        }
        if wrong := [complaint for complaint, holds in facts.items() if not holds]:
            raise ChaosError("; ".join(wrong))
        self.say(f"passed: {last} steps, and {len(counts)} prompts once each, of which {failed} failed")


def _is_alive(process: psutil.Process) -> bool:
    with suppress(psutil.Error):
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    return False


def _title(process: psutil.Process) -> str:
    with suppress(psutil.Error):
        return " ".join(process.cmdline()).strip()
    return ""


def _kind(process: psutil.Process, stand_in: psutil.Process | None) -> str:
    """The class of a Ray actor, or else the name of a script, a module or a program."""
    if actor := re.match(r"ray::(\w+)", _title(process)):
        return {"ServeReplica": "starting role"}.get(actor[1], actor[1])
    program, *arguments = (stand_in or process).cmdline()
    if "-c" in arguments:
        return "reward worker" if "rewards" in " ".join(arguments) else "python -c"
    if Path(program).name.startswith("python"):
        program = next((word for word in arguments if not word.startswith("-")), program)
    return Path(program).name.removesuffix(".py")[:40]
