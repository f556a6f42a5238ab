"""`train-llm` sweeps. What they share with the swarm's, such as stops and the summary's format, is tested there."""

import csv
import json
import shutil
from pathlib import Path
from threading import Barrier

import pytest

from end_to_end.jobs import assert_refused, succeeded, weights, write_rows
from relax_app import train
from relax_app.layering import compose
from relax_app.sweep import LlmSweep
from runkit import Layer, read_config, read_metrics
from runkit.sweep import Outcome, runs_of
from runkit.sweep.worker import train_and_test

EVALUATED = "--eval-prompt-data heldout heldout.jsonl"
KEY = "key-5d20c4"


@pytest.fixture
def launched(monkeypatch):
    """Runs each job in this process. Gives the names of the runs that were launched."""
    names = []

    def in_this_process(job, should_stop, environment):
        names.append(job.folder.name)
        return train_and_test(job)

    monkeypatch.setattr("relax_app.sweep.run_in_process", in_this_process)
    return names


def summary():
    with Path("sweep/summary.csv").open(newline="") as file:
        return list(csv.DictReader(file))


def add_to_job(text):
    Path("job.yaml").write_text(Path("job.yaml").read_text() + text + "\n")


def test_sweep_of_seeds_equals_its_runs_alone_and_exports_each(job, warm_python):
    job.run(f"{EVALUATED} --seeds 1 2 --save sweep --save-hf out")
    job.run(f"{EVALUATED} --seed 2 --save alone --save-hf alone-out")
    assert weights("sweep/runs/seed-1") != weights("sweep/runs/seed-2") == weights("alone")
    first, second = (Path(f"out/seed-{seed}/model.safetensors").read_bytes() for seed in (1, 2))
    assert first != second == Path("alone-out/model.safetensors").read_bytes()
    assert [row["status"] for row in summary()] == ["done", "done"]
    assert float(summary()[1]["eval/heldout"]) == read_metrics("alone")[-1]["eval/heldout"]

    page = Path("sweep/report.html").read_text()
    assert all(words in page for words in ("2 of 2 done", "Held-out reward on heldout", "Final rollout reward"))
    for name in ("report.html", "plot.svg"):
        Path("sweep", name).unlink()
    succeeded(job.command("report sweep"))
    assert (Path("sweep/report.html").read_text(), Path("sweep/plot.svg").exists()) == (page, True)
    for flags, cause in (
        ("--load sweep --lr 0.5", "lr: seed-1 was trained with 0.001"),
        ("--load sweep --eval-only", "eval_only is for one run"),
        ("--load alone --seeds 1 2", "holds one run"),
        ("--config job.yaml --seeds 1 --save other --save-hf out", "seed-1 is not empty"),
        ("status sweep", "holds a sweep"),
    ):
        assert_refused(job.command(flags), cause)


def test_sweep_resumes_elsewhere_with_its_grid_and_tests(job, launched, monkeypatch):
    write_rows("hard.jsonl", [{"input": "zz 1:", "label": 1}])
    add_to_job(
        "grid: {reward: {a: {custom_rm_path: my_rewards.py:varied}, b: {custom_rm_path: my_rewards.py:digits}}}\n"
        "tests: {hard: {eval_prompt_data: {hard: hard.jsonl}}}"
    )
    Path("job.yaml").write_text(Path("job.yaml").read_text().replace("\ncustom_rm_path:", "\n# "))
    job.run("--seeds 1 --save sweep")
    alone = job.load("sweep/runs/a_seed-1 --eval-only --eval-prompt-data hard hard.jsonl")
    assert float(summary()[0]["hard:eval/hard"]) == json.loads(alone.out)["eval/hard"]
    assert "Test: hard" in Path("sweep/report.html").read_text()

    shutil.rmtree("sweep/runs")
    Path("elsewhere").mkdir()
    monkeypatch.chdir("elsewhere")
    rows = train(load="../sweep", seeds=[1, 2]).metrics
    assert launched == [row["run"] for row in rows] == ["a_seed-1", "b_seed-1", "a_seed-2", "b_seed-2"]
    assert {row["status"] for row in rows} == {"done"}


def test_sweep_exports_finished_runs_once(job, launched):
    job.run("--seeds 1 --save sweep")
    trained = read_metrics("sweep/runs/seed-1")
    for _ in range(2):
        job.load("sweep --save-hf out")
    assert (launched, read_metrics("sweep/runs/seed-1")) == (["seed-1"] * 2, trained)
    assert Path("out/seed-1/model.safetensors").exists()


def test_sweep_gives_its_runs_a_secret_and_keeps_it_nowhere(job, launched, monkeypatch):
    Path("keyed.py").write_text(
        "async def reward(args, sample):\n"
        f"    assert {KEY!r} in args.rollout_stop[0]\n"
        "    return len(sample.response)\n"
    )
    # Any setting that looks like a URL may hold a password. A stop string is one that nothing connects to.
    add_to_job(f"grid: {{rollout_stop: [['https://me:{KEY}@host.invalid']]}}\ntests: {{again: }}")
    outcome = job.run(f"{EVALUATED} --custom-rm-path keyed.py:reward --save sweep")
    assert float(summary()[0]["again:eval/heldout"]) > 0
    assert KEY not in outcome.log
    paths = list(Path("sweep").rglob("*"))
    assert not [path for path in paths if KEY in str(path) or (path.is_file() and KEY.encode() in path.read_bytes())]
    assert_refused(job.command("--load sweep"), "GRID_ROLLOUT_STOP_0_0_PASSWORD")
    monkeypatch.setenv("GRID_ROLLOUT_STOP_0_0_PASSWORD", KEY)
    assert "0 of 1 runs to do" in job.load("sweep").log


def test_sweep_arms_derive_their_own_defaults():
    shared = {"hf_checkpoint": "model", "advantage_estimator": "dapo", "rm_type": "gsm8k"}
    grid = {"advantage_estimator": ["dapo", "grpo"], "lora_rank": [0, 4], "prompt_data": ["rows.jsonl"]}
    for run in runs_of(LlmSweep(), compose(Layer(shared, "file"), Layer({"grid": grid}, "flags"))):
        own = {key: getattr(run.config, key) for key in grid}
        assert run.config == compose(None, Layer(shared | own, "flags"))


def test_sweep_warns_of_a_setting_that_only_some_arms_use(job):
    add_to_job("sapo_tau_pos: 2\ngrid: {advantage_estimator: [grpo, sapo]}")
    outcome = job.run("--dry-run")
    assert (outcome.log.count("sapo_tau_pos needs"), "2 run(s): 2 arm(s)" in outcome.out) == (1, True)


@pytest.mark.parametrize(
    ("gpus", "flags", "devices"),
    [(2, "--device auto", {"5", "7"}), (2, "--device auto --jobs 1", {"5"}), (2, "", {None}), (0, "", {None})],
)
def test_sweep_runs_one_job_on_each_gpu(job, monkeypatch, gpus, flags, devices):
    seen, together = set(), Barrier(len(devices), timeout=60)

    def launch(job, should_stop, environment):
        seen.add(environment.get("CUDA_VISIBLE_DEVICES"))
        together.wait()
        return Outcome(error="not run")

    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "5,7")
    monkeypatch.setattr("torch.cuda.device_count", lambda: gpus)
    monkeypatch.setattr("relax_app.sweep.run_in_process", launch)
    outcome = job.attempt(f"--seeds 1 2 3 4 --save sweep {flags}")
    assert (outcome.code, f"{len(devices)} at a time" in outcome.log, seen) == (1, True, devices)
    assert read_config("sweep/config.yaml").values["seeds"] == [1, 2, 3, 4]


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("jobs: 2", "jobs is for a sweep"),
        ("seeds: [1, 2]\nseed: 3", "seeds takes its place"),
        ("seeds: [1]\nsapo_tau_pos: 2", "sapo_tau_pos needs"),
        ("seeds: [1]\nlora_alpha: 3", "lora_alpha has no effect"),
        ("seeds: [1]\nray_address: auto", "ray_address"),
        ("seeds: [1]\nsave_hf: out\ncheckpoint: 9", "steps 1 to 2"),
        ("seeds: [1, 2]\njobs: 2\nrollout_backend: sglang", "same GPUs"),
        ("grid: {lr: [0.1]}", "every arm of the grid sets it"),
        ("grid: {sapo_tau_pos: [2, 3]}", "sapo_tau_pos needs"),
        ("grid: {lora_alpha: [2, 3]}", "lora_alpha has no effect"),
        ("grid: {eps_clipp: [0.1]}", "did you mean eps_clip?"),
        ("grid: {save_hf: [a, b]}", "save_hf cannot differ"),
        ("grid: {data: {a: , b: {prompt_data: absent.jsonl}}}", "grid (b): "),
        ("tests: {again: }", "tests: again: "),
        ("tests: {hard: {eval_prompt_data: {hard: absent.jsonl}}}", "absent.jsonl"),
        ("tests: {a: {eval_prompt_data: {a: heldout.jsonl}, lr: 0.1}}", "tests: a: lr is for training"),
        ("tests: {other: {hf_checkpoint: other}}", "hf_checkpoint cannot change"),
    ],
    ids=lambda text: text[:40],
)
def test_sweep_input_error_is_found_before_any_run(job, text, cause):
    add_to_job(text)
    assert_refused(job.attempt("--save sweep"), cause)
    assert not Path("sweep").exists()


def test_sweep_refuses_a_reward_function_that_its_runs_cannot_get(job):
    with pytest.raises(ValueError, match="custom_rm_path"):
        train("job.yaml", seeds=[1], reward=len)
