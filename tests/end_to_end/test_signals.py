from pathlib import Path
from signal import SIGINT, SIGKILL, SIGTERM

import pytest

from end_to_end.interrupted import run_interrupted
from end_to_end.jobs import checkpoint_file, column, seeded_metrics, weights
from runkit import Checkpoints, read_samples

pytestmark = pytest.mark.usefixtures("warm_python")

UPDATE = "relax_backends.TorchTrainer.step"
SAVE = "relax_backends.trainer.snapshot.RankSnapshot.write"
RECORD = "relax_app.recorder.FolderRecorder.record"
HELDOUT = "--eval-prompt-data heldout heldout.jsonl"


def test_signals_kills_at_any_moment_resume_to_the_same_weights(job):
    flags = (
        f"{HELDOUT} --num-rollout 6 --save-interval 2 --rollout-shuffle --global-batch-size 4 --kl-loss-coef 0.1 "
        "--lr-decay-style cosine --advantage-estimator dapo --over-sampling-batch-size 3"
    )
    job.run(f"{flags} --save unbroken")
    for command, after, call, logged, saved in [
        (f"--config job.yaml {flags} --save run", RECORD, 2, 1, []),  # Before the first checkpoint.
        ("--load run", UPDATE, 7, 3, [2]),  # Between the two updates of step 4.
        ("--load run", SAVE, 2, 6, [2, 4]),  # In the last checkpoint, before it is committed.
    ]:
        committed = f"run/checkpoints/step-{saved[-1]:06}" if saved else "."
        outcome = run_interrupted(command, SIGKILL, after=after, call=call, once=committed)
        assert outcome.code == -SIGKILL, outcome.log
        assert (seeded_metrics("run")[-1]["step"], Checkpoints("run").steps()) == (logged, saved)
    assert list(Path("run/checkpoints").glob(".partial-*"))

    job.load("run")
    for name in ("model.safetensors", "optimizer.safetensors"):
        assert checkpoint_file("run", 6, name).read_bytes() == checkpoint_file("unbroken", 6, name).read_bytes()
    assert [row["step"] for row in seeded_metrics("run")] == list(range(7))
    assert seeded_metrics("run") == seeded_metrics("unbroken")
    assert all(read_samples("run", step) == read_samples("unbroken", step) for step in range(1, 7))
    assert not list(Path("run/checkpoints").glob(".*"))


def test_signals_sigterm_saves_and_a_resume_makes_up_the_evaluation(job):
    job.run(f"{HELDOUT} --num-rollout 3 --save unbroken")
    outcome = run_interrupted(
        f"--config job.yaml {HELDOUT} --num-rollout 3 --save run --save-hf out", SIGTERM, after=RECORD, call=2
    )
    assert outcome.code == 128 + SIGTERM, outcome.log
    assert "Continue with --load run --save-hf out" in outcome.log
    assert Checkpoints("run").steps() == [1]
    assert Path("run/report.html").exists()

    outcome = run_interrupted("--load run --save-hf out", SIGTERM, after=UPDATE, call=2)
    assert outcome.code == 128 + SIGTERM, outcome.log
    assert (Checkpoints("run").steps(), list(column("run", "eval/heldout"))) == ([1, 3], [0])
    assert not Path("out").exists()

    job.load("run --save-hf out")
    assert weights("run") == weights("unbroken")
    assert seeded_metrics("run") == seeded_metrics("unbroken")
    assert Path("out/model.safetensors").exists()


def test_signals_a_second_interrupt_does_not_wait_for_the_device(job):
    outcome = run_interrupted("--config job.yaml --save run", SIGINT, SIGINT, after=UPDATE)
    assert outcome.code == 130
    assert outcome.log.splitlines()[-1].startswith("interrupted")
    assert "Traceback" not in outcome.log
