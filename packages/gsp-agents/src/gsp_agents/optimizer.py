"""Adam for small networks."""

from collections.abc import Iterable

import torch
from torch import Tensor, nn

from gsp_agents.config import LearnerConfig

LrShare = float | Tensor
"""A multiplier of the learning rate. It is a tensor inside a compiled update."""


class Descent(nn.Module):
    """torch's fused Adam without `torch.optim.Optimizer`, whose overhead exceeds a small network's update.

    Its state is in buffers, so the owner's `state_dict` holds it. The parameters must be on their device already.
    """

    def __init__(self, parameters: Iterable[nn.Parameter], lr: float, config: LearnerConfig) -> None:
        super().__init__()
        self._params: list[Tensor] = list(parameters)
        self._lr, self._config = lr, config
        sizes = [weight.numel() for weight in self._params]
        # Checkpoints store the optimizer state as `moments`, `steps` and `_counts`, so these names are fixed.
        self.moments = nn.Buffer(self._params[0].new_zeros(2, sum(sizes)))
        self.steps = nn.Buffer(self._params[0].new_zeros(len(sizes)))
        self._exp_avgs, self._exp_avg_sqs = (
            [part.view_as(weight) for part, weight in zip(row.split(sizes), self._params, strict=True)]
            for row in self.moments
        )
        self._state_steps = list(self.steps)
        self._counts = self.steps

    def minimise(self, loss: Tensor, lr_share: LrShare = 1.0) -> None:
        """Take one step on `loss`. Gradients are computed only for these parameters."""
        self._apply_gradients([each.contiguous() for each in torch.autograd.grad(loss, self._params)], lr_share)

    @torch.no_grad()
    def _apply_gradients(self, gradients: list[Tensor], lr_share: LrShare) -> None:
        if limit := self._config.max_grad_norm:
            norm = torch.linalg.vector_norm(torch.stack(torch._foreach_norm(gradients)))
            gradients = list(torch._foreach_mul(gradients, (limit / (norm + 1e-6)).clamp(max=1)))
        self._counts.add_(1)
        torch._fused_adam_(
            self._params,
            gradients,
            self._exp_avgs,
            self._exp_avg_sqs,
            [],
            self._state_steps,
            lr=self._lr * lr_share,
            beta1=0.9,
            beta2=0.999,
            weight_decay=self._config.weight_decay,
            eps=1e-8,
            amsgrad=False,
            maximize=False,
        )
