import json
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

from end_to_end.jobs import checkpoint_file, column
from on_ray.drivers import assert_each_prompt_trained_once, resource
from relax_backends import ModelConfig, Policy, TorchTrainer, TrainerConfig, inspect_model
from runkit import read_samples

pytestmark = pytest.mark.ray

WITH_EVERY_ROLE = "--kl-loss-coef 0.1 --kl-loss-type k3 --global-batch-size 4"


def mean_gradient(model, run):
    """Adam's first moment, which is a weighted sum of the run's gradients, from a checkpoint of any world size."""
    spec = inspect_model(ModelConfig(hf_checkpoint=str(model), device="cpu"))
    trainer = TorchTrainer(Policy(spec, trainable=True), TrainerConfig())
    trainer.load(checkpoint_file(run).parent)
    trainer.save(whole := Path(f"{run}-whole"))
    moments = load_file(whole / "optimizer.safetensors")
    return torch.cat([moments[key].flatten() for key in sorted(moments) if key.endswith("/exp_avg")])


@pytest.mark.parametrize(
    ("objective", "cluster"),
    [
        pytest.param("", f"--colocate --offload-train {resource()} --bus-sampler sequential", id="colocate-1"),
        pytest.param(WITH_EVERY_ROLE, f"--colocate {resource(ranks=2)} --bus-sampler rank-aware", id="colocate-2"),
        pytest.param(WITH_EVERY_ROLE, f"--fully-async {resource()} --bus-storage RayStore", id="async-1"),
        pytest.param("", f"--fully-async {resource(ranks=2, engines=2)} --delta-sync", id="async-2"),
    ],
)
def test_schedule_gives_the_embedded_gradient(job, drivers, tiny_model, objective, cluster):
    flags = f"{objective} --lr 1e-4 --clip-grad 0 --eval-prompt-data heldout heldout.jsonl"
    job.run(f"{flags} --save embedded")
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
