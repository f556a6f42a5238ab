import asyncio
import threading

import numpy as np
import pytest

from relax_core import InputError, Prompt, Sample, Status
from relax_rollout import RewardConfig, Rewards


async def generate(response="", status=Status.COMPLETED, **metadata):
    sample = Sample.from_prompt(Prompt(tokens=[1], label="7", metadata=metadata))
    sample.response, sample.status = response, status
    return sample


def score(function, group, args=None, **settings):
    async def run():
        rewards = Rewards(RewardConfig(**settings), args=args, function=function)
        try:
            return await asyncio.wait_for(rewards.score(group), 30)
        finally:
            await rewards.close()

    return asyncio.run(run())


def returning(value):
    async def reward(sample):
        return value

    return reward


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"rm_type": "gsm8"}, "Did you mean 'gsm8k'"),
        ({"rm_type": "boxed_mth"}, "Did you mean 'boxed_math'"),
        ({"custom_rm_path": "absent.py:reward"}, "Cannot import absent.py"),
        ({"rm_type": "remote_rm"}, "--rm-url"),
        ({"rm_type": "remote_rm", "rm_url": "localhost:80"}, "not a URL"),
        ({"rm_type": "math", "custom_rm_path": "a.b"}, "Both"),
        ({"rm_type": "dapo", "reward_key": "pred"}, "'score' and 'acc'"),
    ],
)
def test_scorer_refuses_bad_settings(settings, message):
    with pytest.raises(InputError, match=message):
        Rewards(RewardConfig(**settings))


def test_scorer_refuses_functions_it_cannot_call():
    lock = threading.Lock()
    with pytest.raises(InputError, match=r"\(args, sample\)"):
        Rewards(RewardConfig(), function=lambda prompt, response, label: 1)
    with pytest.raises(InputError, match=r"Cannot send.*lock"):
        Rewards(RewardConfig(), function=lambda sample: lock.locked())


@pytest.mark.parametrize(
    ("metadata", "message"),
    [
        ({"rm_type": None}, "no reward"),
        ({"rm_type": "mth"}, "Did you mean 'math'"),
        ({"rm_type": ["math"]}, "must be a name"),
        ({"custom_rm_path": "absent.py:reward"}, "Cannot import"),
    ],
)
def test_scorer_check_names_the_row_without_a_reward(metadata, message):
    good = Prompt(tokens=[1], label=1, metadata={"rm_type": "math"})
    bad = Prompt(tokens=[1], label=1, source="mix.jsonl", metadata={"row": 3, **metadata})
    with pytest.raises(InputError, match=rf"mix\.jsonl, row 3: .*{message}"):
        Rewards(RewardConfig()).check([good, bad])


def test_scorer_prefers_the_rows_reward_then_the_function(tmp_path):
    file = tmp_path / "mine.py"
    file.write_text("async def row(sample): return 2\nasync def run(sample): return 4\n")
    row = f"{file}:row"
    group = [generate("7", rm_type="gsm8k", custom_rm_path=row), generate(custom_rm_path=row), generate(rm_type=None)]
    assert [sample.reward for sample in score(returning(3), group, custom_rm_path=f"{file}:run")] == [1, 2, 3]
    assert score(None, [generate()], custom_rm_path=f"{file}:run")[0].reward == 4


def test_scorer_passes_args_by_signature():
    async def with_args(args, sample, **kwargs):
        return args + len(sample.response)

    async def with_option(sample, scale=2):
        return scale * len(sample.response)

    class Judge:
        async def __call__(self, args, sample=None):
            return args - len(sample.response)

    assert [score(f, [generate("abc")], args=10)[0].reward for f in (with_args, with_option, Judge())] == [13, 6, 7]


@pytest.mark.parametrize(
    ("value", "key", "expected"),
    [
        (True, None, 1),
        (np.float32(0.5), None, 0.5),
        ({"reward": 1, "score": 2}, None, 2),
        ({"reward": 1}, None, 1),
        ({"score": 2, "acc": 0}, "acc", 0),
    ],
)
def test_scorer_reads_numbers_and_dicts(value, key, expected):
    (sample,) = score(returning(value), [generate()], reward_key=key)
    assert (sample.reward, type(sample.reward), sample.error) == (expected, float, None)


@pytest.mark.parametrize("value", [None, float("nan"), -np.inf, "1", [1.0], np.ones(1), 10**400, {"score": None}])
@pytest.mark.parametrize("penalty", [None, -1.0])
def test_scorer_never_takes_a_non_number_for_a_score(value, penalty):
    (sample,) = score(returning(value), [generate()], reward_error_penalty=penalty)
    assert sample.reward == penalty
    assert sample.error.startswith("invalid: ")
    assert __file__ in sample.error


def test_scorer_names_the_keys_of_an_unreadable_dict():
    assert "['acc', 'pred']" in score(returning({"acc": 1, "pred": "7"}), [generate()])[0].error


@pytest.mark.parametrize("kind", [ValueError, TimeoutError, SystemExit, asyncio.CancelledError])
def test_scorer_reports_what_an_async_reward_raises(kind):
    async def reward(sample):
        raise kind("no good")

    (sample,) = score(reward, [generate()])
    assert sample.reward is None
    assert sample.error == f"{kind.__name__}: no good ({__file__}:{reward.__code__.co_firstlineno + 1})"


def test_scorer_cuts_off_async_rewards_without_counting_the_queue():
    async def reward(sample):
        await asyncio.sleep(60 if sample.response else 0)
        return 1

    samples = score(reward, [generate("hang"), generate("hang"), generate()], reward_timeout=0.2, reward_concurrency=1)
    assert [sample.reward for sample in samples] == [None, None, 1]
    assert samples[0].error.startswith("timeout: ")


def test_scorer_limits_calls_in_flight_under_each_event_loop():
    running = []

    async def reward(sample):
        running.append(sample)
        await asyncio.sleep(0.01)
        count = len(running)
        running.pop()
        return count

    rewards = Rewards(RewardConfig(reward_concurrency=3), function=reward)
    for _ in range(2):
        assert max(sample.reward for sample in asyncio.run(rewards.score([generate() for _ in range(9)]))) == 3


def test_scorer_overlaps_with_generation_and_keeps_order():
    scored = asyncio.Event()

    async def reward(sample):
        scored.set()
        return len(sample.response)

    async def slow():
        await scored.wait()
        return await generate("slow")

    assert [sample.reward for sample in score(reward, [slow(), generate("a")])] == [4, 1]


def test_scorer_gives_a_group_reward_its_own_samples_in_order():
    async def rank(samples):
        return [float("nan") if sample.response else index for index, sample in enumerate(samples)]

    async def late():
        await asyncio.sleep(0.01)
        return await generate()

    group = [late(), generate(status=Status.FAILED), generate("7", rm_type="gsm8k"), generate("bad"), generate()]
    samples = score(rank, group, group_rm=True)
    assert [sample.reward for sample in samples] == [0, None, 1, None, 2]
    assert [sample.error is not None for sample in samples] == [False, False, False, True, False]


@pytest.mark.parametrize("value", [[1.0], 1.0, "ab", {"a": 1, "b": 2}])
def test_scorer_fails_a_group_whose_result_is_not_one_reward_each(value):
    samples = score(returning(value), [generate(), generate()], group_rm=True)
    assert [(sample.reward, sample.error.partition(":")[0]) for sample in samples] == [(None, "invalid")] * 2


def test_scorer_leaves_failed_samples_unscored():
    (sample,) = score(returning(1), [generate(status=Status.FAILED)], reward_error_penalty=-1)
    assert (sample.reward, sample.error) == (None, None)


@pytest.mark.parametrize("ending", [asyncio.CancelledError, ConnectionError])
def test_scorer_stops_everything_when_cancelled_or_the_engine_fails(ending):
    stopped = []
    scoring = asyncio.Event()

    async def wait(name, clean_up_seconds):
        try:
            await asyncio.sleep(60)
        finally:
            await asyncio.sleep(clean_up_seconds)
            stopped.append(name)

    async def reward(sample):
        scoring.set()
        await wait("reward", 0)

    async def run():
        doomed = asyncio.get_running_loop().create_future()
        group = [generate(), wait("generation", 0.05), doomed]
        task = asyncio.create_task(Rewards(RewardConfig(), function=reward).score(group))
        await scoring.wait()
        if ending is ConnectionError:
            doomed.set_exception(ConnectionError())
        else:
            task.cancel()
        with pytest.raises(ending):
            await task
        assert sorted(stopped) == ["generation", "reward"]
        assert asyncio.all_tasks() == {asyncio.current_task()}

    asyncio.run(run())
