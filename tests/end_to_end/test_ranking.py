"""Whole runs with a judge that ranks groups, and with a reward that blames samples."""

import socket
from pathlib import Path
from statistics import fmean

import pytest

from end_to_end.jobs import assert_refused, column, contents
from ranking_judges import chat_server
from runkit import read_samples
from runkit.config_file import read_config, to_yaml
from tiny_models import CONTEXT

URL = "--genrm-url http://127.0.0.1:1/v1 --genrm-model-name big"


def test_ranking_teaches_what_a_remote_judge_prefers(job, monkeypatch):
    monkeypatch.setenv("no_proxy", "*")
    monkeypatch.setenv("JUDGE_KEY", "the-right-key")
    with chat_server() as server:
        settings = {
            "prompt_data": [{"path": "train.jsonl", "rm_type": "genrm_rank"}],
            "genrm_url": f"http://:${{JUDGE_KEY}}@{server.address}/v1",
            "genrm_model_name": "big",
            "eval_prompt_data": {"digits": "heldout.jsonl"},
            "custom_rm_path": "my_rewards.py:digits",
        }
        Path("job.yaml").write_text(to_yaml(read_config("job.yaml").values | settings))
        outcome = job.run("--num-rollout 12 --n-samples-per-prompt 8 --lr 1e-2 --save run")
    assert len(server.requests) <= 12 * 2
    assert list(column("run", "rollout/reward").values()) == pytest.approx([0.5] * 12)
    first, last = (
        fmean(sum(map(str.isdigit, row["response"])) for row in read_samples(Path("run"), step)) for step in (1, 12)
    )
    assert last > first + 1
    assert "the-right-key" not in outcome.out + outcome.log
    assert not any(b"the-right-key" in content for content in contents("run").values())


@pytest.mark.parametrize(
    ("rubric", "cause"),
    [("Brevity", "the judge's reply has no verdict"), ("x" * CONTEXT, "the judge cannot read a prompt")],
    ids=["babbles", "too long"],
)
def test_ranking_by_a_local_judge_that_cannot_rank_stops_the_run(job, tiny_model, rubric, cause):
    judge = f"--genrm-model-path {tiny_model()} --genrm-max-response-len 4 --genrm-rubric {rubric}"
    outcome = job.attempt(f"--rm-type genrm_rank {judge} --n-samples-per-prompt 3 --save run")
    assert outcome.code == 1
    assert cause in outcome.log


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        ("--rm-type genrm_rank", "needs a judge"),
        (f"{URL} --rm-type genrm_rank --n-samples-per-prompt 1", "cannot rank a group of one"),
        (f"{URL} --rm-type genrm_rank --eval-prompt-data test heldout.jsonl", "mean is 0.5 for any model"),
        (f"{URL} --rm-type genrm_rank --genrm-template {{{{response}}}}", "genrm_template has no effect"),
        (f"{URL} --rm-type genrm --genrm-rubric Brevity", "genrm_rubric has no effect"),
        (URL, "no reward asks the judge"),
        ("--genrm-url http://127.0.0.1:1/v1 --rm-type genrm", "--genrm-model-name"),
        ("--rm-type f1 --reward-timeout-score 0", "reward_timeout_score has no effect"),
    ],
)
def test_ranking_and_faults_refuse_settings_that_cannot_work(job, flags, cause):
    assert_refused(job.attempt(f"{flags} --dry-run"), cause)


def test_faults_are_trained_on_and_never_stop_the_run(job):
    Path("blaming.py").write_text(
        "from relax_rollout import SampleFaultError\n"
        "async def reward(sample):\n"
        "    if sample.trajectory_id: raise SampleFaultError('the query ran too long', -1)\n"
        "    return 1\n"
    )
    outcome = job.run("--custom-rm-path blaming.py:reward --save run")
    assert "6 samples were at fault" in outcome.log
    assert (column("run", "rollout/sample_faults")[1], column("run", "rollout/reward_errors")[1]) == (6, 0)
    row = read_samples(Path("run"), 1)[1]
    assert (row["reward"], row["error"], row["fault"]) == (-1, None, "the query ran too long")
    assert row["advantage"] < 0


def test_a_frozen_reward_server_stops_the_run_despite_a_timeout_score(job, monkeypatch):
    monkeypatch.setenv("no_proxy", "*")
    with socket.create_server(("127.0.0.1", 0)) as frozen:
        flags = f"--rm-type remote_rm --rm-url http://127.0.0.1:{frozen.getsockname()[1]}"
        outcome = job.attempt(f"{flags} --reward-timeout 1 --reward-timeout-score -1 --save run")
    assert outcome.code == 1
    assert "the reward seems stuck" in outcome.log


def test_an_absent_judge_is_refused_before_the_run_but_not_in_a_dry_run(job, monkeypatch):
    monkeypatch.setenv("no_proxy", "*")
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        url = f"http://127.0.0.1:{closed.getsockname()[1]}/a-private-path/v1"
        flags = f"--rm-type genrm_rank --genrm-url {url} --genrm-model-name big --save run"
        assert "a-private-path" not in job.run(f"{flags} --dry-run").out
        assert_refused(job.attempt(flags), "genrm_url", "could not be reached")
    assert not Path("run").exists()
