"""Running means and variances, which spare a task from scaling its own rewards and observations."""

import torch
from torch import Tensor, nn

from gsp_agents.environment import Array

_FARTHEST_INPUT = 10.0


class RunningMoments(nn.Module):
    """Over all batches so far, until a new one's share has fallen to `slowest`."""

    def __init__(self, *shape: int, slowest: float = 0.0) -> None:
        super().__init__()
        self._slowest = slowest
        self.moments = nn.Buffer(torch.stack([torch.zeros(shape), torch.ones(shape)]))
        self.count = nn.Buffer(torch.tensor(0))

    def add(self, batch: Array | Tensor) -> None:
        rate, (mean, variance) = max(1 / int(self.count.add_(1)), self._slowest), self.moments
        own_variance, own_mean = torch.var_mean(torch.as_tensor(batch, device=mean.device), dim=0, correction=0)
        variance.lerp_(own_variance + (1 - rate) * (own_mean - mean) ** 2, rate)
        mean.lerp_(own_mean, rate)


class ReturnScale(RunningMoments):
    """The critic predicts returns in deviations from their mean. That moves as the policy improves."""

    def __init__(self) -> None:
        super().__init__(slowest=0.02)

    @property
    def mean_and_deviation(self) -> tuple[float, float]:
        mean, variance = self.moments.tolist()
        return mean, max(variance**0.5, 1e-4)


class InputScale(RunningMoments):
    """Standardises inputs, except for the first `kinds`, which choose among networks."""

    def __init__(self, inputs: int, kinds: int) -> None:
        super().__init__(inputs - kinds)
        self._kinds = kinds

    def add(self, batch: Array | Tensor) -> None:
        super().add(batch[:, self._kinds :])

    def forward(self, inputs: Tensor) -> Tensor:
        mean, variance = self.moments
        scaled = ((inputs[..., self._kinds :] - mean) / (variance + 1e-8).sqrt()).clamp(
            -_FARTHEST_INPUT, _FARTHEST_INPUT
        )
        return torch.cat([inputs[..., : self._kinds], scaled], dim=-1) if self._kinds else scaled
