import asyncio
import random
from dataclasses import replace
from statistics import pstdev

import numpy as np
import pytest

from relax_core import Group, JobConfig, Prompt, RunError, Sample, Status, get_algorithm, register_algorithm
from relax_core.embedded.bus import MemoryBus
from relax_core.seams.bus import read_step

from .fakes import advantages_role
from .paper_objectives import (
    gdpo_advantages,
    group_advantages,
    leave_one_out,
    overlong_penalty,
    reinforce_plus_plus_returns,
    standardised,
)


def group(rewards, group_id=0, lengths=None, trajectories=None):
    samples = []
    for index, reward in enumerate(rewards):
        length, trajectory = lengths[index] if lengths else 2, trajectories[index] if trajectories else index
        sample = Sample.from_prompt(Prompt(tokens=[1]), group_id=group_id, trajectory_id=trajectory)
        sample.append_sampled([2] * length, [-1.0] * length, [0] * length)
        sample.reward = reward
        samples.append(sample)
    return Group(group_id, samples)


def processed(*groups, **settings):
    """The groups in id order. The reference finds each token half a nat less likely."""

    async def job():
        bus = MemoryBus()
        for one in groups:
            await bus.put(1, one)
            await bus.write(1, one.id, "ref_log_probs", [s.rollout_log_probs * 1.5 for s in one.samples])
        await bus.seal(1)
        await advantages_role(bus, rollout_max_response_len=20, **settings).process(1)
        return await read_step(bus, 1, "test", ["advantages"])

    return asyncio.run(job())


def advantages(*groups, **settings):
    """For each group, its samples' advantages."""
    done = processed(*groups, **settings)
    for sample in (sample for one in done for sample in one.samples):
        np.testing.assert_equal(sample.advantages, sample.loss_mask * sample.advantages[-1])
    return [[float(sample.advantages[-1]) for sample in one.samples] for one in done]


def test_advantages_no_variance_gives_zero_or_a_bounded_value():
    equal, alone, outlier = advantages(group([0.1] * 3, 0), group([0.7], 1), group([0.35] * 7 + [0.95], 2))
    assert (equal, alone) == ([0, 0, 0], [0])
    assert outlier == pytest.approx([-(8**-0.5)] * 7 + [7 * 8**-0.5], rel=1e-4)


@pytest.mark.parametrize("normalise", [True, False])
def test_advantages_groups_by_position_each_group_is_known_by_its_id(normalise):
    rewards = [[1, 2, 3, 4], [10, 12], [5, 6, 7]]
    groups = [group(own, group_id) for group_id, own in enumerate(rewards)]
    for one in groups:
        random.Random(one.id).shuffle(one.samples)
    found = advantages(groups[2], groups[0], groups[1], disable_grpo_std_normalization=not normalise)
    for one, values in zip(groups, found, strict=True):
        assert sum(values) == pytest.approx(0, abs=1e-6)
        assert values == pytest.approx(group_advantages([sample.reward for sample in one.samples], normalise))


def test_advantages_count_a_branched_trajectory_once():
    first, second, third = group_advantages([1, 0, 0.5])
    (found,) = advantages(group([1, 0, 1, 1, 0.5], trajectories=[0, 1, 0, 0, 2]))
    assert found == pytest.approx([first, second, first, first, third])


def test_advantages_leave_out_failed_and_empty_samples():
    some, none = advantages(group([1, None, 0, 9], lengths=[2, 2, 2, 0]), group([None, None], 1))
    assert some == pytest.approx([group_advantages([1, 0])[0], 0, group_advantages([1, 0])[1], 0])
    assert none == [0, 0]


@pytest.mark.parametrize(("buffer", "factor"), [(None, 1.0), (8, 0.5)])
def test_advantages_apply_dapos_overlong_penalty(buffer, factor):
    lengths = [1, 12, 16, 17, 20, 25]
    (found,) = advantages(
        group([1] * 6, lengths=lengths),
        overlong_buffer_len=buffer,
        overlong_penalty_factor=factor,
        disable_grpo_std_normalization=True,
    )
    shaped = [1 + overlong_penalty(length, 20, buffer or 4, factor) for length in lengths]
    assert found == pytest.approx(group_advantages(shaped, normalise=False))


@pytest.mark.parametrize("estimator", ["k1", "k2", "k3", "low_var_kl"])
def test_advantages_subtract_the_summed_log_ratio_from_the_reward_whichever_estimator_is_named(estimator):
    (found,) = advantages(group([1, 1, 0], lengths=[2, 6, 1]), kl_coef=0.1, kl_loss_type=estimator)
    assert found == pytest.approx(group_advantages([1 - 0.2 * 0.5, 1 - 0.6 * 0.5, -0.1 * 0.5]))


@pytest.mark.parametrize("function", [lambda r, _: (r - r.mean()) / r.std(), lambda r, _: r.mean()])
def test_advantages_refuse_a_function_that_gives_nan_or_the_wrong_shape(function):
    register_algorithm("careless", replace(get_algorithm("grpo"), advantage=function))
    with pytest.raises(RunError, match=r"'careless' turned the rewards \[1.0, 1.0\]"):
        advantages(group([1.0, 1.0]), advantage_estimator="careless")


REWARDS, LENGTHS = [[1, 0, 0.5, 0], [4, 4, 9], [2, 2]], [[1, 5, 2, 3], [4, 1, 2], [6, 2]]


def named(name):
    return {"advantage_estimator": name, **get_algorithm(name).defaults}


def step():
    return [group(rewards, index, LENGTHS[index]) for index, rewards in enumerate(REWARDS)]


def by_token(groups):
    return [sample.advantages[sample.loss_mask] for one in groups for sample in one.samples]


def assert_close(found, expected):
    np.testing.assert_allclose(np.concatenate(found), np.concatenate(expected), rtol=1e-4, atol=1e-6)


def with_parts(parts, weights, group_id=0, **options):
    """`parts` has a list of rewards for each of the parts a and b. None is a part that did not apply."""
    one = group([0] * len(parts[0]), group_id, **options)
    for sample, own in zip(one.samples, zip(*parts, strict=True), strict=True):
        sample.rewards = {name: value for name, value in zip("ab", own, strict=True) if value is not None}
        sample.reward = sum(weights[name] * value for name, value in sample.rewards.items())
    return one


def test_advantages_of_rloo_leave_one_out():
    assert_close(advantages(*step(), **named("rloo")), list(map(leave_one_out, REWARDS)))
    assert advantages(group([3, None]), **named("rloo")) == [[0, 0]]


@pytest.mark.parametrize("name", ["dr_grpo", "dppo", "cispo"])
def test_advantages_are_divided_by_the_groups_deviation_only_where_the_paper_does(name):
    expected = [group_advantages(rewards, normalise=name == "cispo") for rewards in REWARDS]
    assert_close(advantages(*step(), **named(name)), expected)


@pytest.mark.parametrize(("kl_coef", "gamma"), [(0, 1), (0.3, 1), (0.3, 0.8)])
def test_advantages_of_reinforce_plus_plus_are_whitened_returns(kl_coef, gamma):
    pairs = zip(np.concatenate(REWARDS), np.concatenate(LENGTHS), strict=True)
    returns = [reinforce_plus_plus_returns(reward, [0.5] * length, kl_coef, gamma) for reward, length in pairs]
    found = processed(*step(), **named("reinforce_plus_plus"), kl_coef=kl_coef, gamma=gamma)
    assert_close(by_token(found), standardised(returns, pstdev))


def test_advantages_of_reinforce_plus_plus_baseline_are_centred_and_then_whitened():
    centred = np.concatenate([group_advantages(rewards, normalise=False) for rewards in REWARDS]).tolist()
    tokens = [[value] * length for value, length in zip(centred, np.concatenate(LENGTHS), strict=True)]
    found = processed(*step(), **named("reinforce_plus_plus_baseline"))
    assert_close(by_token(found), standardised(tokens, pstdev))


def test_advantages_of_scalerl_share_one_deviation_whatever_the_lengths():
    found = advantages(*step(), disable_grpo_std_normalization=True, batch_std_normalization=True)
    assert_close(found, standardised([group_advantages(rewards, normalise=False) for rewards in REWARDS]))
    assert found[2] == [0, 0]


def test_advantages_of_gdpo_normalise_each_part_alone(monkeypatch):
    monkeypatch.setattr(JobConfig, "reward_weights", weights := {"a": 1.0, "b": 0.3})
    parts = [[[1, 0, 0, 1], [90, 20, 40, 10]], [[1, 1, 1], [0.1, 0.3, 0.2]]]
    groups = [with_parts(own, weights, index, lengths=LENGTHS[index]) for index, own in enumerate(parts)]
    assert_close(advantages(*groups, **named("gdpo")), gdpo_advantages(parts, weights.values()))


def test_advantages_of_gdpo_skip_absent_parts_and_keep_a_penaltys_size(monkeypatch):
    monkeypatch.setattr(JobConfig, "reward_weights", {"a": 1, "b": 1})
    one = with_parts([[1, 0, 0], [None, 5, 7]], {"a": 1, "b": 1}, lengths=[2, 4, 6])
    each = [group_advantages([1, 0, 0]), [0, *group_advantages([5, 7])], [0.1, 0, -0.1]]
    assert_close(advantages(one, advantage_estimator="gdpo", kl_coef=0.1), [np.sum(each, axis=0)])
    assert_close(advantages(*step(), advantage_estimator="gdpo"), list(map(group_advantages, REWARDS)))


def test_advantages_show_the_group_to_a_function_that_requires_it(monkeypatch):
    monkeypatch.setattr(JobConfig, "reward_weights", {"format": 2.0, "absent": 1.0})

    def curious(rewards, config, group):
        seen.append(group)
        return rewards

    seen, one = [], group([1, None, 3, 3], 7, lengths=[1, 2, 3, 4], trajectories=[0, 1, 2, 2])
    one.samples[3].status, one.samples[3].rewards = Status.TRUNCATED, {"format": 3.0, "unweighted": 1.0}
    register_algorithm("curious", replace(get_algorithm("grpo"), advantage=curious))
    advantages(one, advantage_estimator="curious")
    (shown,) = seen
    assert (shown.id, shown.lengths.tolist(), shown.truncated.tolist()) == (7, [1, 7], [False, True])
    assert [sample.status for sample in shown.samples] == [Status.COMPLETED, Status.TRUNCATED]
    assert shown.reward_weights == {"format": 2.0}
    np.testing.assert_equal(shown.reward_parts["format"].numpy(), [np.nan, 3])

    register_algorithm("older", replace(get_algorithm("grpo"), advantage=lambda r, config, scale=2: r * scale))
    assert advantages(group([1, 2]), advantage_estimator="older") == [[2, 4]]
