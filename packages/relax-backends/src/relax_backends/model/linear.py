"""Linear layers with oneDNN matmuls on the CPU, and with fused gradient accumulation.

torch's default, MKL, is about half as fast on AMD processors. Autograd would allocate each micro-batch's weight
gradient and then add it, which for a few hundred tokens costs nearly as much as the matmul that computed it.
"""

import os
from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

_HAS_ONEDNN = torch.backends.mkldnn.is_available() and torch.backends.cpu.get_cpu_capability().startswith("AVX")
_BLOCK_ROWS = 2048
_PACKED_ROWS = 32


def accumulate_in_place(weights: Iterable[Tensor]) -> None:
    """Make backward passes add straight into `grad`. Autograd then sees no gradient, so hooks would not run."""
    for weight in weights:
        vars(weight)["accumulates_in_place"] = True


def grad_buffer(weight: Tensor) -> Tensor | None:
    """The tensor to add to, or None if the gradient must be returned to autograd."""
    if not vars(weight).get("accumulates_in_place"):
        return None
    if weight.grad is None:
        weight.grad = torch.zeros_like(weight)
    return weight.grad


def fast_linear(inputs: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """`functional.linear`, for use where no gradient is needed."""
    if _suits_onednn(weight) and weight.numel():
        result: Tensor = torch.ops.mkldnn._linear_pointwise(inputs, weight, bias, "none", [], "")
        return result
    return functional.linear(inputs, weight, bias)


def add_matmul(total: Tensor, grad_output: Tensor, inputs: Tensor) -> None:
    """`total += grad_output.T @ inputs`, where `total` may be of a wider type."""
    if _suits_onednn(inputs):
        # oneDNN cannot add in place, so it multiplies in blocks that are small enough to stay in the CPU cache.
        for part, columns in zip(total.split(_BLOCK_ROWS), grad_output.split(_BLOCK_ROWS, dim=1), strict=True):
            # Transpose as a batch of one, since torch transposes a plain matrix on a single thread.
            part.add_(fast_linear(columns.T[None].contiguous()[0], inputs.T))
    elif total.dtype is inputs.dtype:
        total.addmm_(grad_output.T, inputs)
    else:
        total.add_(grad_output.T @ inputs)


def weight_gradient(weight: Tensor, grad_output: Tensor, inputs: Tensor) -> Tensor | None:
    """The weight gradient of `inputs @ weight.T`, or None if it has been accumulated in place."""
    grad_output, inputs = grad_output.flatten(0, -2), inputs.flatten(0, -2)
    if (total := grad_buffer(weight)) is None:
        return fast_linear(grad_output.T, inputs.T)
    add_matmul(total, grad_output, inputs)
    return None


def _suits_onednn(weight: Tensor) -> bool:
    return _HAS_ONEDNN and weight.is_cpu and weight.dtype is torch.float32


class _LinearFunction(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, inputs: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        ctx.save_for_backward(inputs if ctx.needs_input_grad[1] else None)
        ctx.weight = weight  # With save_for_backward, gradient checkpointing would return a copy.
        return fast_linear(inputs, weight, bias)

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor | None, ...]:
        (inputs,), weight = ctx.saved_tensors, ctx.weight
        wants_inputs, wants_weight, wants_bias = ctx.needs_input_grad
        return (
            fast_linear(gradients[0], weight.T) if wants_inputs else None,
            weight_gradient(weight, gradients[0], inputs) if wants_weight else None,
            gradients[0].flatten(0, -2).sum(0) if wants_bias else None,
        )


class FastLinear(nn.Linear):
    packed: Tensor | None = None
    """The weight in oneDNN's own layout, for the engine. Otherwise oneDNN would convert it in every call."""

    def forward(self, input: Tensor) -> Tensor:
        if self.packed is not None and torch.is_inference_mode_enabled():
            result: Tensor = torch.ops.mkldnn._linear_pointwise.default(input, self.packed, self.bias, "none", [], "")
            return result
        if not _suits_onednn(self.weight):
            return super().forward(input)
        apply: Callable[..., Tensor] = _LinearFunction.apply if torch.is_grad_enabled() else fast_linear
        return apply(input, self.weight, self.bias)


def pack_weights(modules: Iterable[nn.Module], *, packed: bool) -> None:
    for layer in (layer for module in modules for layer in module.modules()):
        if type(layer) is FastLinear and _suits_onednn(layer.weight):
            layer.packed = (
                torch.ops.mkldnn._reorder_linear_weight(layer.weight.detach(), _PACKED_ROWS) if packed else None
            )


def limit_kernel_cache(count: int) -> None:
    """Limit oneDNN's kernel cache, which costs a few milliseconds for each new shape. Call before any matmul.

    oneDNN, and torch above it, would each keep kernels for the last 1,024 shapes, which take half a GiB and fragment
    the heap by as much again, over hundreds of steps. One pass needs about a dozen.
    """
    for capacity in ("ONEDNN_PRIMITIVE_CACHE_CAPACITY", "LRU_CACHE_CAPACITY"):
        os.environ.setdefault(capacity, str(count))


def use_fast_linear(model: nn.Module) -> None:
    for module in model.modules():
        if type(module) is nn.Linear:
            module.__class__ = FastLinear
