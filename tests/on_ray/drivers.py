"""`train-llm` as a process of its own, watched as a user would: through its log and its run folder."""

import json
import os
import shlex
import signal
import socket
import subprocess
import sys
import time
import uuid
from contextlib import suppress
from functools import partial
from pathlib import Path

import psutil
import torch
from safetensors.torch import load_file

from end_to_end.jobs import checkpoint_file
from relax_backends import ModelConfig, Policy, TorchTrainer, TrainerConfig, inspect_model
from runkit import Checkpoints, read_metrics, read_samples

APP = Path(__file__).parents[2] / "apps" / "train_llm.py"
PATIENCE = 600
ONE_NODE = {
    "RAY_USAGE_STATS_ENABLED": "0",
    "RAY_ENABLE_UV_RUN_RUNTIME_ENV": "0",
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
}


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as placeholder:
        return placeholder.getsockname()[1]


def resource(ranks=1, engines=1):
    return f"--resource '{json.dumps({'actor': [ranks, 0], 'rollout': [engines, 0]})}'"


class Drivers:
    """Starts drivers. Their descendants inherit a marker variable, which finds any process that is left over."""

    def __init__(self, fork_servers):
        self.fork_servers = fork_servers
        self.environment = os.environ | {"TEST_MARK": uuid.uuid4().hex, "WANDB_ERROR_REPORTING": "false"}
        self.process, self.log = None, Path("driver.log")
        self.python = sys.executable

    def __enter__(self):
        return self

    def __exit__(self, *_):
        for process in self.descendants():
            with suppress(psutil.NoSuchProcess):
                process.kill()
        if self.process:
            self.process.wait()

    def disable_forking(self):
        """From now on, every process imports what it needs itself, as a user's do."""
        folders = self.environment["PYTHONPATH"].split(os.pathsep)
        folders.remove(str(self.fork_servers.folder))
        self.environment["PYTHONPATH"] = os.pathsep.join(folders)

    def start(self, flags, prefix=()):
        command = [*prefix, self.python, APP, *shlex.split(flags)]
        # Under nohup the driver would inherit an ignored SIGHUP, and rightly go on through a hang-up.
        options = {"process_group": 0, "preexec_fn": partial(signal.signal, signal.SIGHUP, signal.SIG_DFL)}
        with self.log.open("w") as log:
            self.process = subprocess.Popen(command, stdout=log, stderr=log, env=self.environment, **options)

    def start_head(self, home, port):
        """A cluster of one node, as `ray start &` in a script makes it, with the cloud probes off."""
        (home / "ray_bootstrap_config.yaml").write_text("{}")
        flags = (
            f"start --head --port={port} --num-cpus=3 --include-dashboard=false --object-store-memory=200000000 "
            # Other tests run at the same time, so no port is the default one.
            f"--ray-client-server-port={free_port()} --dashboard-agent-listen-port=0 --dashboard-port={free_port()} "
            "--min-worker-port=0 --max-worker-port=0"
        )
        command = [
            "sh",
            "-c",
            'trap "" INT QUIT && exec "$@"',
            "-",
            Path(sys.executable).with_name("ray"),
            *flags.split(),
        ]
        subprocess.check_call(command, env=self.environment | {"HOME": str(home)}, stdout=subprocess.DEVNULL, cwd=home)

    def finish(self, code=0):
        assert self.process.wait(PATIENCE) == code, self.log.read_text()
        return self.log.read_text()

    def run(self, flags, code=0):
        self.start(f"--config job.yaml {flags}")
        log = self.finish(code)
        self.expect_none_left()
        return log

    def descendants(self):
        mark = self.environment["TEST_MARK"]
        marked = [p for p in psutil.process_iter(["environ"]) if (p.info["environ"] or {}).get("TEST_MARK") == mark]
        return self.fork_servers.with_forks(marked)

    def expect_none_left(self):
        assert not psutil.wait_procs(self.descendants(), timeout=90)[1] or not self.descendants()

    def until(self, condition):
        deadline = time.monotonic() + PATIENCE
        while not (result := condition()):
            assert self.process.poll() is None, self.log.read_text()
            assert time.monotonic() < deadline, self.log.read_text()
            time.sleep(0.05)
        return result


def status(run):
    file = Path(run, "status.json")
    return json.loads(file.read_text()) if file.exists() else {}


def mean_gradient(model, run):
    """Adam's first moment, which is a weighted sum of the run's gradients, from a checkpoint of any world size."""
    spec = inspect_model(ModelConfig(hf_checkpoint=str(model), device="cpu"))
    trainer = TorchTrainer(Policy(spec, trainable=True), TrainerConfig())
    trainer.load(checkpoint_file(run).parent)
    trainer.save(whole := Path(f"{run}-whole"))
    moments = load_file(whole / "optimizer.safetensors")
    return torch.cat([moments[key].flatten() for key in sorted(moments) if key.endswith("/exp_avg")])


def assert_each_prompt_trained_once(run, *, prompts_a_step, staleness, failed=0):
    """The samples, the metrics and the ledger of the final weights agree."""
    checkpoints = Checkpoints(run)
    steps = range(1, checkpoints.steps()[-1] + 1)
    directory, state = checkpoints.read(steps[-1])
    rows = [row for row in read_metrics(run) if row["step"]]
    assert [row["step"] for row in rows] == list(steps)
    samples = {step: read_samples(run, step) for step in steps}
    groups = sorted(group for own in samples.values() for group in {sample["group"] for sample in own})
    ledger = state["ledger"]
    assert groups == sorted(set(range(ledger["issued"])) - set(ledger["waiting"]))
    assert (ledger["trained"], sum(ledger["failed"].values())) == (prompts_a_step * len(steps) - failed, failed)
    assert json.loads((directory / "trainer.json").read_text())["updates"] == sum(row["train/updates"] for row in rows)
    lags = {step - 1 - version for step, own in samples.items() for sample in own for version in sample["versions"]}
    assert lags <= set(range(staleness + 1))
