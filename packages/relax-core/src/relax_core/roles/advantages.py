"""The Advantages role: from a group's rewards to an advantage on each trained token."""

from dataclasses import dataclass

import numpy as np

from relax_core.algorithms.dapo import overlong_penalty
from relax_core.algorithms.ppo import generalised_advantages
from relax_core.errors import RunError
from relax_core.metrics import Metrics
from relax_core.roles.log_probs import kl_to_teacher
from relax_core.roles.role import RoleContext
from relax_core.sample import Floats, Group, Sample, sampled_values, trainable_trajectories
from relax_core.seams.bus import SampleField, read_step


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
        fields = self._config.advantage_fields
        if self._config.normalize_advantages:
            await self._write(step, await read_step(self._bus, step, "advantages", fields))
        else:
            while groups := await self._bus.get(step, "advantages", fields):
                await self._write(step, groups)
        return {}

    async def _write(self, step: int, groups: list[Group]) -> None:
        trajectories = [trajectory for group in groups for trajectory in self._trajectories(group)]
        if self._config.normalize_advantages and trajectories:
            _whiten(trajectories)
        if self._config.distills and not self._config.opd_log_prob_top_k:
            for trajectory in trajectories:
                trajectory.advantages -= self._config.opd_kl_coef * kl_to_teacher(trajectory.branches)
        written: list[SampleField] = ["returns", "advantages"] if self._has_critic else ["advantages"]
        for field in written:
            aligned = _aligned(trajectories, field)
            for group in groups:
                values = [aligned.get(sample, np.zeros_like(sample.rollout_log_probs)) for sample in group.samples]
                await self._bus.write(step, group.id, field, values)

    def _trajectories(self, group: Group) -> list[_Trajectory]:
        if not (trajectories := trainable_trajectories([group])):
            return []
        penalties = [self._kl_penalty(branches) for branches in trajectories]
        rewards = [self._reward(branches) for branches in trajectories]
        if not self._has_critic:
            shaped = [reward - float(penalty.sum()) for reward, penalty in zip(rewards, penalties, strict=True)]
            estimates = zip(trajectories, penalties, self._estimate(shaped), strict=True)
            return [_Trajectory(branches, np.full_like(tokens, value)) for branches, tokens, value in estimates]
        found = []
        for branches, penalty, reward in zip(trajectories, penalties, self._estimate(rewards), strict=True):
            token_rewards, values = -penalty, sampled_values(branches, "values")
            token_rewards[-1] += reward
            advantages = generalised_advantages(token_rewards, values, self._config)
            found.append(_Trajectory(branches, advantages, advantages + values))
        return found

    def _estimate(self, rewards: list[float]) -> list[float]:
        import torch

        advantages = self._algorithm.advantage(torch.tensor(rewards, dtype=torch.float64), self._config)
        if not (torch.is_tensor(advantages) and advantages.shape == (len(rewards),) and advantages.isfinite().all()):
            raise RunError(
                f"'{self._config.advantage_estimator}' turned the rewards {rewards} into {advantages}. "
                "Its advantage function must return a tensor with one finite number for each."
            )
        return advantages.tolist()

    def _reward(self, branches: list[Sample]) -> float:
        reward = 0.0 if self._config.opd_only_reward else branches[0].reward
        assert reward is not None
        length = sum(sample.response_length for sample in branches)
        return reward - overlong_penalty(length, self._config.rollout_max_response_len, self._config)

    def _kl_penalty(self, branches: list[Sample]) -> Floats:
        policy = sampled_values(branches, "rollout_log_probs")
        if not self._config.kl_coef:
            return np.zeros_like(policy)
        # Always k1: the other estimators are symmetric near the reference, so as a reward they would not pull to it.
        return np.float32(self._config.kl_coef) * (policy - sampled_values(branches, "ref_log_probs"))


def _whiten(trajectories: list[_Trajectory]) -> None:
    every = np.concatenate([trajectory.advantages for trajectory in trajectories], dtype=np.float64)
    mean, deviation = float(every.mean()), float(every.std())
    for trajectory in trajectories:
        trajectory.advantages = (trajectory.advantages - mean) / (deviation + 1e-6)


def _aligned(trajectories: list[_Trajectory], field: SampleField) -> dict[Sample, Floats]:
    aligned = {}
    for trajectory in trajectories:
        ends = np.cumsum([sample.response_length for sample in trajectory.branches])
        for sample, piece in zip(trajectory.branches, np.split(getattr(trajectory, field), ends[:-1]), strict=True):
            aligned[sample] = np.zeros_like(sample.rollout_log_probs)
            aligned[sample][sample.loss_mask] = piece
    return aligned
