"""Parts of a fast-path model that give the same values and keep a third less for the backward pass."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from relax_backends.model.gradients import gradient_sum
from relax_backends.model.linear import FastLinear, project, weight_gradient


def use_lean_layers(language_model: nn.Module, activation: str) -> None:
    for module in language_model.modules():
        down = getattr(module, "down_proj", None)
        if type(module) is nn.Embedding:
            module.__class__ = _LeanEmbedding
        elif type(module).__name__.endswith("RMSNorm"):
            module.__class__ = _LeanNorm
        elif activation == "silu" and type(down) is FastLinear and down.bias is None:
            module.__class__ = _LeanFeedForward


class _LeanEmbedding(nn.Embedding):
    def forward(self, input: Tensor) -> Tensor:
        if not (torch.is_grad_enabled() and self.weight.requires_grad) or gradient_sum(self.weight) is None:
            return super().forward(input)
        apply: Any = _Lookup.apply
        rows: Tensor = apply(input, self.weight, self.padding_idx)
        return rows


class _Lookup(torch.autograd.Function):
    """Its gradient touches only the rows that were read."""

    @staticmethod
    def forward(ctx: Any, tokens: Tensor, weight: Tensor, padding: int | None) -> Tensor:
        ctx.tokens, ctx.weight, ctx.padding = tokens.flatten(), weight, padding
        return functional.embedding(tokens, weight)

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> tuple[None, ...]:
        by_row, total = gradients[0].flatten(0, -2), gradient_sum(ctx.weight)
        if ctx.padding is not None:
            by_row = by_row * (ctx.tokens != ctx.padding)[:, None]
        assert total is not None
        total.index_add_(0, ctx.tokens, by_row)
        return None, None, None


class _LeanNorm(nn.Module):
    weight: Tensor
    variance_epsilon: float

    def forward(self, hidden: Tensor) -> Tensor:
        if not torch.is_grad_enabled():
            return _normed(hidden, self.weight, self.variance_epsilon)[0]
        apply: Any = _Norm.apply
        normed: Tensor = apply(hidden, self.weight, self.variance_epsilon)
        return normed


def _normed(hidden: Tensor, weight: Tensor, epsilon: float) -> tuple[Tensor, Tensor]:
    """The result and each row's scale, rounded at the same points as in transformers."""
    wide = hidden.float()
    scale = wide.square().mean(-1, keepdim=True).add_(epsilon).rsqrt_()
    return (wide * scale).to(hidden.dtype).mul_(weight), scale


class _Norm(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, hidden: Tensor, weight: Tensor, epsilon: float) -> Tensor:
        normed, scale = _normed(hidden, weight, epsilon)
        ctx.save_for_backward(hidden, weight, scale)
        return normed

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor | None, ...]:
        hidden, weight, scale = ctx.saved_tensors
        unit = hidden * scale
        products = gradients[0] * unit
        by_weight = products.flatten(0, -2).sum(0) if ctx.needs_input_grad[1] else None
        # Not `products @ weight`, whose rounding in MKL depends on the weight's address.
        along = products.mul_(weight).mean(-1, keepdim=True).neg_()
        return unit.mul_(along).addcmul_(gradients[0], weight).mul_(scale), by_weight, None


class _LeanFeedForward(nn.Module):
    gate_proj: nn.Module
    up_proj: nn.Module
    down_proj: nn.Linear

    def forward(self, hidden: Tensor) -> Tensor:
        gate, up = self.gate_proj(hidden), self.up_proj(hidden)
        if not torch.is_grad_enabled():
            return project(functional.silu(gate, inplace=True).mul_(up), self.down_proj.weight)
        apply: Any = _GatedProjection.apply
        output: Tensor = apply(gate, up, self.down_proj.weight)
        return output


class _GatedProjection(torch.autograd.Function):
    """`(silu(gate) * up) @ weight.T`, which keeps `gate` and `up` alone."""

    @staticmethod
    def forward(ctx: Any, gate: Tensor, up: Tensor, weight: Tensor) -> Tensor:
        ctx.save_for_backward(gate, up)
        ctx.weight = weight
        return project(functional.silu(gate).mul_(up), weight)

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor | None, ...]:
        gate, up = ctx.saved_tensors
        opened = functional.silu(gate)
        by_weight = weight_gradient(ctx.weight, gradients[0], opened * up) if ctx.needs_input_grad[2] else None
        by_product = project(gradients[0], ctx.weight.T)
        by_up = opened.mul_(by_product)
        return torch.ops.aten.silu_backward(by_product.mul_(up), gate), by_up, by_weight
