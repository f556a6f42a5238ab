"""Adam for small networks."""

from collections.abc import Iterable

import torch
from torch import Tensor, nn

from gsp_agents.config import LearnerConfig

LrShare = float | Tensor
"""A multiplier of the learning rate. It is a tensor inside a CUDA graph."""


class Descent(nn.Module):
    """torch's fused Adam without `torch.optim.Optimizer`, whose overhead exceeds a small network's update.

    Its state is in buffers, so the owner's `state_dict` holds it. The parameters must be on their device already.
    """

    def __init__(self, parameters: Iterable[nn.Parameter], lr: float, config: LearnerConfig) -> None:
        super().__init__()
        self._params = list(parameters)
        self._weights = [parameter.detach() for parameter in self._params]
        self._lr, self._config = lr, config
        sizes = [weight.numel() for weight in self._weights]
        # Checkpoints store the optimizer state as `moments`, `steps` and `_counts`, so these names are fixed.
        self.moments = nn.Buffer(self._weights[0].new_zeros(2, sum(sizes)))
        self.steps = nn.Buffer(self._weights[0].new_zeros(len(sizes)))
        self._flat_grad = self._weights[0].new_zeros(sum(sizes))
        self._exp_avgs, self._exp_avg_sqs, self.gradients = (
            [part.view_as(weight) for part, weight in zip(row.split(sizes), self._weights, strict=True)]
            for row in (*self.moments, self._flat_grad)
        )
        self._state_steps = list(self.steps)
        self._counts = self.steps

    def minimise(self, loss: Tensor, lr_share: LrShare = 1.0) -> None:
        """Take one step on `loss`. Gradients are computed only for these parameters."""
        torch.cat([grad.reshape(-1) for grad in torch.autograd.grad(loss, self._params)], out=self._flat_grad)
        self.step(lr_share)

    def step(self, lr_share: LrShare) -> None:
        """Take one step with the values in `gradients`, which may be clipped in place."""
        if limit := self._config.max_grad_norm:
            squared_norm = self._flat_grad.dot(self._flat_grad)
            # Always scale on a GPU: reading the norm would synchronise, and a CUDA graph cannot branch on it.
            if isinstance(lr_share, Tensor) or squared_norm.is_cuda or float(squared_norm) > limit**2:
                self._flat_grad.mul_((limit / (squared_norm.sqrt_() + 1e-6)).clamp_(max=1))
        self._counts.add_(1)
        torch._fused_adam_(
            self._weights,
            self.gradients,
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
