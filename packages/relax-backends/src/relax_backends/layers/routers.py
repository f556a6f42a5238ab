"""Routers, which let the forward pass record or replace the experts that they choose."""

from typing import Any

from torch import Tensor

from relax_backends.layers.forward_pass import current_pass
from relax_backends.layers.part import Part


class Router(Part):
    """For a module that returns its logits, the chosen experts' weights, and those experts."""

    def forward(self, *inputs: Any) -> tuple[Tensor, Tensor, Tensor]:
        logits, weights, chosen = super().forward(*inputs)
        used = current_pass().route(self.index, chosen)
        return logits, weights if used is chosen else self.weigh(logits, used).to(weights.dtype), used

    def weigh(self, logits: Tensor, chosen: Tensor) -> Tensor:
        """The weights that the module would give these experts if it had chosen them."""
        if getattr(self, "norm_topk_prob", True):
            return logits.float().gather(1, chosen).softmax(-1)
        return logits.float().softmax(-1).gather(1, chosen)


class SigmoidRouter(Router):
    epsilon = 1e-20
    norm_topk_prob: bool
    routed_scaling_factor: float

    def weigh(self, logits: Tensor, chosen: Tensor) -> Tensor:
        weights = logits.gather(1, chosen).sigmoid()
        if self.norm_topk_prob:
            weights = weights / (weights.sum(-1, keepdim=True) + self.epsilon)
        return weights * self.routed_scaling_factor
