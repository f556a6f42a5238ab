"""Agents through the app, on the real engine and trainer."""

import json
import shlex
import sys
from pathlib import Path

import pytest

from agent_runs import TEMPLATES
from end_to_end.jobs import assert_refused, column, seeded_metrics, succeeded, weights, write_rows
from runkit.config_file import to_yaml
from tiny_multimodal import tiny_multimodal, write_image

EXAMPLES = Path(__file__).parents[2] / "examples"
# A random model never writes a valid tool call, so every reply of even length counts as one.
AGENT = '''
import asyncio, random
from pathlib import Path

def parse(text):
    calls = [{"name": "calculator", "arguments": {"expression": f"{len(text)} + 1"}}]
    return text, [] if len(text) % 2 else calls

def always(text):
    return text, [] if text == "Hello." else parse("")[1]

async def calculator(expression: str) -> str:
    """Take an unforeseeable time.

    Args:
        expression: Anything.
    """
    await asyncio.sleep(random.SystemRandom().random() / 20)
    return expression

class Gallery:
    def __init__(self, sample):
        self.pictures = [f"{(sample.trajectory_id + turn) % 2}.png" for turn in range(2)]

    def reset(self):
        pass

    def step(self, text):
        if not self.pictures:
            return None, True, {"reward": sum(map(ord, text)) % 7}
        return ["Now this: ", Path(self.pictures.pop()).read_bytes()], False, {}
'''
SHORT_TURNS = "--apply-chat-template --rollout-max-response-len 120 --rollout-stop " + " ".join(
    "abcdefghijklmnopqrstuvw"
)
TOOLS = (
    f"{SHORT_TURNS} --chat-template tools.jinja --agent-tools agent.py:calculator --tool-call-parser agent.py:parse"
)


@pytest.fixture
def job(job):
    Path("agent.py").write_text(AGENT)
    Path("tools.jinja").write_text(TEMPLATES["chatml"].replace("m.tool_calls or []", "[]"))
    return job


def rows(run, step):
    return [json.loads(line) for line in Path(run, "samples", f"{step}.jsonl").read_text().splitlines()]


def assert_trained_on_its_own_samples(run):
    assert max(column(run, "train/logprob_gap").values()) < 1e-4
    assert min(column(run, "train/grad_norm").values()) > 0
    assert not any(column(run, "rollout/reward_errors").values())


def test_agents_on_the_official_client_train_unchanged(job):
    command = shlex.join([sys.executable, str(EXAMPLES / "openai_agent.py")])
    with Path("job.yaml").open("a") as settings:
        settings.write(to_yaml({"agent_command": command}))
    job.run(
        f"{SHORT_TURNS} --chat-template tools.jinja --tool-call-parser agent.py:always --max-turns 3 --save run "
        "--num-rollout 1 --rollout-batch-size 1 --n-samples-per-prompt 2"
    )

    assert_trained_on_its_own_samples("run")
    assert (column("run", "rollout/turns"), column("run", "rollout/branches")) == ({1: 3}, {1: 1})
    for row in rows("run", 1):
        assert [turn["content"] for turn in row["turns"] if turn["role"] == "tool"] == ["1", "1"]


def test_agents_resume_exactly_whatever_time_their_tools_take(job, monkeypatch):
    flags = f"{TOOLS} --max-turns 3 --eval-prompt-data heldout heldout.jsonl --eval-interval 1"
    job.run(f"{flags} --save whole")
    job.run(f"{flags} --save parts --num-rollout 1")
    Path("elsewhere").mkdir()
    with monkeypatch.context() as moved:
        moved.chdir("elsewhere")
        job.load("../parts --num-rollout 2")

    assert_trained_on_its_own_samples("whole")
    assert min(column("whole", "rollout/turns").values()) > 1
    assert seeded_metrics("parts") == seeded_metrics("whole")
    assert weights("parts") == weights("whole")


@pytest.mark.parametrize("family", ["smolvlm", "qwen3_vl"])
def test_agents_see_pictures_in_observations(job, family):
    for seed in range(3):
        write_image(Path(f"{seed}.png"), seed=seed)
    write_rows("seen.jsonl", [{"input": "<image>What?", "pictures": ["2.png"]}])
    outcome = job.command(
        f"--hf-checkpoint {tiny_multimodal(family)} --device cpu --prompt-data seen.jsonl "
        f"--multimodal-keys image pictures {SHORT_TURNS} --save run --num-rollout 1 --rollout-batch-size 1 "
        "--n-samples-per-prompt 4 --agent-env agent.py:Gallery"
    )
    succeeded(outcome)

    assert_trained_on_its_own_samples("run")
    assert column("run", "rollout/turns") == {1: 3}
    assert [turn["content"] for turn in rows("run", 1)[0]["turns"][1::2]] == ["Now this: <image>"] * 2


def test_agents_of_a_file_give_way_to_another_or_to_none(job):
    with Path("job.yaml").open("a") as settings:
        settings.write(to_yaml({"agent_tools": ["builtin:calculator"], "tool_timeout": 1, "max_turns": 2}))

    job.run("--dry-run --agent-tools")
    job.run("--dry-run --apply-chat-template --agent-env agent.py:Gallery")
    assert_refused(job.attempt("--dry-run --agent-tools --max-turns 3"), "max_turns has no effect")


def test_agents_mistakes_are_found_in_a_dry_run(job):
    tools = "--dry-run --apply-chat-template --agent-tools builtin:calculator"
    assert_refused(job.attempt(f"{tools} --tool-call-parser llama3"), "llama3 cannot read", "to hermes")
    partial = "--partial-rollout --max-staleness 1 --over-sampling-batch-size 4"
    assert_refused(job.attempt(f"{tools} {partial}"), "partial_rollout")


def test_agents_relax_variables_are_not_taken_for_an_environment(job):
    outcome = job.attempt("--agent-command python --agent-env WORD=hunter2hunter2 LEVEL=3")
    assert_refused(outcome, "not Relax's KEY=VALUE variables")
    assert "hunter2" not in outcome.log
