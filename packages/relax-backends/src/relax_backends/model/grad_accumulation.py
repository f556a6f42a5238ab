"""Fused gradient accumulation: backward passes add directly into `weight.grad`.

Autograd would give each micro-batch's gradient a tensor of its own and then add that, which for a few hundred tokens
costs nearly as much as the matmul that computed it.
"""

from collections.abc import Iterable

import torch
from torch import Tensor


def accumulate_in_place(weights: Iterable[Tensor]) -> None:
    """Turn it on for these weights. Autograd then sees no gradient for them, so their hooks would not run."""
    for weight in weights:
        vars(weight)["accumulates_in_place"] = True


def grad_buffer(weight: Tensor) -> Tensor | None:
    """The tensor to add to, or None if the gradient must be returned to autograd."""
    if not vars(weight).get("accumulates_in_place"):
        return None
    if weight.grad is None:
        weight.grad = torch.zeros_like(weight)
    return weight.grad
