from importlib import resources
from pathlib import Path

import pytest
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from end_to_end.jobs import assert_refused, column, contents, seeded_metrics, succeeded, weights, write_rows
from runkit import Checkpoints, read_metrics, read_samples

STEP_KEYS = {"step", "seconds", "rollout/reward", "rollout/reward_errors", "perf/step_seconds", "eval/heldout"} | {
    f"train/{name}" for name in ("loss", "grad_norm", "logprob_gap")
}


def test_run_folder_holds_the_documented_files_and_keys(job):
    job.run("--eval-prompt-data heldout heldout.jsonl --save run")
    names = {path.name for path in Path("run").glob("[!.]*")}
    files = {"config.yaml", "metrics.jsonl", "plan.json", "report.html"}
    assert names == {*files, "samples", "evaluations", "checkpoints", "tensorboard"}
    assert read_metrics("run")[-1].keys() >= STEP_KEYS
    assert {path.suffix for path in contents("run/checkpoints")} == {".safetensors", ".json"}
    samples = read_samples("run", 2)
    assert len(samples) == 8
    assert samples[0].keys() >= {"prompt", "response", "label", "reward", "advantage", "status"}
    assert column("run", "rollout/reward")[2] == pytest.approx(sum(row["reward"] for row in samples) / 8)

    events = EventAccumulator("run/tensorboard").Reload()
    for key in STEP_KEYS - {"step", "seconds"}:
        assert {event.step: event.value for event in events.Scalars(key)} == pytest.approx(column("run", key))


def test_run_folder_config_repeats_the_run_from_another_directory(job, monkeypatch):
    job.run(
        "--advantage-estimator dapo --rollout-shuffle --seed 3 --eval-prompt-data heldout heldout.jsonl --save run"
    )
    Path("elsewhere").mkdir()
    monkeypatch.chdir("elsewhere")
    succeeded(job.command("--config ../run/config.yaml --save again"))
    assert weights("again") == weights("../run")
    assert seeded_metrics("again") == seeded_metrics("../run")


def test_run_folder_is_overwritten_only_when_asked(job):
    job.run("--save run")
    before = contents("run")
    for flags in ("", "--dry-run", "--eval-only --eval-prompt-data heldout heldout.jsonl"):
        assert_refused(job.attempt(f"--save run {flags}"), "--load run", "--overwrite")
    assert contents("run") == before

    Path("run/notes.txt").write_text("mine")
    job.run("--save run --overwrite --num-rollout 1")
    assert Checkpoints("run").steps() == list(column("run", "step")) == [1]
    assert Path("run/notes.txt").read_text() == "mine"


def test_run_folder_is_new_for_each_run_that_names_none(job, monkeypatch):
    monkeypatch.setattr("runkit.destination.strftime", lambda _: "same-second")
    job.run("--num-rollout 1")
    job.run("--num-rollout 1")
    assert len(list(Path("runs").glob("*/metrics.jsonl"))) == 2


def test_run_folder_report_keeps_html_as_text(job, monkeypatch):
    write_rows("html.jsonl", [{"input": "<img src=x>", "label": "<iframe>"}])
    monkeypatch.setattr("transformers.PreTrainedTokenizerBase.decode", lambda *_, **__: "<script>go()</script>")
    job.run("--prompt-data html.jsonl --save run")
    own_script = resources.files("relax_app").joinpath("templates/sample_browser.js").read_text()
    page = Path("run/report.html").read_text().replace(f"<script>{own_script}</script>", "", 1)
    for tag in ("script", "img", "iframe"):
        assert f"&lt;{tag}" in page
        assert f"<{tag}" not in page
