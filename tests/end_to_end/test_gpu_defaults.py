from pathlib import Path

import pytest

from end_to_end.jobs import assert_refused, column
from relax_app.layering import compose
from relax_app.plan import load_task
from runkit import Layer

ON_GPUS = {"resource": {"actor": [1, 1], "rollout": [1, 1]}, "device": "auto"}


@pytest.mark.parametrize(
    ("settings", "corrects"),
    [
        ({}, False),
        ({"dtype": "bfloat16"}, True),
        ({"dtype": "bfloat16", "use_tis": False}, False),
        ({"dtype": "bfloat16", "use_rollout_logprobs": True}, False),
        (ON_GPUS, True),
        (ON_GPUS | {"dtype": "float32"}, False),
    ],
)
def test_bfloat16_corrects_for_the_engine_unless_told_otherwise(job, settings, corrects):
    assert load_task(compose(Path("job.yaml"), Layer(settings, "flags")))[1].config.use_tis is corrects


def test_bfloat16_run_keeps_its_correction_on_a_resume_and_a_float32_repeat_drops_it(job):
    job.run("--dtype bfloat16 --tis-clip 1.5 --num-rollout 1 --save run")
    job.load("run --num-rollout 2")
    assert list(column("run", "train/tis_weight").values()) == pytest.approx([1, 1], abs=0.1)
    assert job.command("--config run/config.yaml --dtype float32 --save again").code == 0
    assert not column("again", "train/tis_weight")


def test_tis_clip_is_refused_where_nothing_is_corrected(job):
    assert_refused(job.attempt("--tis-clip 3"), "tis_clip", "needs --use-tis")


@pytest.mark.parametrize("flag", ["cuda-graphs", "sparse-attention", "pinned-offload"])
def test_switch_that_became_the_default_says_so(job, flag):
    assert_refused(job.attempt(f"--{flag}"), f"leave out {flag.replace('-', '_')}", "by default")


def test_reference_kernels_train_alike(job):
    job.run("--save tuned")
    assert "reference kernels" in job.run("--kernels reference --save plain").log
    for metric in ("rollout/reward", "train/grad_norm"):
        assert column("plain", metric) == pytest.approx(column("tuned", metric), rel=1e-3)
