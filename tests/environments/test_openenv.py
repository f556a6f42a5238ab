import asyncio
import json
import random
import signal
from pathlib import Path

import pytest

from agent_runs import Harness, hermes_call
from end_to_end.jobs import assert_refused, column, seeded_metrics, succeeded, weights, write_rows
from library_servers import SERVED, free_port, python_with, serving
from relax_app.recorder import FolderRecorder
from relax_core import AgentLostError, InputError, Status
from relax_rollout.agents.openenv_client import OpenEnvClient
from runkit import Checkpoints, read_samples

GAMES = SERVED / "openenv_games.py"


@pytest.fixture(scope="module")
def server():
    with serving(python_with("openenv"), GAMES) as process:
        yield process


def harness_for(server, game, **settings):
    settings = {"prompt_data": "builtin:empty", "rollout_shuffle": False} | settings
    return Harness(openenv_url=f"{server.url}/{game}", **settings)


def number_for(seed, most=9):
    return random.Random(seed).randint(1, most)


def observations(sample):
    return [turn["content"] for turn in sample.turns if turn["role"] != "assistant"]


def test_openenv_groups_share_a_task_and_rewards_are_the_servers(server):
    harness = harness_for(server, "guess", rollout_batch_size=3, n_samples_per_prompt=2, max_turns=9)
    result = harness.run(lambda trajectory, turn: f"Is it {9 - turn if trajectory else 1 + turn}?")
    result.assert_trains_what_was_sampled()
    assert len(result.samples) == 6
    for sample in result.samples:
        number = number_for(200 + sample.group_id)
        misses, hint = (9 - number, "Lower.") if sample.trajectory_id else (number - 1, "Higher.")
        assert sample.reward == 1 - misses / 8
        assert observations(sample) == ["Guess my number, from 1 to 9. Reply with one digit.", *[hint] * misses]


def test_openenv_rows_give_a_prompt_and_arguments_for_reset(server):
    write_rows("rows.jsonl", [{"input": "Play.", "metadata": {"reset": {"most": 1}}}, {"input": "Go."}])
    harness = harness_for(server, "guess", prompt_data="rows.jsonl", openenv_reset={"most": 2}, rollout_batch_size=2)
    first, second = harness.run(["1", "2"]).samples
    assert "Play.\n\nGuess my number, from 1 to 1." in harness.tokenizer.decode(first.tokens)
    assert "Go.\n\nGuess my number, from 1 to 2." in harness.tokenizer.decode(second.tokens)


def test_openenv_holds_no_more_sessions_than_the_server_allows(server):
    harness = harness_for(server, "two", n_samples_per_prompt=7, lockstep=True)
    result = harness.run([str(number_for(200))])
    assert [sample.reward for sample in result.samples] == [1] * 7
    assert max(map(len, result.engine.batches)) == 2


def test_openenv_plays_with_the_sessions_that_another_client_leaves(server, caplog):
    with asyncio.Runner() as other:

        async def connect():
            client = OpenEnvClient(f"{server.url}/two", {}, 30)
            return client, await client.open()

        client, session = other.run(connect())
        try:
            assert harness_for(server, "two").agent.limits.concurrency == 1
        finally:
            other.run(session.close())
            other.run(client.close())
    assert "only 1 of 2 sessions free" in caplog.text


def test_openenv_session_outlasts_a_slow_reply(server):
    async def slowly(*_):
        await asyncio.sleep(4)
        return str(number_for(200))

    assert harness_for(server, "guess").run(slowly).samples[0].reward == 1


def test_openenv_json_actions_and_their_errors_go_to_the_model(server):
    replies = ["Left!", '{"way": "up", "steps": 2}', 'So:\n```json\n{"way": "left", "steps": 2}\n```']
    [sample] = harness_for(server, "walk").run(replies).samples
    task, unreadable, invalid = observations(sample)
    assert task.startswith('{"position": 0, "goal": 2}\n\nReply with a JSON object')
    assert "hidden" not in task
    assert unreadable == "Error: the reply is not a JSON object"
    assert invalid == "Error: way: Input should be 'left' or 'right'"
    assert sample.reward == 0.5

    [stalled] = harness_for(server, "walk", max_turns=1, openenv_observation_keys=["goal"]).run(replies).samples
    assert (stalled.reward, stalled.status) == (0, Status.TRUNCATED)
    assert observations(stalled)[0].startswith('{"goal": 2}')
    with pytest.raises(InputError, match="Did you mean 'goal'"):
        harness_for(server, "walk", openenv_observation_keys=["goals"])


def test_openenv_tools(server):
    calls = [hermes_call("price", item="fig"), hermes_call("price", item="pear"), hermes_call("pay", amount=6)]
    harness = harness_for(server, "shop", n_samples_per_prompt=2, max_turns=3)
    result = harness.run(lambda trajectory, turn: "No." if trajectory else calls[turn])
    result.assert_trains_what_was_sampled()
    buyer, idler = result.samples
    assert (buyer.reward, idler.reward) == (1, 0)
    task, error, price = observations(buyer)
    assert (task, error[:6], price) == ("Buy a pear.", "Error:", "6")
    assert "What an item costs." in harness.tokenizer.decode(buyer.tokens)
    assert result.metrics["rollout/tool_errors"] == 1


def test_openenv_warns_of_a_server_that_ignores_seeds(server, caplog):
    harness_for(server, "guess")
    assert "two observations" not in caplog.text
    harness_for(server, "unseeded")
    assert "two observations for one seed" in caplog.text


def test_openenv_a_failure_costs_only_its_episode(server):
    replies = ["raise", "hang", str(number_for(200))]
    harness = harness_for(server, "guess", n_samples_per_prompt=3, agent_timeout=3)
    raised, hung, fine = harness.run(lambda trajectory, _: replies[trajectory]).samples
    assert "the game is broken" in raised.error
    assert "no answer to step within 3 s" in hung.error
    assert [sample.reward for sample in (raised, hung, fine)] == [None, None, 1]


def test_openenv_a_bug_in_the_server_is_not_blamed_on_the_action(server):
    [sample] = harness_for(server, "guess").run(["bug"]).samples
    assert (sample.reward, sample.status) == (None, Status.FAILED)


def test_openenv_stops_when_hung_sessions_fill_the_server(server):
    with pytest.raises(AgentLostError, match="no free session"):
        harness_for(server, "one", n_samples_per_prompt=2, agent_timeout=2).run(["hang"])


def test_openenv_stops_when_the_server_freezes(server):
    harness = harness_for(server, "two", agent_timeout=2)
    try:
        with pytest.raises(AgentLostError, match=r"no answer to step.*/health failed"):
            harness.run(lambda *_: server.send_signal(signal.SIGSTOP) or "1")
    finally:
        server.send_signal(signal.SIGCONT)


def test_openenv_absent_server_is_refused_without_its_secret(job):
    outcome = job.attempt(f"--openenv-url http://127.0.0.1:{free_port()}/?token=hunter2hunter2 --save run")
    assert_refused(outcome, "openenv_url: the OpenEnv server", "does not answer")
    assert "hunter2" not in outcome.log
    assert not Path("run").exists()


def test_openenv_run_saves_when_the_server_dies_and_resumes_exactly(server, job, tiny_model, monkeypatch):
    """It kills the module's server, and so comes last."""
    flags = (
        f"--hf-checkpoint {tiny_model()} --device cpu --openenv-url {server.url}/guess --num-rollout 3 --max-turns 2 "
        "--rollout-batch-size 2 --n-samples-per-prompt 3 --rollout-max-response-len 40 --rollout-stop a e i o u "
        "--lr 1e-3 --eval-prompt-data heldout builtin:empty/heldout --eval-max-prompts 3 --eval-subset first"
    )
    succeeded(job.command(f"{flags} --save whole"))
    assert max(column("whole", "train/logprob_gap").values()) < 1e-4
    assert max(column("whole", "train/grad_norm").values()) > 0
    assert column("whole", "eval/heldout").keys() == {0, 3}
    assert {json.dumps(row["reward"]) for row in read_samples("whole", 1)} <= {"1.0", "0.875", "-0.125", "-0.25"}

    record = FolderRecorder.record

    def record_and_kill(self, step, *rest):
        record(self, step, *rest)
        if step == 1:
            server.kill()
            server.wait()

    with monkeypatch.context() as patch:
        patch.setattr(FolderRecorder, "record", record_and_kill)
        outcome = job.command(f"{flags} --max-reward-error-share 1 --save run")
    assert outcome.code == 1
    assert f"The OpenEnv server {server.url} was lost" in outcome.log
    assert "Traceback" not in outcome.log
    assert Checkpoints("run").steps() == [1]
    assert_refused(job.command("--load run"), "does not answer")
    with serving(python_with("openenv"), GAMES, server.port):
        job.load("run")
    assert seeded_metrics("run") == seeded_metrics("whole")
    assert weights("run") == weights("whole")
