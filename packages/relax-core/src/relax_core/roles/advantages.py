"""The Advantages role: from a group's rewards to an advantage on each trained token."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from relax_core.algorithms.dapo import overlong_penalty
from relax_core.algorithms.interface import GroupInputs
from relax_core.algorithms.ppo import discounted_sums, generalised_advantages
from relax_core.errors import RunError
from relax_core.metrics import Metrics
from relax_core.roles.log_probs import kl_to_teacher
from relax_core.roles.role import RoleContext
from relax_core.sample import Floats, Group, Sample, Status, sampled_values, trainable_trajectories
from relax_core.sample_parts import WHOLE, Part
from relax_core.seams.bus import SampleField, read_step

_GROUPS_AT_A_TIME = 64


@dataclass
class _Trajectory:
    """Each array covers the sampled tokens of the branches in turn."""

    branches: list[Sample]
    advantages: Floats
    returns: Floats | None = None


class Advantages:
    def __init__(self, context: RoleContext) -> None:
        self._config, self._bus, self._algorithm = context.config, context.bus, context.config.algorithm
        self._has_critic = "values" in self._algorithm.needs

    async def process(self, step: int) -> Metrics:
        config, bus = self._config, self._bus
        fields = config.advantage_fields
        parts: Sequence[Part] = ["tokens"] if config.kl_coef or config.distills else []
        if not config.has_built_in_algorithm:  # A user's estimator may read anything of a sample.
            parts = WHOLE
        if config.compares_groups:
            await self._write(step, await read_step(bus, step, "advantages", fields, parts=parts))
        else:
            while groups := await bus.get(step, "advantages", fields, parts=parts, limit=_GROUPS_AT_A_TIME):
                await self._write(step, groups)
        return {}

    async def _write(self, step: int, groups: list[Group]) -> None:
        trajectories = [trajectory for group in groups for trajectory in self._trajectories(group)]
        if self._config.batch_std_normalization:
            _scale(trajectories)
        if self._config.normalize_advantages and trajectories:
            _whiten(trajectories)
        if self._config.distills and not self._config.opd_log_prob_top_k:
            for trajectory in trajectories:
                trajectory.advantages -= self._config.opd_kl_coef * kl_to_teacher(trajectory.branches)
        written: list[SampleField] = ["returns", "advantages"] if self._has_critic else ["advantages"]
        for field in written:
            aligned = _aligned(trajectories, field)
            for sample in (sample for group in groups for sample in group.samples):
                setattr(sample, field, aligned[sample] if sample in aligned else _zeros(sample))
        await self._bus.write_back(step, groups, *written)

    def _trajectories(self, group: Group) -> list[_Trajectory]:
        if not (trajectories := trainable_trajectories([group])):
            return []
        penalties = [self._kl_penalty(branches) for branches in trajectories]
        rewards = [self._reward(branches) for branches in trajectories]
        if not (self._has_critic or self._algorithm.token_returns):
            shaped = [reward - float(penalty.sum()) for reward, penalty in zip(rewards, penalties, strict=True)]
            estimates = zip(trajectories, penalties, self._estimate(shaped, trajectories), strict=True)
            return [_Trajectory(branches, np.full_like(tokens, value)) for branches, tokens, value in estimates]
        found = []
        last_rewards = self._estimate(rewards, trajectories)
        for branches, penalty, reward in zip(trajectories, penalties, last_rewards, strict=True):
            token_rewards = -penalty
            token_rewards[-1] += reward
            if self._has_critic:
                values = sampled_values(branches, "values")
                advantages = generalised_advantages(token_rewards, values, self._config)
                found.append(_Trajectory(branches, advantages, advantages + values))
            else:
                found.append(_Trajectory(branches, discounted_sums(token_rewards, self._config.gamma)))
        return found

    def _estimate(self, rewards: list[float], trajectories: list[list[Sample]]) -> list[float]:
        import torch

        estimate: Callable[..., Any] = self._algorithm.advantage
        group = [self._group_inputs(trajectories)] if self._algorithm.takes_group else []
        advantages = estimate(torch.tensor(rewards, dtype=torch.float64), self._config, *group)
        if not (torch.is_tensor(advantages) and advantages.shape == (len(rewards),) and advantages.isfinite().all()):
            raise RunError(
                f"'{self._config.advantage_estimator}' turned the rewards {rewards} into {advantages}. "
                "Its advantage function must return a tensor with one finite number for each."
            )
        return advantages.tolist()

    def _group_inputs(self, trajectories: list[list[Sample]]) -> GroupInputs:
        import torch

        samples, weights = [branches[-1] for branches in trajectories], self._config.reward_weights
        # An environment's own parts are left out, since their weights are unknown here.
        names = [] if self._config.opd_only_reward else [n for n in weights if any(n in s.rewards for s in samples)]
        return GroupInputs(
            id=samples[0].group_id,
            samples=samples,
            lengths=torch.tensor([sum(s.response_length for s in own) for own in trajectories], dtype=torch.float64),
            truncated=torch.tensor([any(s.status is Status.TRUNCATED for s in own) for own in trajectories]),
            reward_parts={
                name: torch.tensor([s.rewards.get(name, np.nan) for s in samples], dtype=torch.float64)
                for name in names
            },
            reward_weights={name: weights[name] for name in names},
        )

    def _reward(self, branches: list[Sample]) -> float:
        reward = 0.0 if self._config.opd_only_reward else branches[0].reward
        assert reward is not None
        length = sum(sample.response_length for sample in branches)
        return reward - overlong_penalty(length, self._config.rollout_max_response_len, self._config)

    def _kl_penalty(self, branches: list[Sample]) -> Floats:
        if not self._config.kl_coef:
            return np.zeros(sum(sample.response_length for sample in branches), dtype=np.float32)
        policy = sampled_values(branches, "rollout_log_probs")
        # Always k1: the other estimators are symmetric near the reference, so as a reward they would not pull to it.
        return np.float32(self._config.kl_coef) * (policy - sampled_values(branches, "ref_log_probs"))


def _scale(trajectories: list[_Trajectory]) -> None:
    """The deviation is taken about 0, the mean under any group baseline. So it is small only if the advantages are."""
    squares = sum(float(np.square(trajectory.advantages, dtype=np.float64).mean()) for trajectory in trajectories)
    deviation = (squares / max(1, len(trajectories) - 1)) ** 0.5
    for trajectory in trajectories:
        trajectory.advantages = trajectory.advantages / (deviation + 1e-6)


def _whiten(trajectories: list[_Trajectory]) -> None:
    every = np.concatenate([trajectory.advantages for trajectory in trajectories], dtype=np.float64)
    mean, deviation = float(every.mean()), float(every.std())
    for trajectory in trajectories:
        trajectory.advantages = (trajectory.advantages - mean) / (deviation + 1e-6)


def _aligned(trajectories: list[_Trajectory], field: SampleField) -> dict[Sample, Floats]:
    aligned = {}
    for trajectory in trajectories:
        values, end = getattr(trajectory, field), 0
        for sample in trajectory.branches:
            start, end = end, end + sample.response_length
            aligned[sample] = _zeros(sample)
            aligned[sample][sample.loss_mask] = values[start:end]
    return aligned


def _zeros(sample: Sample) -> Floats:
    return np.zeros(len(sample.loss_mask), dtype=np.float32)
