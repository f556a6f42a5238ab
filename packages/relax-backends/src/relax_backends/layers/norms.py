"""RMSNorm."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from relax_backends.kernels.reference import Kernels
from relax_backends.kernels.shapes import Shape
from relax_backends.layers.part import Part, Saved, apply


class RMSNorm(Part):
    """It reads `variance_epsilon` or `eps`, and `weight` if there is one."""

    is_zero_centered = False

    def prepare(self, config: Any, earlier: Sequence[Part]) -> Sequence[Shape]:
        self.epsilon: float = getattr(self, "eps" if hasattr(self, "eps") else "variance_epsilon")
        return ()

    def saved(self, has_adapters: bool) -> Saved:
        return Saved(len(getattr(self, "weight", ())), 1)

    def forward(self, hidden: Tensor) -> Tensor:
        return rms_norm(self.kernels, hidden, getattr(self, "weight", None), self.epsilon, self.is_zero_centered)


class ZeroCenteredRMSNorm(RMSNorm):
    """It multiplies by one plus its weight."""

    is_zero_centered = True


def rms_norm(
    kernels: Kernels, hidden: Tensor, weight: Tensor | None, epsilon: float, is_zero_centered: bool = False
) -> Tensor:
    if weight is None:
        weight = hidden.new_ones(hidden.shape[-1])
    elif is_zero_centered and weight.dtype is torch.float32:
        weight, is_zero_centered = weight + 1, False
    if not (torch.is_grad_enabled() or is_zero_centered):
        return kernels.norm(hidden.contiguous(), weight, epsilon)[0]
    return apply(_RMSNormFunction, kernels, hidden.contiguous(), weight, epsilon, is_zero_centered)


class _RMSNormFunction(torch.autograd.Function):
    """In 16 bits, adding 1 to a zero-centered weight would round most of it away, so the 1 is a term of its own."""

    @staticmethod
    def forward(
        ctx: Any, kernels: Kernels, hidden: Tensor, weight: Tensor, epsilon: float, is_zero_centered: bool
    ) -> Tensor:
        normed, scale = kernels.norm(hidden, torch.ones_like(weight) if is_zero_centered else weight, epsilon)
        ctx.kernels, ctx.is_zero_centered = kernels, is_zero_centered
        ctx.save_for_backward(hidden, weight, scale)
        return normed.addcmul_(normed, weight) if is_zero_centered else normed

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor | None, ...]:
        grad, (hidden, weight, scale) = gradients[0].contiguous(), ctx.saved_tensors
        # A gradient needs no more precision than the sum has.
        grad_hidden, grad_weight = ctx.kernels.norm_backward(
            grad, hidden, weight + 1 if ctx.is_zero_centered else weight, scale
        )
        return None, grad_hidden, grad_weight, None, None
