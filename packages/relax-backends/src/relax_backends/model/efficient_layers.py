"""Drop-in embedding, RMSNorm and SwiGLU layers that give the same values and save a third fewer activations."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from relax_backends.model.linear import FastLinear, fast_linear, grad_buffer, weight_gradient


def use_efficient_layers(language_model: nn.Module, activation: str) -> None:
    for module in language_model.modules():
        down = getattr(module, "down_proj", None)
        if type(module) is nn.Embedding:
            module.__class__ = _Embedding
        elif type(module).__name__.endswith("RMSNorm"):
            module.__class__ = _RMSNorm
        elif activation == "silu" and type(down) is FastLinear and down.bias is None:
            module.__class__ = _SwiGLU


class _Embedding(nn.Embedding):
    def forward(self, input: Tensor) -> Tensor:
        if not (torch.is_grad_enabled() and self.weight.requires_grad) or grad_buffer(self.weight) is None:
            return super().forward(input)
        apply: Callable[..., Tensor] = _EmbeddingFunction.apply
        return apply(input, self.weight, self.padding_idx)


class _EmbeddingFunction(torch.autograd.Function):
    """An embedding lookup whose backward pass adds only to the rows that were read."""

    @staticmethod
    def forward(ctx: Any, tokens: Tensor, weight: Tensor, padding: int | None) -> Tensor:
        ctx.tokens, ctx.weight, ctx.padding = tokens.flatten(), weight, padding
        return functional.embedding(tokens, weight)

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> tuple[None, ...]:
        grad_rows, buffer = gradients[0].flatten(0, -2), grad_buffer(ctx.weight)
        if ctx.padding is not None:
            grad_rows = grad_rows * (ctx.tokens != ctx.padding)[:, None]
        assert buffer is not None
        buffer.index_add_(0, ctx.tokens, grad_rows)
        return None, None, None


class _RMSNorm(nn.Module):
    weight: Tensor
    variance_epsilon: float

    def forward(self, hidden: Tensor) -> Tensor:
        if not torch.is_grad_enabled():
            return _rms_norm(hidden, self.weight, self.variance_epsilon)[0]
        apply: Callable[..., Tensor] = _RMSNormFunction.apply
        return apply(hidden, self.weight, self.variance_epsilon)


def _rms_norm(hidden: Tensor, weight: Tensor, epsilon: float) -> tuple[Tensor, Tensor]:
    """The result and each row's scale, rounded at the same points as in transformers."""
    wide = hidden.float()
    scale = wide.square().mean(-1, keepdim=True).add_(epsilon).rsqrt_()
    return (wide * scale).to(hidden.dtype).mul_(weight), scale


class _RMSNormFunction(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, hidden: Tensor, weight: Tensor, epsilon: float) -> Tensor:
        normed, scale = _rms_norm(hidden, weight, epsilon)
        ctx.save_for_backward(hidden, weight, scale)
        return normed

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor | None, ...]:
        hidden, weight, scale = ctx.saved_tensors
        normalized = hidden * scale
        weighted = gradients[0] * normalized
        grad_weight = weighted.flatten(0, -2).sum(0) if ctx.needs_input_grad[1] else None
        # A matmul with `weight` would not be reproducible: its rounding in MKL depends on the weight's address.
        correction = weighted.mul_(weight).mean(-1, keepdim=True).neg_()
        return normalized.mul_(correction).addcmul_(gradients[0], weight).mul_(scale), grad_weight, None


class _SwiGLU(nn.Module):
    gate_proj: nn.Module
    up_proj: nn.Module
    down_proj: nn.Linear

    def forward(self, hidden: Tensor) -> Tensor:
        gate, up = self.gate_proj(hidden), self.up_proj(hidden)
        if not torch.is_grad_enabled():
            return fast_linear(functional.silu(gate, inplace=True).mul_(up), self.down_proj.weight)
        apply: Callable[..., Tensor] = _SwiGLUFunction.apply
        return apply(gate, up, self.down_proj.weight)


class _SwiGLUFunction(torch.autograd.Function):
    """`(silu(gate) * up) @ weight.T`, which saves only `gate` and `up` for the backward pass."""

    @staticmethod
    def forward(ctx: Any, gate: Tensor, up: Tensor, weight: Tensor) -> Tensor:
        ctx.save_for_backward(gate, up)
        ctx.weight = weight
        return fast_linear(functional.silu(gate).mul_(up), weight)

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor | None, ...]:
        gate, up = ctx.saved_tensors
        activated = functional.silu(gate)
        grad_weight = weight_gradient(ctx.weight, gradients[0], activated * up) if ctx.needs_input_grad[2] else None
        grad_hidden = fast_linear(gradients[0], ctx.weight.T)
        grad_up = activated.mul_(grad_hidden)
        return torch.ops.aten.silu_backward(grad_hidden.mul_(up), gate), grad_up, grad_weight
