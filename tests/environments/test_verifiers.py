import json
from pathlib import Path

import pytest

from agent_runs import Harness, hermes_call
from end_to_end.jobs import assert_refused, column, succeeded
from library_servers import ROOT, SERVED, has_ended, python_with, wait_until
from relax_core import AgentLostError, InputError, Status
from relax_rollout.agents import verifiers_agent
from relax_rollout.agents.verifiers_worker import SettingsError, split_tasks
from runkit import read_samples

SUMS = str(ROOT / "examples/verifiers_sums.py")


@pytest.fixture(autouse=True)
def _own_home(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))  # verifiers keeps a cache there, and looks for its vendor's key.
    monkeypatch.delenv("PYTHONPATH", raising=False)


def harness_for(file, **settings):
    python = python_with("verifiers")
    return Harness(verifiers_env=str(file), verifiers_python=python, prompt_data="builtin:verifiers", **settings)


def test_verifiers_turns_tools_limits_and_failures():
    """These share one test because each start of verifiers takes seconds."""
    scripts = [[hermes_call("ask"), "no", "yes"], ["maybe"], ["no"] * 3, ["raise"]]
    harness = harness_for(
        SERVED / "riddles.py",
        verifiers_options={"taskset": {"with_oracle": True}},
        eval_prompt_data={"heldout": "builtin:verifiers/heldout"},
        n_samples_per_prompt=4,
        max_turns=3,
    )
    trained, held_out = (
        {prompt.text for prompt in table.without_media()}
        for table in (*harness.data.train.tables, harness.data.evals["heldout"])
    )
    assert (len(trained), len(held_out), trained & held_out) == (10_000, 200, set())

    result = harness.run(lambda trajectory, turn: scripts[trajectory][turn])
    result.assert_trains_what_was_sampled()
    solved, _, stalled, broken = result.samples
    assert [sample.reward for sample in result.samples] == [1, 0, 0, None]
    assert stalled.status is Status.TRUNCATED
    assert "the rubric is broken" in broken.error
    assert "Be wise." in harness.tokenizer.decode(solved.tokens)
    oracle, again = (turn["content"] for turn in solved.turns if turn["role"] != "assistant")
    assert again == "Are you sure?"
    for pid in (oracle.removeprefix("oracle "), Path("pids").read_text()):
        wait_until(lambda pid=pid: has_ended(pid))

    # This lowers only the limit on silence. That on episodes has to cover the process's start.
    taskset = harness.agent._taskset
    taskset.config = taskset.config.model_copy(update={"agent_timeout": 6, "verifiers_options": {}})
    with pytest.raises(AgentLostError, match="exit code 3"):
        harness.run(lambda trajectory, _: "exit" if trajectory else "wait")
    with pytest.raises(AgentLostError, match="blocked for 3 s"):
        harness.run(["block"])
    assert has_ended(Path("pids").read_text())


def tasks_of(prompts):
    return [{"data": {"idx": index, "prompt": prompt}} for index, prompt in enumerate(prompts)]


def split_prompts(prompts, given=None):
    splits, overlap = split_tasks(tasks_of(prompts), given and tasks_of(given))
    return *(sorted(task["data"]["prompt"] for task in splits[name]) for name in ("train", "heldout")), overlap


def test_verifiers_splits_tasks_by_their_content():
    train, held_out, _ = split_prompts([*range(50)] * 4)
    assert (len(held_out), sorted(train + held_out)) == (5, [*range(50)])
    assert split_prompts(range(49, -1, -1)) == (train, held_out, 0)
    assert split_prompts("abca", "dcc") == (["a", "b"], ["c", "d"], 1)
    with pytest.raises(SettingsError, match="Every training task"):
        split_prompts("ab", "ba")


def test_verifiers_keeps_tasks_that_differ_only_in_their_number():
    assert [len(split) for split in split_prompts("a" * 20)[:2]] == [18, 2]
    assert split_prompts("aaa", "aa") == (["a"] * 3, ["a"] * 2, 0)


def test_verifiers_that_hangs_while_listing_is_stopped_and_quoted(tmp_path, monkeypatch):
    (python := tmp_path / "python").write_text("#!/bin/sh\necho fetching the data >&2\nexec sleep 600\n")
    python.chmod(0o755)
    monkeypatch.setattr(verifiers_agent, "_LIST_SECONDS", 0)
    with pytest.raises(InputError, match=r"listed no tasks in 1 s.*fetching the data"):
        Harness(verifiers_env=SUMS, verifiers_python=str(python), agent_timeout=1)


def test_verifiers_runs_no_code_of_the_models_unless_told_where():
    source = Path(SUMS).read_text().replace("def correct(self, trace)", "def correct(self, trace, runtime)")
    Path("coding.py").write_text(source)
    with pytest.raises(InputError, match="may run the model's code"):
        harness_for("coding.py")


def test_verifiers_run_has_its_rewards_parts_and_held_out_set(job, tiny_model):
    flags = (
        f"--hf-checkpoint {tiny_model()} --device cpu --verifiers-env {SUMS} --num-rollout 2 --rollout-batch-size 2 "
        f"--verifiers-python {python_with('verifiers')} --n-samples-per-prompt 4 --rollout-max-response-len 40 "
        '--verifiers-eval-options {"split":"test"} --eval-prompt-data heldout builtin:verifiers/heldout --save run'
    )
    outcome = succeeded(job.command(flags))
    assert "200 prompts" in outcome.log
    assert "heldout (20 prompts)" in outcome.log
    assert column("run", "eval/heldout").keys() == {0, 2}
    assert max(column("run", "train/logprob_gap").values()) < 1e-4
    assert max(column("run", "train/grad_norm").values()) > 0
    for row in read_samples("run", 1):
        parts = row["rewards"]
        assert parts["brief"] == 1 / max(1, len(row["response"].split()))
        assert row["reward"] == pytest.approx(parts["correct"] + parts["brief"] / 4)
    assert "characters" in json.dumps(read_samples("run", 1))


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        (f"--verifiers-env {SUMS}", "It needs verifiers 0.4"),
        (f"--verifiers-env {SUMS} --verifiers-python /no/python", "there is no program"),
        ("--verifiers-env absent.py", "there is no file"),
        (f"--verifiers-env {SUMS} --prompt-data train.jsonl", "plays only builtin:verifiers"),
        (f"--verifiers-env {SUMS} --system-prompt Hi", "writes its own prompts"),
        (f"--verifiers-env {SUMS} --prompt-data builtin:verifiers/heldout", "is for evaluation"),
        (f"--verifiers-env {SUMS} --eval-prompt-data a builtin:verifiers", "that the run trains on"),
        ("--prompt-data builtin:verifiers", "verifiers_env, which is not set"),
    ],
)
def test_verifiers_mistakes_are_refused(job, tiny_model, flags, cause):
    assert_refused(job.command(f"--hf-checkpoint {tiny_model()} {flags}"), cause)
