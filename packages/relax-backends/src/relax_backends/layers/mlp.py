"""Gated feed-forward layers."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from relax_backends.kernels.reference import Kernels
from relax_backends.kernels.shapes import GELU_TANH, SILU, Gating, MlpShape, Shape
from relax_backends.layers.part import Part, Saved, apply
from relax_backends.model.linear import FastLinear, weight_gradient

_GATINGS = {"silu": SILU, "swish": SILU, "gelu_pytorch_tanh": GELU_TANH, "gelu_new": GELU_TANH}


def gating_of(config: Any) -> Gating | None:
    return _GATINGS.get(getattr(config, "hidden_activation", None) or getattr(config, "hidden_act", "silu"))


class GatedMlp(Part):
    """`down(activation(gate(x)) * up(x))`."""

    names = ("gate_proj", "up_proj", "down_proj")

    def prepare(self, config: Any, earlier: Sequence[Part]) -> Sequence[Shape]:
        self._hidden = config.hidden_size
        self.shape = MlpShape(inner=getattr(self, self.names[0]).out_features, gating=gating_of(config))
        return [self.shape]

    def saved(self, has_adapters: bool) -> Saved:
        return Saved(self._hidden + (4 if self.shape.gating is None else 3 if has_adapters else 2) * self.shape.inner)

    def forward(self, hidden: Tensor) -> Tensor:
        if self.shape.gating is None:
            output: Tensor = super().forward(hidden)
            return output
        gate, up, down = (getattr(self, name) for name in self.names)
        return gated_linear(self.kernels, gate(hidden), up(hidden), self.shape.gating, down)


def gated_linear(kernels: Kernels, gate: Tensor, up: Tensor, gating: Gating, down: nn.Module) -> Tensor:
    if torch.is_grad_enabled() and type(down) is FastLinear and down.bias is None:
        return apply(_SwiGLUFunction, kernels, gating, gate.contiguous(), up.contiguous(), down.weight)
    output: Tensor = down(gated(kernels, gate, up, gating))
    return output


def gated(kernels: Kernels, gate: Tensor, up: Tensor, gating: Gating) -> Tensor:
    if not torch.is_grad_enabled():
        return kernels.swiglu(gate.contiguous(), up.contiguous(), gating)
    return apply(_SwiGLUFunction, kernels, gating, gate.contiguous(), up.contiguous(), None)


class _SwiGLUFunction(torch.autograd.Function):
    """`swiglu`, times `weight.T` if there is one. It saves only `gate` and `up` for the backward pass."""

    @staticmethod
    def forward(ctx: Any, kernels: Kernels, gating: Gating, gate: Tensor, up: Tensor, weight: Tensor | None) -> Tensor:
        ctx.save_for_backward(gate, up)
        ctx.kernels, ctx.gating, ctx.weight = kernels, gating, weight
        activated = kernels.swiglu(gate, up, gating)
        return activated if weight is None else kernels.linear(activated, weight)

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor | None, ...]:
        (grad,), kernels, weight = gradients, ctx.kernels, ctx.weight
        own = grad.clone(memory_format=torch.contiguous_format) if weight is None else kernels.linear(grad, weight.T)
        grad_gate, grad_up, activated = kernels.swiglu_backward(own, *ctx.saved_tensors, ctx.gating)
        trains_weight = weight is not None and ctx.needs_input_grad[4]
        grad_weight = weight_gradient(kernels, weight, grad, activated) if trains_weight else None
        return None, None, grad_gate, grad_up, grad_weight
