import os
import re
from pathlib import Path

import pytest

from end_to_end.jobs import assert_refused
from relax_backends.doctor import checkup, environment, trials
from relax_backends.kernels.cpu.kernels import CpuKernels
from relax_backends.trainer.optimizer import Optimizer


@pytest.fixture(autouse=True)
def _small_models(monkeypatch):
    """The checks are the real ones, at the widths of the other tests' models."""
    tiny = checkup._LEARNER | {"vocab_size": 300}
    monkeypatch.setattr(checkup, "QWEN3_1_7B", tiny)
    monkeypatch.setattr(checkup, "_SMALL", tiny)


def verdicts(outcome):
    return [(subject, verdict) for verdict, subject in re.findall(r"^(ok|note|fault) +([^:]+):", outcome.out, re.M)]


def test_doctor_finds_this_machine_ready_and_writes_nothing(job):
    before = sorted(os.listdir())  # noqa: PTH208
    outcome = job.command("doctor --device cpu --save runs/new")
    assert (outcome.code, outcome.out.splitlines()[-1]) == (0, "Ready."), outcome.out
    found = verdicts(outcome)
    assert found.count(("Kernel", "ok")) > 8
    assert {"Versions", "Memory", "Disk", "Megatron", "SGLang", "Hardware", "Generation", "Training"} < dict(
        found
    ).keys()
    scores = re.findall(r"(\S+) in float32: a held-out score went from (\S+) to (\S+)", outcome.out)
    assert [family for family, *_ in scores] == ["qwen3", "qwen3_5_text", "gemma3_text", "gpt_oss"]
    for _, first, last in scores:
        assert float(first) < 0.6 < 0.9 <= float(last)
    for kind in ("windowed capped attention", "attention with sinks", "latent attention", "delta rule", "convolution"):
        assert re.search(f"^ok +Kernel: .*{kind}'s gradient|^ok +Kernel: .*{kind}' gradient", outcome.out, re.M)
    assert sorted(os.listdir()) == before  # noqa: PTH208


def test_doctor_reports_each_fault_and_goes_on(job, monkeypatch):
    right = CpuKernels.swiglu
    monkeypatch.setattr(CpuKernels, "swiglu", lambda *args: right(*args) * 1.01)
    monkeypatch.setattr(checkup, "LAYER_KINDS", checkup.LAYER_KINDS[:2])
    monkeypatch.setattr(checkup, "_LEARNERS", checkup._LEARNERS[:1])
    monkeypatch.setattr(Optimizer, "step", lambda _: {})
    monkeypatch.setattr(trials, "_LEARNING_STEPS", 2)
    monkeypatch.setattr(trials, "measure_machine", lambda *_: 1 / 0)
    Path("old").write_text("#!/bin/sh\necho 0.4.1\n")
    Path("old").chmod(0o755)
    outcome = job.command("doctor --device cpu --save job.yaml/run --megatron-python ./none --sglang-python ./old")
    faults = [subject for subject, verdict in verdicts(outcome) if verdict == "fault"]
    assert (outcome.code, faults) == (1, ["Disk", "Megatron", "SGLang", "Kernel", "Learning", "Speed"])
    assert "0.4.1, but we support" in outcome.out
    assert re.search("SwiGLU: 0.01 from the reference.*--kernels reference", outcome.out)


def test_doctor_tells_a_missing_compiler(monkeypatch):
    assert environment.triton_compiler().verdict == "ok"
    monkeypatch.setenv("CC", "no-such-compiler")
    assert environment.triton_compiler().verdict == "fault"


def test_doctor_expects_the_sglang_that_is_built():
    assert (
        f"sglang=={environment.SGLANG_VERSION} "
        in (Path(__file__).parents[2] / "scripts/backends/build.sh").read_text()
    )


@pytest.mark.parametrize(("flags", "cause"), [("--config job.yaml", "--dry-run"), ("--devise cpu", "--device")])
def test_doctor_refuses_a_mistake(job, flags, cause):
    assert_refused(job.command(f"doctor {flags}"), cause)


def test_doctor_sums_over_processes():
    assert environment.all_reduce_failures("gloo", 2) == []
