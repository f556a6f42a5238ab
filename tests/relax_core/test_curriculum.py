"""Prompt samplers, with the real roles and controller around a fake engine."""

import asyncio
import json
import pickle
from collections import Counter
from types import SimpleNamespace

import numpy as np
import pytest
import torch

from relax_core import InputError, Prompt, PromptSamplerConfig, RunError, SamplerMemory
from relax_core.curriculum.curriculum import MOST_SKIPS_IN_A_ROW, PROMPT_SAMPLERS
from relax_core.curriculum.memory import CommittedMemory
from relax_core.curriculum.pass_rate import PassRateSampler, reward_spread
from relax_core.curriculum.retire import RetireSampler
from relax_core.health import HealthMonitor
from relax_core.pipeline import Pacing
from relax_core.roles.rollout import Rollout

from .fakes import Prompts, Run, group_of
from .test_pipeline import Interruptible, _heartbeats, lose, trained_ids  # noqa: F401

EASY, LEARNABLE, HOPELESS = range(3)


def thirds(sample):
    return [1, sample.tokens[-1] % 2, 0][sample.label % 3]


def new_run(folder, staleness=0, **settings):
    folder.mkdir(exist_ok=True)
    settings = {"prompt_sampler": "pass-rate", "reward": thirds, "n_samples_per_prompt": 4} | settings
    return Run(folder, pacing=Pacing(takes_turns=False, lookahead=staleness), max_staleness=staleness, **settings)


def memory_at(run, step):
    return CommittedMemory.load(run.folder / str(step)).samplers


def assert_balances(ledger):
    assert ledger.issued == ledger.trained + sum((ledger.filtered | ledger.failed).values()) + len(ledger.waiting)


class Counting:
    """Skips every third prompt, and counts the groups that it hears of."""

    def __init__(self, args, memory):
        self.memory = memory

    def skip(self, prompt, step, coin):
        return "third" if prompt.label % 3 == 2 else None

    def observe(self, prompt, step, samples):
        self.memory["steps"] = (*self.memory.get("steps", ()), step)


@pytest.fixture(autouse=True)
def _counting(monkeypatch):
    monkeypatch.setitem(PROMPT_SAMPLERS, "counting", Counting)


def simulate(prompt_of, chance_of, steps):
    """Draws 8 groups of 8 a step. Returns the numbers that each step took."""
    rng, number, taken = np.random.default_rng(0), 0, []
    sampler = PassRateSampler(PromptSamplerConfig(), SamplerMemory())
    for step in range(steps):
        taken.append([])
        while len(taken[-1]) < 8:
            taken[-1] += [] if sampler.skip(prompt_of(number), step, rng.random()) else [number]
            number += 1
        for each in taken[-1]:
            sampler.observe(prompt_of(each), step, scored(*rng.random(8) < chance_of(each, step)))
    return np.array(taken)


def scored(*rewards):
    return [SimpleNamespace(reward=float(reward)) for reward in rewards]


def random_tokens(number):
    return np.random.default_rng(number).integers(10, 5000, 12).tolist()


def by_thirds(number, step):
    return [1, 0.4, 0][number % 3]


@pytest.mark.parametrize(
    "prompt_of",
    [
        lambda n: Prompt(id=str(n), tokens=random_tokens(n), source=f"source {n % 3}"),
        lambda n: Prompt(id=str(n), tokens=[*range(30), *range(100 * (n % 3), 100 * (n % 3) + 8), *random_tokens(n)]),
        lambda n: Prompt(id=str(n % 30), tokens=random_tokens(n % 30)),
    ],
    ids=["fresh prompts by source", "fresh prompts by wording", "repeated prompts by their own results"],
)
def test_pass_rate_gives_the_learnable_third_most_samples_and_gives_up_nothing(prompt_of):
    shares = np.bincount(simulate(prompt_of, by_thirds, 40)[10:].ravel() % 3, minlength=3) / 240
    assert shares[LEARNABLE] > 0.8
    assert shares.min() > 0


def test_pass_rate_prefers_rare_passes_to_rare_failures():
    taken = simulate(lambda n: Prompt(id=str(n), tokens=[n % 2] * 5), lambda n, _: [0.9, 0.1][n % 2], 20)
    assert np.mean(taken[5:] % 2) > 0.8


def test_pass_rate_skips_little_on_noise():
    taken = simulate(lambda n: Prompt(id=str(n), tokens=random_tokens(n)), by_thirds, 40)
    assert taken.size / taken.max() > 0.8


def test_pass_rate_comes_back_to_prompts_that_have_become_learnable():
    def chance(number, step):
        return by_thirds(number, step) if step < 20 else [1, 1, 0.4][number % 3]

    taken = simulate(lambda n: Prompt(id=str(n % 60), tokens=[n % 3] * 5), chance, 40) % 3
    assert np.mean(taken[10:20] == HOPELESS) < 0.15
    assert np.mean(taken[30:] == HOPELESS) > 0.8


@pytest.mark.parametrize("passes", range(9))
def test_reward_spread_is_the_mean_size_of_normalised_advantages_at_any_scale(passes):
    rewards = np.arange(8) < passes
    expected = np.abs((rewards - rewards.mean()) / (rewards.std() or 1)).mean()
    assert reward_spread(rewards.tolist()) == reward_spread((rewards * 30 - 7).tolist()) == pytest.approx(expected)


@pytest.mark.parametrize(
    ("settings", "rewards", "is_retired"),
    [
        ({}, [1] * 9 + [0], True),
        ({}, [1] * 8 + [0] * 2, False),
        ({"retire_pass_rate": 0.8}, [1] * 8 + [0] * 2, True),
        ({}, [0, 0], False),
        ({}, [3, 7, 5], False),
        ({"pass_reward": 3}, [3, 7, 5], True),
        ({"pass_reward": 0}, [0, 0], True),
        ({}, [1], False),
    ],
)
def test_retire_goes_by_the_pass_rate(settings, rewards, is_retired):
    sampler, prompt = RetireSampler(PromptSamplerConfig(**settings), SamplerMemory()), Prompt(id="a", tokens=[1])
    sampler.observe(prompt, 1, scored(*rewards))
    assert sampler.skip(prompt, 2, 0.0) == ("solved" if is_retired else None)


def test_retire_measures_each_source_by_its_own_best_reward():
    sampler = RetireSampler(PromptSamplerConfig(), SamplerMemory())
    prompts = [Prompt(id=str(n), tokens=[1], source=source) for n, source in enumerate(["to 10", "to 10", "to 1"])]
    for prompt, reward in zip(prompts, [10, 1, 1], strict=True):
        sampler.observe(prompt, 1, scored(reward, reward))
    assert [sampler.skip(prompt, 2, 0.0) for prompt in prompts] == ["solved", None, "solved"]


def test_curriculum_generates_nothing_for_a_skipped_prompt_and_counts_it(tmp_path):
    run = new_run(tmp_path, prompt_sampler="retire", reward=lambda sample: sample.label < 3)
    ledger = run.train(6).ledger
    assert sorted(set(map(group_of, run.engine.requests))) == trained_ids(run) == [*range(8), *range(11, 15)]
    assert (ledger.issued, ledger.filtered) == (15, {"skipped: solved": 3})
    expected = {"sampler/skipped/solved": 3, "sampler/skipped_share": 0.6, "rollout/groups_filtered": 0}
    assert run.rows[5].items() >= expected.items()


def test_curriculum_leaves_a_chosen_group_as_the_uniform_order_samples_it(tmp_path):
    """No sample is seen before its group is chosen, so choosing cannot bias the group's baseline."""
    runs = new_run(tmp_path / "ours"), new_run(tmp_path / "uniform", prompt_sampler="uniform")
    for run, steps in zip(runs, (8, 40), strict=True):
        run.trainer.step = lambda *_: {"logprob_gap": 0}
        run.train(steps)
    ours, uniform = (
        {g.id: [s.tokens.tolist() for s in g.samples] for gs in r.groups.values() for g in gs} for r in runs
    )
    assert max(ours) >= len(ours)
    assert ours == {number: uniform[number] for number in ours}
    assert set(map(group_of, runs[0].engine.requests)) == ours.keys()


def test_curriculum_goes_on_when_everything_is_solved(tmp_path, caplog):
    run = new_run(tmp_path, prompt_sampler="retire", reward=lambda sample: 1)
    assert_balances(run.train(6).ledger)
    assert (run.rows[6]["sampler/overruled"], run.rows[6]["sampler/skipped"]) == (2, 2 * MOST_SKIPS_IN_A_ROW)
    assert caplog.text.count("add harder prompts") == 1


@pytest.mark.parametrize("settings", [{}, {"over_sampling_batch_size": 3, "group_filter": lambda s: None}])
def test_curriculum_resumes_exactly(tmp_path, settings):
    first, second, unbroken = (new_run(tmp_path / name, **settings) for name in ("a", "a", "b"))
    state = second.train(12, resume=first.train(5))
    assert state == unbroken.train(12)
    assert state.ledger.filtered
    assert memory_at(second, 12) == memory_at(unbroken, 12)
    assert torch.equal(second.trainer.logits, unbroken.trainer.logits)


@pytest.mark.parametrize("staleness", [0, 2])
@pytest.mark.parametrize(
    ("name", "method", "when"), [("rollout", "produce", 5), ("advantages", "process", 5), ("actor", "process", 5)]
)
@pytest.mark.parametrize("save_at", [(), (2,)])
def test_curriculum_commits_each_group_once_whatever_is_lost(
    tmp_path, monkeypatch, staleness, name, method, when, save_at
):
    health = HealthMonitor(timeout=30, max_restarts=1)
    run = new_run(tmp_path, staleness, prompt_sampler="counting", health=health)
    run.save_at = save_at
    lose(run, monkeypatch, name, method, [when])
    if name == "rollout":  # The fake reuses the role's object, where a new process would know nothing.
        health.on_unhealthy = lambda *_: run.rollout._curriculum.recall(CommittedMemory())
    assert_balances(run.train(7).ledger)
    assert memory_at(run, 7) == {"Counting": {"steps": tuple(sorted([*range(1, 8)] * 2))}}
    assert set(Counter(trained_ids(run)).values()) == {1}


def test_curriculum_learns_in_step_order_when_a_later_step_finishes_first(tmp_path):
    async def before(request):
        for _ in range(300 if group_of(request) == 0 else 0):
            await asyncio.sleep(0)

    run = new_run(tmp_path, 2, prompt_sampler="counting")
    run.engine.before, run.save_at = before, (1,)
    run.train(3)
    assert list(run.engine.finished)[-1].startswith("train/42/0/")
    assert [memory_at(run, step)["Counting"]["steps"] for step in (1, 3)] == [(1, 1), (1, 1, 2, 2, 3, 3)]


def test_curriculum_never_skips_a_partial_group(tmp_path, monkeypatch):
    monkeypatch.setattr(f"{Run.__module__}.FakeEngine", Interruptible)
    monkeypatch.setattr(Counting, "skip", lambda self, prompt, step, coin: "late" if step > 1 > prompt.label else None)
    partial = {"partial_rollout": True, "over_sampling_batch_size": 4, "max_staleness": 1}
    run = Run(tmp_path, prompt_sampler="counting", rollout_max_response_len=16, **partial)
    ledger = run.train(4).ledger
    assert (trained_ids(run)[:4], ledger.filtered) == ([1, 2, 0, 3], {"skipped: late": 1})
    assert_balances(ledger)


def test_curriculum_sends_a_large_memory_once_and_then_only_its_changes(tmp_path, monkeypatch):
    first, second, sizes = new_run(tmp_path), new_run(tmp_path), []
    state, memory = first.train(1), CommittedMemory.load(tmp_path / "1")
    memory.samplers["PassRateSampler"] |= {f"prompt/{n}": (0.0, 1.0, 0.0) for n in range(10_000)}
    memory.save(tmp_path / "1")

    def measured(method):
        async def call(self, *arguments):
            result = await method(self, *arguments)
            sizes.append(len(pickle.dumps((arguments, result))))
            return result

        return call

    for name in ("begin", "recall", "produce"):
        monkeypatch.setattr(Rollout, name, measured(getattr(Rollout, name)))
    second.train(5, resume=state)
    assert sum(size > 10_000 for size in sizes) == 1
    assert len(memory_at(second, 5)["PassRateSampler"]) > 10_000


def test_curriculum_reads_prompts_without_media_where_the_source_can(tmp_path, monkeypatch):
    drawn, draw = [], Prompts.draw
    monkeypatch.setattr(Prompts, "peek", draw, raising=False)
    monkeypatch.setattr(Prompts, "draw", lambda self, index: drawn.append(index) or draw(self, index))
    new_run(tmp_path, prompt_sampler="counting").train(2)
    assert drawn == [0, 1, 3, 4]


@pytest.mark.parametrize(
    ("method", "broken", "said"),
    [
        ("skip", lambda *_: True, "returned True from skip"),
        ("skip", lambda *_: 1 / 0, "raised ZeroDivisionError"),
        ("observe", lambda self, *_: self.memory.__setitem__("a", 0.5), "a tuple of numbers, not 'a' and 0.5"),
    ],
)
def test_curriculum_names_a_samplers_mistake(tmp_path, monkeypatch, method, broken, said):
    monkeypatch.setattr(Counting, method, broken)
    with pytest.raises(RunError, match=f"The prompt sampler counting .*{said}"):
        new_run(tmp_path, prompt_sampler="counting").train(1)


@pytest.mark.parametrize(("text", "said"), [(json.dumps({"format_version": 2}), "newer"), ("{", "damaged")])
def test_memory_refuses_a_file_that_it_cannot_read(tmp_path, text, said):
    (tmp_path / "prompt_sampler.json").write_text(text)
    with pytest.raises(InputError, match=said):
        CommittedMemory.load(tmp_path)
