import asyncio
from collections import Counter
from contextlib import nullcontext

import numpy as np
import pytest

from relax_core import RunError, Status, pauses
from relax_core.ledger import Ledger
from relax_core.seams.bus import read_step

from .fakes import Prompts, Run, group_of


def produce(run, ledger=None, step=1):
    async def job():
        await run.rollout.begin(before := ledger or Ledger())
        settlement, metrics = await run.rollout.produce(step)
        assert run.engine.open == 0
        return before.after(settlement), metrics, await read_step(run.bus, step, "test")

    return asyncio.run(asyncio.wait_for(job(), 60))


def ids(groups):
    return [group.id for group in groups]


def keeping(*group_ids):
    return lambda samples: None if samples[0].group_id in group_ids else "dull"


@pytest.mark.parametrize("order", [(0, 1, 2, 3), (3, 2, 1, 0), (2, 0, 3, 1)])
def test_rollout_selects_in_issue_order_whatever_finishes_first(order):
    async def before(request):
        for _ in range(20 * order.index(group_of(request))):
            await asyncio.sleep(0)

    run = Run(over_sampling_batch_size=4)
    run.engine.before = before
    ledger, _, groups = produce(run)
    assert next(iter(run.engine.finished)).endswith(f"/{order[0]}/0")
    assert (ids(groups), ledger) == ([0, 1], Ledger(issued=4, waiting=[2, 3], trained=2))


def test_rollout_drops_surplus_requests_and_issues_their_prompts_first_next_time():
    run = Run(over_sampling_batch_size=5)
    run.engine.before = lambda request: asyncio.sleep(0) if group_of(request) < 4 else asyncio.Event().wait()
    first, _, _ = produce(run)
    second, _, groups = produce(run, first, step=2)
    assert (ids(groups), second) == ([2, 3], Ledger(issued=7, waiting=[4, 5, 6], trained=4))
    assert first == Ledger(issued=5, waiting=[2, 3, 4], trained=2)


def test_rollout_samples_more_rounds_until_the_filter_lets_a_batch_through():
    ledger, metrics, groups = produce(Run(group_filter=keeping(1, 4, 5)))
    assert (ids(groups), ledger) == ([1, 4], Ledger(issued=6, waiting=[5], trained=2, filtered={"dull": 3}))
    assert (metrics["rollout/groups_filtered"], metrics["rollout/response_tokens"]) == (3, 5 * 2 * 3)


@pytest.mark.parametrize("kept", [[3], []])
def test_rollout_trains_on_what_there_is_after_the_last_round(kept, tmp_path, caplog):
    run = Run(tmp_path, group_filter=keeping(*kept), max_sampling_rounds=3, global_batch_size=2, kl_loss_coef=0.1)
    state = run.train(1)
    assert state.ledger == Ledger(issued=6, trained=len(kept), filtered={"dull": 6 - len(kept)})
    assert [update[0].group_id for update in run.trainer.updates] == kept
    assert run.rows[1]["train/updates"] == len(kept)
    assert f"trains on {len(kept)} of 2 groups" in caplog.text


def test_rollout_accounts_for_every_prompt():
    run = Run(
        reward=lambda sample: "timeout: slow" if sample.group_id % 5 == 0 else 1,
        group_filter=lambda samples: None if samples[0].group_id % 3 else "dull",
        over_sampling_batch_size=3,
    )
    ledger, trained = Ledger(), []
    for step in range(1, 8):
        ledger, _, groups = produce(run, ledger, step)
        trained += [group.id for group in groups if group.id % 5]
        settled = sorted(set(range(ledger.issued)) - set(ledger.waiting))
        fates = Counter("timeout" if n % 5 == 0 else "dull" if n % 3 == 0 else "trained" for n in settled)
        assert Counter(trained=ledger.trained, **ledger.filtered, **ledger.failed) == fates
        assert ledger.issued == fates.total() + len(ledger.waiting)
        assert trained == [n for n in settled if n % 5 and n % 3]


def test_rollout_never_scores_a_failed_reward(tmp_path, caplog):
    filtered = []
    run = Run(
        tmp_path,
        reward=lambda sample: [1, "KeyError: answer", 3][sample.trajectory_id],
        group_filter=lambda samples: filtered.extend(samples),
        n_samples_per_prompt=3,
        disable_grpo_std_normalization=True,
        entropy_coef=0.1,
    )
    run.train(1)
    assert (run.rows[1]["rollout/reward"], run.rows[1]["rollout/reward_errors"]) == (2, 2)
    assert [(s.reward, s.advantages[-1]) for s in run.groups[1][0].samples] == [(1, -1), (None, 0), (3, 1)]
    assert {sample.trajectory_id for sample in filtered + run.trainer.updates[0]} == {0, 2}
    assert "KeyError: answer" in caplog.text


def test_rollout_stops_only_past_the_error_share_and_shows_the_first():
    def failing(count):
        return lambda s: f"Boom: number {n}" if (n := 2 * s.group_id + s.trajectory_id) >= 4 - count else 1

    assert produce(Run(reward=failing(2)))[0].failed == {"Boom": 1}
    with pytest.raises(RunError, match=r"3 of 4 rewards failed in step 1.*The first: Boom: number 1"):
        produce(Run(reward=failing(3)))
    assert "rollout/reward" not in produce(Run(reward=failing(4), max_reward_error_share=1))[1]


def test_rollout_counts_failed_generations_as_errors():
    run = Run()
    run.engine.status = Status.FAILED
    with pytest.raises(RunError, match=r"4 of 4.*the engine failed"):
        produce(run)


def test_rollout_text_encoded_again_the_sample_holds_exactly_the_sampled_ids(tmp_path):
    run = Run(tmp_path)
    run.train(2)
    for version, update in enumerate(run.trainer.updates):
        assert len(update) == 4
        for sample in update:
            sampled = run.engine.finished[f"train/42/{sample.group_id}/{sample.trajectory_id}"]
            assert sample.response == "hello"
            assert sample.tokens.tolist() == [100 + sample.group_id, *sampled.tokens]
            assert sample.loss_mask.tolist() == [False, True, True, True]
            assert sample.versions.tolist() == [-1, version, version, version]
            np.testing.assert_equal(sample.rollout_log_probs, [0, *sampled.log_probs])


def test_rollout_seeds_follow_the_runs_seed_and_the_samples_ids():
    def seeds(seed):
        run = Run(seed=seed)
        produce(run)
        return [request.seed for request in run.engine.requests]

    assert seeds(1) == seeds(1)
    assert len({*seeds(1), *seeds(2)}) == 8


@pytest.mark.parametrize(("size", "temperature", "expected"), [(1, 0, {}), (2, 0.7, {"pass@1": 0.5, "pass@2": 1})])
def test_rollout_evaluates_greedily_or_with_pass_rates(size, temperature, expected):
    run = Run(evals=3, n_samples_per_eval_prompt=size, rollout_temperature=0.7)
    metrics = asyncio.run(run.rollout.evaluate())
    assert [request.sampling.temperature for request in run.engine.requests] == [temperature] * 3 * size
    assert metrics["eval/heldout"] == (size - 1) / 2
    assert {key.removeprefix("eval/heldout/"): value for key, value in metrics.items() if "@" in key} == expected


def test_rollout_closes_the_scorer_even_if_the_engine_cannot_close():
    async def close():
        raise OSError("gone")

    run = Run()
    run.engine.close = close
    with pytest.raises(OSError, match="gone"):
        asyncio.run(run.rollout.close())
    assert run.scorer.closed


@pytest.mark.parametrize(("late", "stops"), [(3, False), (4, True)])
def test_rollout_takes_timeouts_of_nearly_all_samples_for_a_failure(late, stops):
    def reward(sample):
        if 2 * sample.group_id + sample.trajectory_id < late:
            sample.fault, sample.reward_timed_out = "timeout: slow", True
        return -1

    with pytest.raises(RunError, match="seems stuck") if stops else nullcontext():
        produce(Run(reward=reward))


@pytest.mark.parametrize("sampler", ["uniform", "retire"])
def test_rollout_lets_the_loop_run_between_slow_draws_but_queues_requests_together(sampler, monkeypatch):
    events, draw = [], Prompts.draw

    def slow_draw(self, index):
        events.append("draw")
        asyncio.get_running_loop().call_soon(events.append, "beat")
        return draw(self, index)

    monkeypatch.setattr(Prompts, "draw", slow_draw)
    monkeypatch.setattr(pauses, "monotonic", lambda: events.count("draw"))
    run = Run(prompt_sampler=sampler)
    run.engine.before = lambda request: asyncio.sleep(0, events.append("request"))
    produce(run)
    first = events.index("request")
    assert events[:4] == ["draw", "beat"] * 2
    assert events[first : first + 4] == ["request"] * 4
