import json
import os
import shutil
import signal
from pathlib import Path

import pytest

from end_to_end.jobs import column
from on_ray.drivers import assert_each_prompt_trained_once, mean_gradient, resource, status
from runkit import read_samples

pytestmark = pytest.mark.ray

WITH_EVERY_ROLE = "--kl-loss-coef 0.1 --kl-loss-type k3 --global-batch-size 4"
REPLICAS = """--rollout-replicas 2 --resource '{"actor":[1,0],"rollout":[1,0],"reference":[2,0],"actor_fwd":[2,0]}'"""
TWO_UNITS = "--bus-options '{\"num_data_storage_units\": 2}'"


@pytest.mark.parametrize(
    ("objective", "cluster"),
    [
        pytest.param("", f"--colocate --offload-train {resource()} --bus-sampler sequential", id="colocate-1"),
        pytest.param(WITH_EVERY_ROLE, f"--colocate {resource(ranks=2)} --bus-sampler group", id="colocate-2"),
        pytest.param(WITH_EVERY_ROLE, f"--fully-async {REPLICAS} --bus-storage RayStore", id="async-1"),
        pytest.param("", f"--fully-async {resource(ranks=2, engines=2)} --delta-sync {TWO_UNITS}", id="async-2"),
    ],
)
def test_schedule_gives_the_embedded_gradient(job, drivers, tiny_model, objective, cluster):
    flags = f"{objective} --lr 1e-4 --clip-grad 0 --eval-prompt-data heldout heldout.jsonl"
    job.run(f"{flags} --save embedded")
    if "--offload-train" in cluster:  # The smallest run also shows that nothing depends on a preloaded module.
        drivers.disable_forking()
    log = drivers.run(f"{flags} {cluster} --save ray")
    assert "Traceback" not in log
    for step in (1, 2):
        assert [row["response"] for row in read_samples("ray", step)] == [
            row["response"] for row in read_samples("embedded", step)
        ]
    expected = mean_gradient(tiny_model(), "embedded")
    assert (mean_gradient(tiny_model(), "ray") - expected).norm() < 1e-3 * expected.norm()
    assert max(column("ray", "train/logprob_gap").values()) < 1e-4
    assert column("ray", "eval/heldout") == column("embedded", "eval/heldout")
    assert_each_prompt_trained_once("ray", prompts_a_step=2, staleness=0)


def test_hybrid_with_partial_rollouts_keeps_the_limit_and_reports_everywhere(job, drivers):
    drivers.run(
        f"--hybrid {resource()} --max-staleness 2 --partial-rollout --over-sampling-batch-size 4 {WITH_EVERY_ROLE} "
        "--rollout-max-response-len 48 --num-rollout 10 --use-wandb --wandb-mode offline --save run --save-hf out"
    )
    assert_each_prompt_trained_once("run", prompts_a_step=2, staleness=2)
    assert max(column("run", "train/staleness").values()) > 0
    assert len(column("run", "train/tis_weight")) == 10
    assert Path("out/model.safetensors").exists()
    spans = {
        (event["cat"], event["name"]) for event in json.loads(Path("run/trace.json").read_text()) if "cat" in event
    }
    assert {
        ("rollout", "produce 10"),
        ("actor", "process 10"),
        ("actor", "publish 10"),
        ("engine-0", "generate"),
    } <= spans
    (offline,) = Path("run/wandb").glob("offline-run-*/*.wandb")
    assert b"train/staleness" in offline.read_bytes()
    assert "has ended" in job.command("status run").out
    job.load("run --eval-only --eval-prompt-data heldout heldout.jsonl")


@pytest.mark.parametrize("schedule", ["colocate", "hybrid"])
def test_schedule_gives_each_process_its_gpu(drivers, schedule):
    """Ray is told of GPUs that do not exist, and the plugin computes on the CPU."""
    shutil.copy(Path(__file__).with_name("pretend_gpus.py"), "pretend_gpus.py")
    drivers.environment["RAY_OVERRIDE_RESOURCES"] = '{"GPU": 4}'
    gpus = """--device auto --resource '{"actor": [1, 1], "rollout": [1, 1]}'"""
    drivers.start(f"--config job.yaml --{schedule} {gpus} --plugins pretend_gpus.py --num-rollout 9999 --save run")

    def seen_by(name):
        (pid,) = drivers.until(lambda: status("run").get("services", {}).get(name, {}).get("pids"))
        return pid, Path(f"gpus-{pid}").read_text()

    (_, trainers), (pid, engines) = seen_by("actor"), seen_by("engine-0")
    assert {trainers, engines} <= set("0123")
    assert (trainers == engines) == (schedule == "colocate")
    drivers.until(lambda: status("run")["version"])
    os.kill(pid, signal.SIGKILL)
    assert (seen_by("engine-1")[1] == trainers) == (schedule == "colocate")
    version = status("run")["version"]
    drivers.until(lambda: status("run")["version"] > version + 1)
