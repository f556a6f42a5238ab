"""The Advantages role: from a group's rewards to an advantage on each trained token."""

import numpy as np
import torch

from relax_core.algorithms.config import AlgorithmConfig
from relax_core.algorithms.dapo import overlong_penalty
from relax_core.algorithms.kl import estimate_kl
from relax_core.algorithms.registry import get_algorithm
from relax_core.errors import RunError
from relax_core.metrics import Metrics
from relax_core.sample import Floats, Group, Sample
from relax_core.seams.bus import SampleBus, SampleField


class Advantages:
    def __init__(self, config: AlgorithmConfig, *, bus: SampleBus, max_response_len: int) -> None:
        self._config = config
        self._algorithm = get_algorithm(config.advantage_estimator, config.plugins)
        self._bus = bus
        self._max_response_len = max_response_len

    async def process(self, step: int) -> Metrics:
        fields: list[SampleField] = ["ref_log_probs"] if self._config.kl_coef else []
        while groups := await self._bus.get(step, "advantages", fields):
            for group in groups:
                await self._bus.write(step, group.id, "advantages", self._advantages(group))
        return {}

    def _advantages(self, group: Group) -> list[Floats]:
        trajectories: dict[int, list[Sample]] = {}
        for sample in group.samples:
            if sample.trainable:
                trajectories.setdefault(sample.trajectory_id, []).append(sample)
        values = {}
        if trajectories:
            rewards = [self._shaped_reward(own) for own in trajectories.values()]
            values = dict(zip(trajectories, self._estimate(rewards), strict=True))
        return [
            (sample.loss_mask * values.get(sample.trajectory_id, 0)).astype(np.float32) for sample in group.samples
        ]

    def _estimate(self, rewards: list[float]) -> list[float]:
        advantages = self._algorithm.advantage(torch.tensor(rewards, dtype=torch.float64), self._config)
        if advantages.shape != (len(rewards),) or not advantages.isfinite().all():
            raise RunError(
                f"'{self._config.advantage_estimator}' turned the rewards {rewards} into {advantages.tolist()}. "
                "Its advantage function must return one finite number for each."
            )
        return advantages.tolist()

    def _shaped_reward(self, branches: list[Sample]) -> float:
        reward = branches[0].reward
        assert reward is not None
        length = sum(sample.response_length for sample in branches)
        reward -= overlong_penalty(length, self._max_response_len, self._config)
        if self._config.kl_coef:
            for sample in branches:
                policy, reference = torch.tensor(sample.rollout_log_probs), torch.tensor(sample.ref_log_probs)
                reward -= self._config.kl_coef * float(estimate_kl(policy, reference, self._config.kl_loss_type).sum())
        return reward
