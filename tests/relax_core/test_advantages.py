import asyncio
import random
from dataclasses import replace

import numpy as np
import pytest

from relax_core import Group, Prompt, RunError, Sample, get_algorithm, register_algorithm
from relax_core.embedded.bus import MemoryBus
from relax_core.seams.bus import read_step

from .fakes import advantages_role
from .paper_objectives import group_advantages, overlong_penalty


def group(rewards, group_id=0, lengths=None, trajectories=None):
    samples = []
    for index, reward in enumerate(rewards):
        length, trajectory = lengths[index] if lengths else 2, trajectories[index] if trajectories else index
        sample = Sample.from_prompt(Prompt(tokens=[1]), group_id=group_id, trajectory_id=trajectory)
        sample.append_sampled([2] * length, [-1.0] * length, [0] * length)
        sample.reward = reward
        samples.append(sample)
    return Group(group_id, samples)


def advantages(*groups, **settings):
    """For each group in id order, its samples' advantages. The reference finds each token half a nat less likely."""

    async def job():
        bus = MemoryBus()
        for one in groups:
            await bus.put(1, one)
            await bus.write(1, one.id, "ref_log_probs", [s.rollout_log_probs * 1.5 for s in one.samples])
        await bus.seal(1)
        await advantages_role(bus, rollout_max_response_len=20, **settings).process(1)
        return await read_step(bus, 1, "test", ["advantages"])

    done = asyncio.run(job())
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
