"""Linear layers that multiply with the device's kernels, and that add their weight gradients in place.

Autograd would allocate each micro-batch's weight gradient and then add it, which for a few hundred tokens costs nearly
as much as the matmul that computed it.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from transformers import Conv1D

from relax_backends.hardware import on_huge_pages
from relax_backends.kernels.reference import Kernels


def accumulate_in_place(weight: Tensor, master: Tensor | None = None) -> None:
    """Make backward passes add straight into its `grad`, or its master's. Autograd and hooks then see no gradient."""
    vars(weight)["master"] = master


def grad_buffer(weight: Tensor) -> Tensor | None:
    """The tensor to add to, or None if the gradient must be returned to autograd."""
    if "master" not in vars(weight):
        return None
    owner: Tensor = weight if (master := vars(weight)["master"]) is None else master
    if owner.grad is None:
        owner.grad = on_huge_pages(torch.empty_like(owner)).zero_()
    return owner.grad


def weight_gradient(kernels: Kernels, weight: Tensor, grad_output: Tensor, inputs: Tensor) -> Tensor | None:
    """The weight gradient of `inputs @ weight.T`, or None if it has been accumulated in place."""
    grad_output, inputs = grad_output.flatten(0, -2), inputs.flatten(0, -2)
    if (total := grad_buffer(weight)) is None:
        return kernels.linear(grad_output.T, inputs.T)
    kernels.add_weight_gradient(total, grad_output, inputs)
    return None


class _LinearFunction(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, kernels: Kernels, inputs: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        ctx.save_for_backward(inputs if ctx.needs_input_grad[2] else None)
        ctx.kernels = kernels
        ctx.weight = weight  # With save_for_backward, gradient checkpointing would return a copy.
        return kernels.linear(inputs, weight, bias)

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor | None, ...]:
        (inputs,), kernels, weight = ctx.saved_tensors, ctx.kernels, ctx.weight
        _, wants_inputs, wants_weight, wants_bias = ctx.needs_input_grad
        return (
            None,
            kernels.linear(gradients[0], weight.T) if wants_inputs else None,
            weight_gradient(kernels, weight, gradients[0], inputs) if wants_weight else None,
            gradients[0].reshape(-1, len(weight)).sum(0) if wants_bias else None,
        )


class FastLinear(nn.Linear):
    kernels = Kernels()

    def forward(self, input: Tensor) -> Tensor:
        if not torch.is_grad_enabled():
            return self.kernels.linear(input, self.weight, self.bias)
        if "master" not in vars(self.weight) and not (self.weight.is_cpu and self.weight.dtype is torch.float32):
            return super().forward(input)
        apply: Callable[..., Tensor] = _LinearFunction.apply
        return apply(self.kernels, input, self.weight, self.bias)


class FastConv1D(Conv1D):
    """GPT-2's linear layer, whose weight is transposed."""

    kernels = Kernels()

    def forward(self, x: Tensor) -> Tensor:
        apply: Callable[..., Tensor] = _LinearFunction.apply
        return apply(self.kernels, x, self.weight.T, self.bias)


def use_fast_linear(model: nn.Module, kernels: Kernels) -> None:
    faster: dict[type, type] = {nn.Linear: FastLinear} | ({Conv1D: FastConv1D} if kernels.name == "cpu" else {})
    for module in model.modules():
        if type(module) in faster:
            module.__class__ = faster[type(module)]
            vars(module)["kernels"] = kernels
