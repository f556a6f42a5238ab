"""A sample's fault is scored and a reward's failure is not, and either costs only its own sample."""

import asyncio
import os
import socket
import time

import pytest
from aiohttp import web

from relax_core import Group, Prompt, Sample
from relax_core.metrics import describe
from relax_rollout import RewardConfig, Rewards, SampleFaultError


async def scored(function, responses, **settings):
    rewards = Rewards(RewardConfig(**{"reward_workers": 2} | settings), function=function)
    samples = [Sample.from_prompt(Prompt(tokens=[1]), trajectory_id=index) for index in range(len(responses))]
    for sample, response in zip(samples, responses, strict=True):
        sample.response = response
    try:
        return await asyncio.wait_for(rewards.score([asyncio.sleep(0, sample) for sample in samples]), 60)
    finally:
        await rewards.close()


def score(function, responses, **settings):
    return asyncio.run(scored(function, responses, **settings))


def outcomes(samples):
    return [(s.reward, s.error and s.error.partition(":")[0], s.fault and s.fault.partition(":")[0]) for s in samples]


def make_grader():
    """A local function is sent to the workers whole. They could not import this module."""

    def grade(text):
        if text == "slow query":
            raise SampleFaultError("too slow", reward=-1)
        if text == "bad fault":
            raise SampleFaultError("too slow", reward=float("nan"))
        if text == "die":
            os._exit(3)
        if text == "hang":
            time.sleep(60)
        return {"sample_fault": "no query"} if text == "dict" else {"score": int(text), "sample_fault": None}

    return grade


grade = make_grader()


def test_faults_are_scored_and_counted_apart_from_failures():
    samples = score(lambda sample: grade(sample.response), ["slow query", "dict", "bad fault", "bug", "4"])
    assert outcomes(samples) == [
        *((-1, None, "too slow"), (0, None, "no query")),
        *((None, "invalid", None), (None, "ValueError", None), (4, None, None)),
    ]
    metrics = describe([Group(0, samples)])
    assert (metrics["sample_faults"], metrics["reward_errors"], metrics["reward"]) == (2, 2, 1)


def test_faults_score_only_their_own_part(tmp_path):
    (tmp_path / "parts.py").write_text(
        "from relax_rollout import SampleFaultError\n"
        "async def query(sample): raise SampleFaultError('too slow', -1)\n"
        "async def number(sample): return int(sample.response)\n"
    )
    parts = [{"name": n, "weight": 2, "custom_rm_path": f"{tmp_path}/parts.py:{n}"} for n in ("query", "number")]
    fine, failed = score(None, ["5", "bug"], reward_parts=parts)
    assert (fine.reward, fine.rewards, fine.fault) == (8, {"query": -1, "number": 5}, "in the part query, too slow")
    assert outcomes([failed]) == [(None, "ValueError", None)]


def test_timeouts_are_faults_if_the_user_says_so_but_crashes_are_not():
    settings = {"reward_timeout": 0.5, "reward_timeout_score": -2}
    samples = score(lambda sample: grade(sample.response), ["hang", "die", "4"], **settings)
    assert outcomes(samples) == [(-2, None, "timeout"), (None, "crash", None), (4, None, None)]


def test_timeouts_do_not_count_a_neighbour_that_blocks_the_loop():
    async def reward(sample):
        if sample.response:
            time.sleep(1.2)
        for _ in range(5):
            await asyncio.sleep(0)
        return 1

    assert [sample.reward for sample in score(reward, ["", "", "block"], reward_timeout=1)] == [1, 1, 1]


@pytest.mark.parametrize(
    "function",
    [
        lambda samples: [grade(sample.response) for sample in samples],
        lambda completions: list(map(grade, completions)),
        lambda solution_strs: list(map(grade, solution_strs)),
    ],
)
def test_group_calls_lose_only_the_samples_that_break_them(function):
    responses = ["1", "bug", "die", "2", "hang", "slow query"]
    assert outcomes(score(function, responses, group_rm=True, reward_timeout=0.5)) == [
        *((1, None, None), (None, "ValueError", None), (None, "crash", None)),
        *((2, None, None), (None, "timeout", None), (-1, None, "too slow")),
    ]


@pytest.mark.parametrize("needs_two", [False, True])
def test_group_calls_compare_the_rest_with_each_other(needs_two):
    async def rank(samples):
        numbers = [int(sample.response) for sample in samples]
        return [sorted(numbers).index(number) / (len(numbers) - 1 if needs_two else 2) for number in numbers]

    samples = score(rank, ["bug", "30", "10", "bug", "20"], group_rm=True)
    assert [sample.reward for sample in samples] == [None, 1, 0, None, 0.5]
    assert "ValueError" in samples[0].error


def test_group_calls_survive_a_dropped_entry_and_take_exceptions_as_entries():
    async def reward(samples):
        entries = {"fault": SampleFaultError("too slow"), "bug": KeyError("table"), "fine": 1}
        return [entries[sample.response] for sample in samples if sample.response in entries]

    assert outcomes(score(reward, ["fault", "dropped", "bug", "fine"], group_rm=True)) == [
        *((0, None, "too slow"), (None, "invalid", None), (None, "KeyError", None), (1, None, None))
    ]


def test_group_calls_that_time_out_only_together_blame_no_sample():
    async def independent(completions):
        await asyncio.sleep(60 * (len(completions) > 1))
        return [1] * len(completions)

    async def comparing(samples):
        return await independent(samples)

    settings = {"group_rm": True, "reward_timeout": 0.2, "reward_timeout_score": -2}
    assert outcomes(score(independent, "ab", **settings)) == [(1, None, None)] * 2
    assert outcomes(score(comparing, "ab", **settings)) == [(None, "timeout", None)] * 2


def test_remote_rewards_blame_the_sample_but_not_for_an_outage(monkeypatch):
    monkeypatch.setenv("no_proxy", "*")

    async def handle(request):
        text = (await request.json())["response"]
        await asyncio.sleep(60 * (text == "hang"))
        replies = {"slow query": {"sample_fault": "too slow", "score": -1}, "4": 4}
        return web.json_response(replies.get(text), status=200 if text in replies else 503)

    async def run():
        application = web.Application()
        application.router.add_post("/", handle)
        await (runner := web.AppRunner(application, handler_cancellation=True)).setup()
        await web.SockSite(runner, listener := socket.create_server(("127.0.0.1", 0))).start()
        settings = {"rm_type": "remote_rm", "rm_url": f"http://127.0.0.1:{listener.getsockname()[1]}/"}
        try:
            responses = ["slow query", "hang", "outage", "4"]
            return await scored(None, responses, reward_timeout=1, reward_timeout_score=-2, **settings)
        finally:
            await runner.cleanup()

    expected = [(-1, None, "too slow"), (-2, None, "timeout"), (None, "timeout", None), (4, None, None)]
    assert outcomes(asyncio.run(run())) == expected


def test_group_calls_are_made_again_after_a_passing_failure():
    sizes = []

    async def reward(samples):
        sizes.append(len(samples))
        if len(sizes) == 1:
            raise ConnectionError
        return [len(samples)] * len(samples)

    assert outcomes(score(reward, "abc", group_rm=True)) == [(3, None, None)] * 3


def test_remote_rewards_tell_an_absent_server_from_a_slow_one(monkeypatch):
    monkeypatch.setenv("no_proxy", "*")
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        url = f"http://127.0.0.1:{closed.getsockname()[1]}/"
        [sample] = score(None, "a", rm_type="remote_rm", rm_url=url, reward_timeout=0.5, reward_timeout_score=-1)
    assert sample.reward is None
    assert "could not be reached" in sample.error
