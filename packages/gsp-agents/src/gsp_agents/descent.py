"""How weights change: by Adam, or by following other weights."""

from collections.abc import Iterable

import torch
from torch import Tensor, nn

from gsp_agents.config import LearnerConfig

Share = float | Tensor
"""Of the learning rate. A tensor within a captured update."""


class Descent(nn.Module):
    """torch's fused Adam without `torch.optim.Optimizer`, whose bookkeeping outweighs a small network's update.

    Its moments are buffers, so the owner's `state_dict` holds them. The parameters must be on their device already.
    """

    def __init__(self, parameters: Iterable[nn.Parameter], lr: float, config: LearnerConfig) -> None:
        super().__init__()
        self._trained = list(parameters)
        self._weights = [parameter.detach() for parameter in self._trained]
        self._lr, self._config = lr, config
        sizes = [weight.numel() for weight in self._weights]
        self.moments = nn.Buffer(self._weights[0].new_zeros(2, sum(sizes)))
        self.steps = nn.Buffer(self._weights[0].new_zeros(len(sizes)))
        self._flat_gradient = self._weights[0].new_zeros(sum(sizes))
        self._means, self._squares, self.gradients = (
            [part.view_as(weight) for part, weight in zip(row.split(sizes), self._weights, strict=True)]
            for row in (*self.moments, self._flat_gradient)
        )
        self._steps = list(self.steps)
        self._counts = self.steps  # A module's own attributes are slow to look up.

    def minimise(self, loss: Tensor, lr_share: Share = 1.0) -> None:
        """One step on these parameters. No other gradient is computed."""
        torch._foreach_copy_(self.gradients, torch.autograd.grad(loss, self._trained))
        self.step(lr_share)

    def step(self, lr_share: Share) -> None:
        """Along what `gradients` hold, one for each parameter. They may be changed."""
        if limit := self._config.max_grad_norm:
            squared = self._flat_gradient.dot(self._flat_gradient)
            # A captured update cannot ask, and on any GPU asking would cost more than scaling by 1.
            if isinstance(lr_share, Tensor) or squared.is_cuda or float(squared) > limit**2:
                self._flat_gradient.mul_((limit / (squared.sqrt_() + 1e-6)).clamp_(max=1))
        self._counts.add_(1)
        torch._fused_adam_(
            self._weights,
            self.gradients,
            self._means,
            self._squares,
            [],
            self._steps,
            lr=self._lr * lr_share,
            beta1=0.9,
            beta2=0.999,
            weight_decay=self._config.weight_decay,
            eps=1e-8,
            amsgrad=False,
            maximize=False,
        )


class Following:
    """Moves target networks toward the ones being trained."""

    def __init__(self, *pairs: tuple[nn.Module, nn.Module]) -> None:
        self._targets = [weight.detach() for target, _ in pairs for weight in target.parameters()]
        self._sources = [weight.detach() for _, source in pairs for weight in source.parameters()]

    def move(self, share: float) -> None:
        torch._foreach_lerp_(self._targets, self._sources, share)
