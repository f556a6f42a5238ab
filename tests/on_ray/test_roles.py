"""Critic, teacher, judge, adapters, media and agents on Ray. Each run has several."""

import os
import signal
from pathlib import Path

import pytest
import torch

from end_to_end.jobs import checkpoint_file, column, write_rows
from on_ray.drivers import assert_each_prompt_trained_once, resource, status
from relax_backends.trainer.checkpoint import Checkpoint
from runkit import read_samples
from tiny_multimodal import tiny_multimodal, write_image

pytestmark = pytest.mark.ray

VERDICTS = """
def read(reply):
    return sum(map(ord, reply)) % 97 / 97
"""
GALLERY = """
from PIL import Image

class Gallery:
    def reset(self):
        self.turns = 0

    def step(self, text):
        self.turns += 1
        picture = Image.new("RGB", (64, 64), (sum(map(ord, text)) % 256, 90, 30))
        return ["And this?", picture], self.turns == 2, {"reward": sum(map(ord, text)) % 97 / 97}
"""


@pytest.fixture
def every_model(job, tiny_model):
    Path("verdicts.py").write_text(VERDICTS)
    return (
        "--advantage-estimator ppo --lambd 0.9 --kl-coef 0.1 --global-batch-size 4 --lora-rank 4 "
        f"--opd-teacher-load {tiny_model('qwen3', seed=1)} --opd-kl-coef 0.1 --rm-type genrm "
        f"--genrm-model-path {tiny_model(seed=2)} --genrm-template {{{{response}}}} "
        "--genrm-parser-path verdicts.py:read --genrm-max-response-len 3"
    )


def first_moments(run, folder=""):
    """Adam's first moments, which are a weighted sum of the run's gradients."""
    checkpoint = Checkpoint(checkpoint_file(run).parent / folder)
    return torch.cat(
        [checkpoint.read(key).flatten() for key in sorted(checkpoint.optimizer_keys()) if key.endswith("/exp_avg")]
    )


def assert_same_as_embedded(folders=("",)):
    for step in (1, 2):
        ray, embedded = (read_samples(run, step) for run in ("ray", "embedded"))
        for key in ("response", "reward", "turns"):
            assert [row.get(key) for row in ray] == [row.get(key) for row in embedded]
    for folder in folders:
        expected = first_moments("embedded", folder)
        assert (first_moments("ray", folder) - expected).norm() < 1e-3 * expected.norm()
    assert max(column("ray", "train/logprob_gap").values()) < 1e-4


def test_critic_teacher_judge_and_adapters_give_the_embedded_gradient(job, drivers, every_model):
    job.run(f"{every_model} --save embedded")
    assert "Traceback" not in drivers.run(f"{every_model} {resource(ranks=2)} --offload-train --save ray")
    assert_same_as_embedded(["", "critic"])
    assert column("ray", "train/teacher_kl") == pytest.approx(column("embedded", "train/teacher_kl"), abs=1e-4)


def test_sampling_masks_and_a_teachers_top_k_give_the_embedded_gradient(job, drivers, tiny_model):
    flags = f"--rollout-top-p 0.7 --global-batch-size 4 --opd-teacher-load {tiny_model(seed=1)} --opd-log-prob-top-k 4"
    job.run(f"{flags} --save embedded")
    assert "Traceback" not in drivers.run(f"{flags} {resource()} --fully-async --max-staleness 0 --save ray")
    assert_same_as_embedded()


def test_async_ppo_survives_the_loss_of_its_judge_and_its_critic(drivers, every_model):
    cluster = f"{resource()} --fully-async --max-staleness 1"
    drivers.start(f"--config job.yaml {every_model} {cluster} --num-rollout 9999 --save-interval 2 --save run")

    def trains_on(restarts):
        def all_up():
            found = status("run")
            services = found.get("services", {}).values()
            return services and len(found["restarts"]) == restarts and all(s["state"] == "up" for s in services)

        drivers.until(all_up)
        version = status("run")["version"]
        drivers.until(lambda: status("run")["version"] > version + 3)

    trains_on(0)
    for restarts, role in enumerate(("genrm", "critic"), start=1):
        os.kill(status("run")["services"][role]["pids"][0], signal.SIGKILL)
        trains_on(restarts)
    drivers.process.terminate()
    drivers.finish(128 + signal.SIGTERM)
    drivers.expect_none_left()
    assert_each_prompt_trained_once("run", prompts_a_step=2, staleness=1)
    assert set(column("run", "rollout/reward_errors").values()) == {0}
    assert max(column("run", "train/staleness").values()) == 1
    saved = checkpoint_file("run").parent
    assert Checkpoint(saved / "critic").updates == Checkpoint(saved).updates


def test_moving_reference_on_two_ranks_fully_async_resumes_as_the_embedded_one(job, drivers):
    flags = "--advantage-estimator reinforce_plus_plus --kl-coef 0.1 --kl-loss-type k2 --ref-update-interval 2"
    job.run(f"{flags} --num-rollout 6 --save embedded")
    job.run(f"{flags} --num-rollout 3 --save ray")
    drivers.run(f"--load ray --num-rollout 5 {resource(ranks=2)} --fully-async")
    job.load("ray --num-rollout 6 --resource null --no-fully-async")
    assert_same_as_embedded()
    assert column("ray", "train/kl") == pytest.approx(column("embedded", "train/kl"), rel=1e-2, abs=1e-9)


def test_agent_that_sees_pictures_gives_the_embedded_gradient(job, drivers):
    Path("gallery.py").write_text(GALLERY)
    rows = [{"input": "What is <image>?", "pictures": str(write_image(Path(f"{n}.png"), seed=n))} for n in range(3)]
    write_rows("train.jsonl", [*rows, {"input": "No picture."}])
    flags = (
        f"--hf-checkpoint {tiny_multimodal('qwen3_vl')} --multimodal-keys image pictures --apply-chat-template "
        "--agent-env gallery.py:Gallery --rollout-max-response-len 200 --rollout-stop a e i o u 1 2 3 --lr 1e-4"
    )
    job.run(f"{flags} --save embedded")
    assert "Traceback" not in drivers.run(f"{flags} {resource(ranks=2)} --hybrid --save ray")
    assert_same_as_embedded()
    assert max(len(row["turns"]) for row in read_samples("ray", 1)) == 3
