"""`train-llm` with each pairing of trainer and engine, as a user runs it."""

import os
import shlex
import signal
import time
from pathlib import Path

import psutil
import pytest

from end_to_end.jobs import column
from end_to_end.test_multimodal import changed, media_job
from on_ray.drivers import assert_each_prompt_trained_once, mean_gradient, resource, status
from runkit import read_samples
from sglang_servers import SGLANG_PYTHON, forking_python, stop_shared

pytestmark = [pytest.mark.backends, pytest.mark.ray]

ROOT = Path(__file__).parents[2]
MEGATRON = f"--train-backend megatron --megatron-python {ROOT}/.backends/megatron/bin/python"
WITH_EVERY_ROLE = "--kl-loss-coef 0.1 --kl-loss-type k3 --global-batch-size 4"
HELDOUT = "--eval-prompt-data heldout heldout.jsonl"


@pytest.fixture(autouse=True)
def _room_for_a_cluster():
    stop_shared()


@pytest.fixture
def sglang(tmp_path_factory):
    return f"--rollout-backend sglang --sglang-python {forking_python(tmp_path_factory.mktemp('bin'))}"


def assert_engine_follows_trainer(run, steps):
    """The rate is so high that an engine one version behind would be off by far more."""
    assert min(column(run, "train/grad_norm").values()) > 0
    gaps = column(run, "train/logprob_gap")
    assert list(gaps) == list(range(1, steps + 1))
    assert max(gaps.values()) < 1e-3


def test_megatron_with_sglang_colocated_from_the_ordinary_environment(job, drivers, sglang):
    """It begins from a LoRA run of the torch trainer, which then begins from it in turn."""
    job.run(f"{HELDOUT} --lora-rank 2 --lr 3e-2 --save lora")
    drivers.python = ROOT / ".venv/bin/python"
    layout = f"{resource(ranks=2)} --colocate --offload-train --pipeline-model-parallel-size 2 --fine-tune lora"
    log = drivers.run(f"{MEGATRON} {sglang} {layout} {HELDOUT} --num-rollout 3 --lr 1e-2 --save run --save-hf out")
    assert "Traceback" not in log
    assert_engine_follows_trainer("run", 3)
    assert_each_prompt_trained_once("run", prompts_a_step=2, staleness=0)
    job.run(f"--eval-only --hf-checkpoint out {HELDOUT} --save exported")
    job.run(f"{HELDOUT} --fine-tune run --save torch")
    lora, run, exported, torch = (column(name, "eval/heldout") for name in ("lora", "run", "exported", "torch"))
    assert lora[0] != lora[2] == run[0] != run[3] == exported[0] == torch[0]


DIES_WHILE_SAVING = """
import os, signal
from pathlib import Path
from relax_backends.trainer.snapshot import RankSnapshot

def write(snapshot, directory, write=RankSnapshot.write):
    if (snapshot.rank, snapshot.state.updates) == (1, 2) and not Path("killed").exists():
        Path("killed").touch()
        os.kill(os.getpid(), signal.SIGKILL)
    write(snapshot, directory)

RankSnapshot.write = write
"""


def test_megatron_lora_reaches_sglang_and_outlives_a_rank_killed_while_it_saves(drivers, sglang):
    Path("dies.py").write_text(DIES_WHILE_SAVING)
    layout = f"{resource(ranks=2)} --colocate --tensor-model-parallel-size 2 --use-distributed-optimizer"
    training = "--lora-rank 2 --lr 3e-2 --kl-loss-coef 0.1 --use-precision-aware-optimizer --optimizer-cpu-offload"
    saving = "--num-rollout 4 --save-interval 1 --keep-checkpoints 2 --plugins dies.py --save run --save-hf out"
    log = drivers.run(f"{MEGATRON} {sglang} {layout} {training} {saving}")
    assert "The trainer goes back to step 1." in log
    assert_engine_follows_trainer("run", 4)
    assert_each_prompt_trained_once("run", prompts_a_step=2, staleness=0)
    assert sorted(path.name for path in Path("run/checkpoints").iterdir()) == ["step-000003", "step-000004"]
    assert column("run", "train/kl")[1] < 1e-6 < column("run", "train/kl")[4]
    assert Path("out/adapter_model.safetensors").is_file()


def test_megatron_with_sglang_async_replaces_a_server_killed_mid_generation(drivers, sglang):
    layout = f"{resource(ranks=2)} --fully-async --max-staleness 1 --tensor-model-parallel-size 2"
    drivers.start(
        f"--config job.yaml {MEGATRON} {sglang} {layout} --rollout-max-response-len 48 --num-rollout 9999 --save run"
    )

    def engine(name):
        return status("run").get("services", {}).get(name, {})

    drivers.until(lambda: status("run").get("version"))
    servers = psutil.Process(engine("engine-0")["pids"][0]).children(recursive=True)

    def freeze_with_open_requests():
        """Frozen in a weight update it gets no request, so it is thawed before the watchdog gives up on it."""
        for process in servers:
            process.suspend()
        time.sleep(3)
        if engine("engine-0").get("requests"):
            return True
        frozen_at = status("run")["version"]
        for process in servers:
            process.resume()
        drivers.until(lambda: status("run")["version"] > frozen_at + 1)
        return False

    drivers.until(freeze_with_open_requests)
    version = status("run")["version"]
    for process in servers:
        process.kill()
    drivers.until(lambda: engine("engine-1") and status("run")["version"] > version + 3)
    os.kill(drivers.process.pid, signal.SIGTERM)
    drivers.finish(128 + signal.SIGTERM)
    drivers.expect_none_left()
    assert len(status("run")["restarts"]) == 1
    assert_each_prompt_trained_once("run", prompts_a_step=2, staleness=1)
    assert column("run", "train/logprob_gap")[1] < 1e-3


def test_megatron_with_the_embedded_engine_gives_torchs_gradient(job, drivers, tiny_model):
    model = tiny_model("qwen3_moe")
    flags = f"--hf-checkpoint {model} {WITH_EVERY_ROLE} --lr 1e-4 --clip-grad 0"
    job.run(f"{flags} --save torch")
    layout = f"{resource(ranks=2)} --hybrid --expert-model-parallel-size 2 --use-distributed-optimizer"
    drivers.run(f"{flags} {MEGATRON} {layout} --save megatron")
    for step in (1, 2):
        responses = [[row["response"] for row in read_samples(run, step)] for run in ("torch", "megatron")]
        assert responses[0] == responses[1]
    expected = mean_gradient(model, "torch")
    assert (mean_gradient(model, "megatron") - expected).norm() < 1e-3 * expected.norm()


def test_megatron_resumes_moves_and_saves_torchs_moving_reference(job, drivers):
    flags = "--kl-loss-coef 0.1 --kl-loss-type k2 --ref-update-interval 2"
    job.run(f"{flags} --num-rollout 6 --save torch")
    job.run(f"{flags} --num-rollout 3 --save mixed")
    layout = f"{resource(ranks=2)} --tensor-model-parallel-size 2 --use-distributed-optimizer"
    drivers.run(f"--load mixed --num-rollout 5 {MEGATRON} {layout}")
    job.load("mixed --num-rollout 6 --train-backend torch --resource null")
    assert column("mixed", "train/kl") == pytest.approx(column("torch", "train/kl"), rel=1e-2, abs=1e-9)


def test_megatron_with_sglang_trains_on_images_video_and_audio(drivers, sglang):
    layout = f"{resource(ranks=2)} --colocate --tensor-model-parallel-size 2 --kl-loss-coef 0.1"
    flags = shlex.join(media_job("qwen3_omni_moe").split()) + " --num-rollout 2 --lr 1e-2 --weight-decay 0"
    drivers.run(f"{MEGATRON} {sglang} {layout} {flags} --save run --save-hf out")
    assert_engine_follows_trainer("run", 2)
    trained = changed("qwen3_omni_moe", "out")
    assert all(any(part in name for name in trained) for part in ("visual", "audio_tower", "lm_head"))


@pytest.mark.usefixtures("fork_server")
def test_torch_with_sglang_in_one_process(job):
    job.run(f"--rollout-backend sglang --sglang-python {SGLANG_PYTHON} --num-rollout 3 --lr 1e-2 --save run")
    assert_engine_follows_trainer("run", 3)


def test_unknown_megatron_option_is_refused_before_launch(drivers):
    log = drivers.run(f"{MEGATRON} {resource()} --megatron-overlap-grad-reduc --save run", code=2)
    assert "overlap_grad_reduce" in log
    assert not Path("run").exists()
