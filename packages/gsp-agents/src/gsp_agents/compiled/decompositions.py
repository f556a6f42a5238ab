"""torch's composite operations, in terms of those that have kernels. NotImplemented leaves a case to torch."""

import math
from collections.abc import Callable, Sequence
from functools import reduce
from typing import Any

import numpy as np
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


def _mean(self: Tensor, dim: list[int] | None = None, keepdim: bool = False) -> Tensor:
    total = self.sum(dim, keepdim)
    return total / (self.numel() // total.numel())


def _empty_for(parts: Sequence[Tensor], shape: Sequence[int], dtype: torch.dtype) -> Tensor:
    """With the last axis as the slowest if a part has it so, as a layer's activations do. Then no copy transposes."""
    axes = list(range(len(shape)))
    if any(part.ndim > 1 and part.shape[-1] > 1 and part.stride(-1) > 1 for part in parts):
        axes.insert(0, axes.pop())
    return torch.empty_permuted(shape, axes, dtype=dtype)


def _cat(tensors: Sequence[Tensor], dim: int) -> Tensor:
    dtype = reduce(torch.promote_types, (tensor.dtype for tensor in tensors))
    tensors = [tensor for tensor in tensors if tensor.numel()]
    shape, sizes = list(tensors[0].shape), [tensor.shape[dim] for tensor in tensors]
    shape[dim] = sum(sizes)
    joined = _empty_for(tensors, shape, dtype)
    for part, tensor in zip(joined.split(sizes, dim), tensors, strict=True):
        part.copy_(tensor)
    return joined


def _positions(self: Tensor, dim: int) -> Tensor:
    """Each entry's index along `dim`, as a float. From numpy it is a constant, which no replay computes again."""
    positions = torch.from_numpy(np.arange(self.shape[dim], dtype=np.float32))
    return positions.view(-1, *[1] * (self.ndim - 1 - dim % self.ndim))


def _is_short_axis(self: Tensor, dim: int | None) -> bool:
    """Whether a float32 can hold each position along it."""
    return dim is not None and self.ndim > 0 and self.shape[dim] < 2**24


def _argmax(self: Tensor, dim: int, keepdim: bool) -> Any:
    if not _is_short_axis(self, dim) or self.dtype != torch.float32:
        return NotImplemented
    is_best = (self == self.amax(dim, keepdim=True)) | self.isnan()
    return torch.where(is_best, _positions(self, dim), math.inf).amin(dim, keepdim).long()


def _picks_one(self: Tensor, dim: int, index: Tensor) -> bool:
    """Whether `index` has one entry for each line along `dim`. If that is out of range, it picks nothing."""
    return _is_short_axis(self, dim) and index.shape == self.narrow(dim, 0, 1).shape


def _gather(self: Tensor, dim: int, index: Tensor) -> Any:
    if not _picks_one(self, dim, index):
        return NotImplemented
    return torch.where(_positions(self, dim) == index, self, 0).sum(dim, keepdim=True)


def _scatter_add(self: Tensor, dim: int, index: Tensor, src: Tensor) -> Any:
    if not _picks_one(self, dim, index) or src.shape != index.shape:
        return NotImplemented
    return torch.where(_positions(self, dim) == index, src, 0) + self


def _log_softmax(self: Tensor, dim: int) -> Tensor:
    shifted = self - self.amax(dim, keepdim=True)
    return shifted - shifted.exp().sum(dim, keepdim=True).log()


def _slice_backward(
    grad_output: Tensor, input_sizes: Sequence[int], dim: int, start: int, end: int, step: int
) -> Tensor:
    grad = _empty_for([grad_output], input_sizes, grad_output.dtype).zero_()
    torch.ops.aten.slice(grad, dim, start, end, step).copy_(grad_output)
    return grad


def _select_backward(grad_output: Tensor, input_sizes: Sequence[int], dim: int, index: int) -> Tensor:
    grad = _empty_for([grad_output], input_sizes, grad_output.dtype).zero_()
    grad.select(dim, index).copy_(grad_output)
    return grad


def _bmm(self: Tensor, mat2: Tensor) -> Any:
    """torch repeats a frozen layer's weights for each sequence, if its inputs are not contiguous."""
    return NotImplemented if mat2.stride(0) else self.flatten(0, 1).mm(mat2[0]).unflatten(0, self.shape[:2])


def _pow(self: Tensor, exponent: Any) -> Any:
    if isinstance(exponent, Tensor) or exponent not in (1, 2) or not self.is_floating_point():
        return NotImplemented
    return self * (self if exponent == 2 else 1)


def _foreach_mul(self: Sequence[Tensor], other: Any) -> Any:
    return [tensor * other for tensor in self] if isinstance(other, Tensor) else NotImplemented


def _foreach_lerp(self: Sequence[Tensor], tensors1: Sequence[Tensor], weight: Any) -> Any:
    if not isinstance(weight, int | float):
        return NotImplemented
    for start, end in zip(self, tensors1, strict=True):
        start.lerp_(end, weight)
    return None


def _norm(self: Tensor, ord: float, dim: list[int] | None = None, keepdim: bool = False) -> Any:
    return (self * self).sum(dim, keepdim).sqrt() if ord == 2 else NotImplemented


DECOMPOSITIONS: dict[str, Callable[..., Any]] = {
    "mean": _mean,
    "pow": _pow,
    "bmm": _bmm,
    "cat": _cat,
    "stack": lambda tensors, dim: torch.cat([tensor.unsqueeze(dim) for tensor in tensors], dim),
    "argmax": _argmax,
    "gather": _gather,
    "scatter_add": _scatter_add,
    "slice_backward": _slice_backward,
    "select_backward": _select_backward,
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
    "_foreach_mul": _foreach_mul,
    "_foreach_lerp_": _foreach_lerp,
}
"""Parameters are named as in torch's schemas. All but `argmax` are used only for results of float32."""


def adam_constants(
    state_steps: Sequence[Tensor], lr: Any, beta1: float, beta2: float, weight_decay: float, eps: float
) -> list[list[Any]]:
    """Those of the formula `adam`, for each parameter."""
    steps = torch.stack(list(state_steps))
    first, second = (-(steps * (math.log(beta) if beta else -math.inf)).expm1() for beta in (beta1, beta2))
    return [
        [weight_decay, 1 - beta1, 1 - beta2, step_size, root_correction, eps]
        for step_size, root_correction in zip(lr / first, 1 / second.sqrt(), strict=True)
    ]
