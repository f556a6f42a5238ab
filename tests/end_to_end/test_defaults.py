"""What a run gets with no extra flag."""

import json
import shutil
from collections import namedtuple
from datetime import date
from pathlib import Path

import pytest

from end_to_end.jobs import assert_refused, column, succeeded
from relax_rollout import task
from runkit import Checkpoints, read_config, read_samples

ENVIRONMENT = """
class Env:
    def reset(self):
        return "Say 7."

    def step(self, text):
        return "", len(text) / 10, True, False, {}
"""


def test_default_kl_penalty_holds_the_policy_near_the_reference(job):
    flags = "--num-rollout 25 --lr 5e-3 --save-interval 25 --custom-rm-path my_rewards.py:digits --use-kl-loss"
    job.run(f"{flags} --save free")
    job.run(f"{flags} --save held --kl-loss-coef 1")
    free, held = (sum(list(column(run, "train/kl").values())[-5:]) for run in ("free", "held"))
    assert held < free / 2


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        ("--n-samples-per-prompt 1", "n_samples_per_prompt"),
        ("--rollout-stop-token-ids 99999", "rollout_stop_token_ids"),
        ("--rm-type f1 --rm-url http://127.0.0.1:1/score", "rm_url has no effect"),
        ("--rm-type f1 --group-rm", "group_rm has no effect"),
        ("--rm-type f1 --reward-key acc", "reward_key has no effect"),
        ("--genrm-temperature 1", "genrm_temperature has no effect"),
        ("--lora-alpha 4", "lora_alpha has no effect"),
    ],
)
def test_a_setting_that_could_do_nothing_is_refused(job, flags, cause):
    assert_refused(job.attempt(f"{flags} --dry-run"), cause)


def test_a_new_run_keeps_a_few_checkpoints_and_plans_their_disk(job):
    log = job.run("--save run --num-rollout 6 --save-interval 1").log
    assert Checkpoints("run").steps() == [4, 5, 6]
    assert "for 4 checkpoint(s)" in log


def test_checkpoints_that_will_not_fit_are_refused_before_anything_is_written(job, monkeypatch):
    monkeypatch.setattr(shutil, "disk_usage", lambda _: namedtuple("Usage", "free")(1000))
    assert_refused(job.attempt("--save run"), "--keep-checkpoints")
    assert not Path("run").exists()


def test_an_environment_needs_no_prompt_file_and_inherits_nothing(job, tiny_model):
    Path("env.py").write_text(ENVIRONMENT)
    flags = "--num-rollout 1 --rollout-batch-size 1 --n-samples-per-prompt 2 --rollout-max-context-len 48"
    succeeded(job.command(f"--hf-checkpoint {tiny_model()} --agent-env env.py:Env --save run {flags}"))
    stored = read_config("run/config.yaml").values
    assert [stored[key] for key in ("rollout_max_response_len", "lr", "rm_type")] == [512, 1e-6, None]
    assert all("Say 7." in json.dumps(row) for row in read_samples("run", 1))


@pytest.mark.parametrize("stores_date", [True, False])
def test_a_template_that_prints_the_date_resumes_on_another_day(job, monkeypatch, stores_date):
    body = "{% for m in messages %}{{ m.content }}{% endfor %}"
    Path("dated.jinja").write_text("Today Date: {{ strftime_now('%d %b %Y') }}\n" + body)
    with monkeypatch.context() as earlier:
        earlier.setattr(task, "date", type("Earlier", (date,), {"today": lambda: date(2025, 3, 9)}))
        job.run("--save run --chat-template dated.jinja --num-rollout 1")
    if not stores_date:
        lines = Path("run/config.yaml").read_text().splitlines(keepends=True)
        Path("run/config.yaml").write_text("".join(line for line in lines if "chat_template_date" not in line))
    job.load("run --num-rollout 2")
    assert all("09 Mar 2025" in row["prompt"] for row in read_samples("run", 2))


def test_a_reward_named_by_module_is_the_same_code_from_another_folder(job, tmp_path, monkeypatch):
    Path("half_marks.py").write_text("async def score(sample):\n    return 0.5\n")
    job.run("--save run --num-rollout 1 --custom-rm-path half_marks.score")
    assert read_config("run/config.yaml").values["custom_rm_path"] == f"{tmp_path}/half_marks.score"
    Path("elsewhere").mkdir()
    monkeypatch.chdir("elsewhere")
    job.load("../run --num-rollout 2")
    assert column("../run", "rollout/reward") == {1: 0.5, 2: 0.5}
