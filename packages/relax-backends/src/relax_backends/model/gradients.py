"""Weight gradients added straight into their sums.

Autograd would give each micro-batch's gradient a tensor of its own and then add that, which for a few hundred tokens
costs nearly as much as the product that made it.
"""

from collections.abc import Iterable

import torch
from torch import Tensor


def sum_in_place(weights: Iterable[Tensor]) -> None:
    """Autograd then sees no gradient for these weights, so they can have no hooks."""
    for weight in weights:
        vars(weight)["sums_in_place"] = True


def gradient_sum(weight: Tensor) -> Tensor | None:
    """The tensor to add to, or None if the gradient must be returned to autograd."""
    if not vars(weight).get("sums_in_place"):
        return None
    if weight.grad is None:
        weight.grad = torch.zeros_like(weight)
    return weight.grad
