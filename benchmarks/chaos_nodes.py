"""A run over three Ray nodes that loses one. Each node is a network namespace, joined only to the other two."""

import os
import random
import shutil
import subprocess
import sys
import tempfile
import time
from collections import Counter
from contextlib import suppress
from pathlib import Path
from typing import Any

import psutil

from chaos_run import ROOT, ChaosError, Run, Setting

ADDRESSES = [f"10.99.0.{number}" for number in (1, 2, 3)]
HEAD = f"{ADDRESSES[0]}:6399"
STEPS = 30


def lose_a_node(setting: Setting, seed: int, more: dict[str, Any]) -> Counter[tuple[str, str]]:
    """The node of the first rank is lost: on even seeds it dies, and on odd ones it is cut off and frozen.

    Ray is told that two nodes have two GPUs each, and a plugin computes on the CPU. On seeds 0, 3, 4, 7 and so on, the
    engines share the trainer's GPUs, and must move with it.
    """
    harm, colocated = ("kill", "freeze")[seed % 2], seed % 4 in (0, 3)
    schedule = {"colocate": True} if colocated else {"fully_async": True, "max_staleness": 1}
    settings = {
        **schedule,
        "resource": {role: [1, 2 if colocated else 1] for role in ("actor", "rollout")},
        "ray_address": HEAD,
        "service_host": ADDRESSES[0],
        "plugins": ["pretend_gpus.py"],
        "num_rollout": STEPS,
        "seed": seed,
        "max_restarts": 3,
    }
    with Run(setting, f"nodes-{seed}", settings | more) as run, tempfile.TemporaryDirectory(dir="/tmp") as home:
        shutil.copy(ROOT / "tests/on_ray/pretend_gpus.py", run.folder)
        holders = _start_cluster(run, Path(home))
        run.launcher = _inside(holders[0])
        run.start()
        step = random.Random(seed).randint(3, 8)
        if not run.until(lambda: run.status().get("version", 0) >= step):
            raise ChaosError("the run ended before it lost a node")
        network, began = _network(run.status()["services"]["actor"]["pids"][0]), time.monotonic()
        (holder,) = (holder for holder in holders if _network(holder) == network)
        subprocess.check_call([*_inside(holder), "ip", "link", "set", "wire", "down"])
        lost = [process for process in run.processes() if _network(process.pid) == network]
        for process in lost:
            with suppress(psutil.NoSuchProcess):
                process.kill() if harm == "kill" else process.suspend()
        run.trains_on()
        run.say(f"  1 {harm:<7}{'node':<18}{time.monotonic() - began:>5.1f} s  trains on")
        run.finish()
        if not any(cause.startswith("actor:") for cause in run.status()["restarts"]):
            raise ChaosError("the run ended without missing its node")
        for process in lost:  # Nothing could reach them on a machine of their own.
            with suppress(psutil.NoSuchProcess):
                process.kill()
        run.expect_none_left(titled="ray::ServeReplica")
        run.check_prompts()
        for process in run.processes():  # The cluster writes to the folder that is about to go.
            with suppress(psutil.NoSuchProcess):
                process.kill()
        run.expect_none_left()
    return Counter({("node", harm): 1})


def _start_cluster(run: Run, home: Path) -> list[int]:
    """Returns a process in each node's namespace, the head's first."""
    (home / "ray_bootstrap_config.yaml").write_text("{}")
    run.environment |= {"HOME": str(home), "RAY_TMPDIR": str(home), "RAY_USAGE_STATS_ENABLED": "0"}
    run.environment |= {name: os.urandom(16).hex() for name in ("RAY_AUTH_TOKEN", "RELAX_TOKEN")}
    run.environment |= {"RAY_AUTH_MODE": "token", "RAY_ENABLE_UV_RUN_RUNTIME_ENV": "0"}
    command = ["unshare", "--net", "sleep", "infinity"]
    switch, *holders = (subprocess.Popen(command, env=run.environment).pid for _ in range(1 + len(ADDRESSES)))
    while any(_network(pid) == _network(os.getpid()) for pid in (switch, *holders)):
        time.sleep(0.01)

    def ip(pid: int, *commands: str) -> None:
        subprocess.run([*_inside(pid), "ip", "-batch", "-"], input="\n".join(commands), text=True, check=True)

    ip(switch, "link add switch type bridge", "link set switch up")
    for index, (holder, address) in enumerate(zip(holders, ADDRESSES, strict=True)):
        port = f"port{index}"
        ip(switch, f"link add {port} type veth peer name wire netns {holder}", f"link set {port} master switch up")
        ip(holder, "link set lo up", f"address add {address}/24 dev wire", "link set wire up")
        role = f"--address={HEAD} --num-gpus=2" if index else "--head --port=6399 --include-dashboard=false"
        flags = f"start {role} --node-ip-address={address} --num-cpus=4 --object-store-memory=200000000"
        ray = [*_inside(holder), str(Path(sys.executable).with_name("ray")), *flags.split()]
        with (run.folder / "ray.log").open("a") as log:
            subprocess.run(ray, env=run.environment, stdout=log, stderr=log, check=True)
    return holders


def _inside(pid: int) -> list[str]:
    return ["nsenter", f"--net=/proc/{pid}/ns/net"]


def _network(pid: int) -> Path | None:
    with suppress(OSError):
        return Path(f"/proc/{pid}/ns/net").readlink()
    return None
