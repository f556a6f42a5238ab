"""torch's composite operations, in terms of those that have kernels. NotImplemented leaves a case to torch."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

_NONE, _MEAN = 0, 1  # A loss's `reduction`.


def _reduced(losses: Tensor, reduction: int) -> Tensor:
    return losses if reduction == _NONE else losses.mean() if reduction == _MEAN else losses.sum()


def _spread(grad: Tensor, like: Tensor, reduction: int) -> Tensor:
    return grad / like.numel() if reduction == _MEAN else grad


def _huber_loss(self: Tensor, target: Tensor, reduction: int, delta: float) -> Tensor:
    error = self - target
    slope = error.clamp(-delta, delta)
    return _reduced(slope * (error - slope / 2), reduction)


def _mean(self: Tensor, dim: Sequence[int] | None = None, keepdim: bool = False) -> Tensor:
    total = self.sum(dim, keepdim)
    return total * (total.numel() / self.numel())


def _cat(tensors: Sequence[Tensor], dim: int) -> Tensor:
    shape, sizes = list(tensors[0].shape), [tensor.shape[dim] for tensor in tensors]
    shape[dim] = sum(sizes)
    dtype = next((each for each in (torch.float32, torch.int64) if any(t.dtype == each for t in tensors)), torch.bool)
    joined = tensors[0].new_empty(shape, dtype=dtype)
    for part, tensor in zip(joined.split(sizes, dim), tensors, strict=True):
        part.copy_(tensor)
    return joined


def _positions(self: Tensor, dim: int) -> Tensor:
    """Each entry's index along `dim`."""
    return torch.tensor(range(self.shape[dim])).view(-1, *[1] * (self.ndim - 1 - dim % self.ndim))


def _argmax(self: Tensor, dim: int, keepdim: bool) -> Tensor:
    is_less = self < self.amax(dim, keepdim=True)
    return torch.where(is_less, self.shape[dim], _positions(self, dim)).amin(dim, keepdim)


def _gather(self: Tensor, dim: int, index: Tensor) -> Any:
    if index.shape[dim] != 1 or index.numel() * self.shape[dim] != self.numel():
        return NotImplemented
    return torch.where(_positions(self, dim) == index, self, 0).sum(dim, keepdim=True)


def _scatter_add(self: Tensor, dim: int, index: Tensor, src: Tensor) -> Any:
    if index.shape[dim] != 1 or index.numel() * self.shape[dim] != self.numel():
        return NotImplemented
    return torch.where(_positions(self, dim) == index, src, 0) + self


def _log_softmax(self: Tensor, dim: int) -> Tensor:
    shifted = self - self.amax(dim, keepdim=True)
    return shifted - shifted.exp().sum(dim, keepdim=True).log()


def _slice_backward(
    grad_output: Tensor, input_sizes: Sequence[int], dim: int, start: int, end: int, step: int
) -> Tensor:
    grad = grad_output.new_zeros(input_sizes)
    torch.ops.aten.slice(grad, dim, start, end, step).copy_(grad_output)
    return grad


def _select_backward(grad_output: Tensor, input_sizes: Sequence[int], dim: int, index: int) -> Tensor:
    grad = grad_output.new_zeros(input_sizes)
    grad.select(dim, index).copy_(grad_output)
    return grad


def _pow(self: Tensor, exponent: Any) -> Any:
    is_whole = isinstance(self, Tensor) and not isinstance(exponent, Tensor) and exponent in (1, 2)
    return self * (self if exponent == 2 else 1) if is_whole else NotImplemented


def _foreach_lerp(self: Sequence[Tensor], tensors1: Sequence[Tensor], weight: float) -> None:
    for start, end in zip(self, tensors1, strict=True):
        start.lerp_(end, weight)


def _norm(self: Tensor, ord: float, dim: Sequence[int] | None = None, keepdim: bool = False) -> Any:
    return (self * self).sum(dim, keepdim).sqrt() if ord == 2 else NotImplemented


def _on_booleans(logical: Callable[..., Tensor]) -> Callable[..., Any]:
    return lambda self, other=None: (
        logical(self, *[other][: other is not None]) if self.dtype == torch.bool else NotImplemented
    )


DECOMPOSITIONS: dict[str, Callable[..., Any]] = {
    "mean": _mean,
    "pow": _pow,
    "cat": _cat,
    "stack": lambda tensors, dim: torch.cat([tensor.unsqueeze(dim) for tensor in tensors], dim),
    "argmax": _argmax,
    "gather": _gather,
    "scatter_add": _scatter_add,
    "slice_backward": _slice_backward,
    "select_backward": _select_backward,
    "remainder": lambda self, other: (
        self - other * (self / other).floor() if self.is_floating_point() else NotImplemented
    ),
    "bitwise_and": _on_booleans(torch.logical_and),
    "bitwise_or": _on_booleans(torch.logical_or),
    "bitwise_not": _on_booleans(torch.logical_not),
    "_log_softmax": _log_softmax,
    "_log_softmax_backward_data": lambda grad_output, output, dim: (
        grad_output - output.exp() * grad_output.sum(dim, keepdim=True)
    ),
    "mse_loss": lambda self, target, reduction: _reduced((self - target) ** 2, reduction),
    "mse_loss_backward": lambda grad_output, self, target, reduction: (
        (self - target) * (2 * _spread(grad_output, self, reduction))
    ),
    "huber_loss": _huber_loss,
    "huber_loss_backward": lambda grad_output, self, target, reduction, delta: (
        (self - target).clamp(-delta, delta) * _spread(grad_output, self, reduction)
    ),
    "linalg_vector_norm": _norm,
    "_foreach_norm": lambda self, ord: [torch.linalg.vector_norm(tensor, ord) for tensor in self],
    "_foreach_mul": lambda self, other: NotImplemented if other is None else [tensor * other for tensor in self],
    "_foreach_lerp_": _foreach_lerp,
}
"""Parameters are named as in torch's schemas."""


def adam_constants(step: Tensor, lr: Any, beta1: float, beta2: float, weight_decay: float, eps: float) -> list[Any]:
    """Those of the formula `adam`."""
    first, second = (-(step * math.log(beta)).expm1() for beta in (beta1, beta2))
    return [weight_decay, 1 - beta1, 1 - beta2, lr / first, 1 / second.sqrt(), eps]
