"""PPO's and distillation's maths against the papers' sums, and the Critic among the other roles."""

import asyncio

import numpy as np
import pytest
import torch

from relax_core import AlgorithmConfig, Group, Prompt, Sample
from relax_core.algorithms.objective import ValueLoss
from relax_core.embedded.bus import MemoryBus
from relax_core.errors import ServiceLostError
from relax_core.health import HealthMonitor
from relax_core.pipeline import Pacing
from relax_core.sample import sampled_values
from relax_core.seams.bus import read_step

from .fakes import Run, advantages_role
from .paper_objectives import group_advantages

FIELDS = ("values", "ref_log_probs", "teacher_log_probs")
PPO = {"advantage_estimator": "ppo", "n_samples_per_prompt": 8}


def episode(rng, trajectory, reward, turns):
    """Each turn's sampled tokens follow an observation, whose entries must never be read."""
    sample = Sample.from_prompt(Prompt(tokens=[1]), trajectory_id=trajectory)
    for length in turns:
        sample.append_observed([3, 3])
        sample.append_sampled([2] * length, -rng.random(length), [0] * length)
    sample.reward = reward
    for field in (*FIELDS, "returns"):
        setattr(sample, field, np.where(sample.loss_mask, rng.normal(size=len(sample.tokens)), 99).astype(np.float32))
    return sample


def processed(**settings):
    """Three trajectories, the first of them in two branches, and a sample whose reward failed."""
    rng = np.random.default_rng(0)
    shapes = [(0, 1.0, [2, 3]), (1, -0.5, [1]), (0, 1.0, [4]), (2, 0.25, [5, 1]), (3, None, [2])]
    samples = [episode(rng, *shape) for shape in shapes]

    async def main():
        await bus.put(1, Group(0, samples))
        await bus.seal(1)
        for field in FIELDS:
            await bus.write(1, 0, field, [getattr(sample, field) for sample in samples])
        await advantages_role(bus, rollout_max_response_len=16, **settings).process(1)
        return (
            await read_step(
                bus, 1, "test", ["advantages", *(["returns"] if settings.get("advantage_estimator") == "ppo" else [])]
            )
        )[0].samples

    bus = MemoryBus()
    first, second, branch, third, failed = found = asyncio.run(main())
    assert not failed.advantages.any()
    assert not any(sample.advantages[~sample.loss_mask].any() for sample in found)
    return [[first, branch], [second], [third]]


def kl(branches, field):
    return sampled_values(branches, "rollout_log_probs") - sampled_values(branches, field)


def gae_as_a_blend(rewards, values, gamma, lambd):
    """Schulman et al. (2016), eq. 14-16: the weighted mean of the k-step estimators."""
    count, values = len(rewards), [*values, 0]

    def k_step(t, k):
        return sum(gamma**i * rewards[t + i] for i in range(k)) + gamma**k * values[t + k] - values[t]

    return np.array(
        [
            sum((1 - lambd) * lambd ** (k - 1) * k_step(t, k) for k in range(1, count - t))
            + lambd ** (count - t - 1) * k_step(t, count - t)
            for t in range(count)
        ]
    )


@pytest.mark.parametrize(("gamma", "lambd", "kl_coef"), [(1, 1, 0), (0.9, 0.7, 0.1), (0.95, 0, 0.3)])
def test_ppo_advantages_are_gae_over_each_trajectorys_sampled_tokens(gamma, lambd, kl_coef):
    for branches in processed(advantage_estimator="ppo", gamma=gamma, lambd=lambd, kl_coef=kl_coef):
        rewards, values = -kl_coef * kl(branches, "ref_log_probs"), sampled_values(branches, "values")
        rewards[-1] += branches[0].reward
        expected = gae_as_a_blend(rewards, values, gamma, lambd)
        assert sampled_values(branches, "advantages") == pytest.approx(expected, abs=1e-5)
        assert sampled_values(branches, "returns") == pytest.approx(expected + values, abs=1e-5)


def test_normalising_changes_the_advantages_and_not_the_returns():
    plain, normal = (
        [sample for own in processed(advantage_estimator="ppo", normalize_advantages=on) for sample in own]
        for on in (False, True)
    )
    raw = sampled_values(plain, "advantages")
    assert sampled_values(normal, "advantages") == pytest.approx((raw - raw.mean()) / raw.std(), abs=1e-5)
    assert np.array_equal(sampled_values(normal, "returns"), sampled_values(plain, "returns"))


@pytest.mark.parametrize("alone", [False, True])
def test_distillation_subtracts_each_tokens_kl_from_the_estimators_advantage(alone):
    found = processed(opd_teacher_load="teacher", opd_kl_coef=0.5, opd_only_reward=alone)
    for branches, task in zip(found, [0] * 3 if alone else group_advantages([1, -0.5, 0.25]), strict=True):
        expected = task - 0.5 * kl(branches, "teacher_log_probs")
        assert sampled_values(branches, "advantages") == pytest.approx(expected, abs=1e-5)


@pytest.mark.parametrize("size", [1, 2, 4])
def test_value_loss_is_the_clipped_error_whatever_the_micro_batches(size):
    rng = np.random.default_rng(1)
    samples = [episode(rng, index, 0.0, [length]) for index, length in enumerate([1, 3, 50, 7])]
    now = [torch.tensor(sampled_values([s], "values") + rng.normal(0, 0.3, s.response_length)) for s in samples]
    expected = 0
    for sample, values in zip(samples, now, strict=True):
        rows = zip(values.requires_grad_(), *(sampled_values([sample], f) for f in ("values", "returns")), strict=True)
        for value, old, target in rows:
            clipped = float(old) + (value - float(old)).clamp(-0.2, 0.2)
            expected += max((value - target) ** 2, (clipped - target) ** 2) / (len(values) * len(samples))
    loss = ValueLoss(samples, AlgorithmConfig())
    found = sum(loss(samples[i : i + size], torch.cat(now[i : i + size]), None)[0] for i in range(0, 4, size))
    torch.testing.assert_close(found, expected)
    torch.testing.assert_close(torch.autograd.grad(found, now), torch.autograd.grad(expected, now))


def zeros_sampled(sample):
    return (sample.tokens == 0).sum() / 3


@pytest.mark.parametrize("staleness", [0, 1])
def test_ppo_warms_the_critic_up_and_then_learns(tmp_path, staleness):
    pacing = Pacing(takes_turns=not staleness, lookahead=staleness)
    run = Run(tmp_path, reward=zeros_sampled, num_critic_only_steps=3, max_staleness=staleness, pacing=pacing, **PPO)
    run.train(40)
    assert [run.rows[step]["train/updates"] for step in range(1, 6)] == [0, 0, 0, 1, 1]
    assert run.rows[3]["train/logprob_gap"] < 1e-6
    assert run.rows[3]["critic/value"] > run.rows[1]["critic/value"] == 0
    assert run.rows[40]["rollout/reward"] > run.rows[1]["rollout/reward"] + 0.3
    assert run.rows[40]["critic/value"] == pytest.approx(run.rows[40]["rollout/reward"], abs=0.2)


@pytest.mark.parametrize("victim", ["critic", "actor"])
def test_losing_actor_or_critic_takes_both_back_to_the_checkpoint(tmp_path, victim):
    (tmp_path / "whole").mkdir()
    whole = Run(tmp_path / "whole", reward=zeros_sampled, **PPO)
    whole.train(5)
    health = HealthMonitor(timeout=60, max_restarts=1)
    run = Run(tmp_path, reward=zeros_sampled, health=health, **PPO)
    run.save_at, trainer = (2,), run.critic if victim == "critic" else run.trainer
    step = trainer.step

    def dying(*args):
        if len(run.rows) == 3 and not health.causes:
            loop.call_soon_threadsafe(run.services[victim].fail, ServiceLostError("gone", (victim,)))
        return step(*args)

    async def note_loop(_):
        nonlocal loop
        loop = asyncio.get_running_loop()

    async def heartbeat(_):
        return {}

    loop, trainer.step, run.engine.before = None, dying, note_loop
    with pytest.MonkeyPatch.context() as patch:
        for role in ("rollout.Rollout", "critic.Critic", "advantages.Advantages", "actor.Actor"):
            patch.setattr(f"relax_core.roles.{role}.heartbeat", heartbeat, raising=False)
        run.train(5)
    assert health.causes == [f"{victim}: gone"]
    assert torch.equal(run.trainer.logits, whole.trainer.logits)
    assert torch.equal(run.critic.logits, whole.critic.logits)
