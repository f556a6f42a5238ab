"""Recurrent layers: Gated DeltaNet (Yang et al., 2024), and LFM2's gated short convolution."""

from abc import abstractmethod
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from relax_backends.kernels.chains import Chains
from relax_backends.kernels.reference import Kernels
from relax_backends.kernels.shapes import SILU, ConvolutionShape, DeltaRuleShape, Shape
from relax_backends.layers.forward_pass import ForwardPass, current_pass
from relax_backends.layers.mlp import gated_linear
from relax_backends.layers.norms import rms_norm
from relax_backends.layers.part import Part, Saved, apply

_L2_EPSILON = 1e-6


class GatedDeltaNet(Part):
    """Its convolution's state has its `index`, and its matrices have the next."""

    conv1d: nn.Conv1d
    A_log: Tensor
    dt_bias: Tensor
    norm: Any
    out_proj: nn.Module
    in_proj_qkv: nn.Module
    in_proj_z: nn.Module
    in_proj_b: nn.Module
    in_proj_a: nn.Module

    def prepare(self, config: Any, earlier: Sequence[Part]) -> Sequence[Shape]:
        self._hidden, self._convolution = config.hidden_size, _shape_of(self.conv1d, has_silu=True)
        self.shape = DeltaRuleShape(
            heads=config.linear_num_value_heads,
            key_heads=config.linear_num_key_heads,
            size=config.linear_key_head_dim,
            value_size=config.linear_value_head_dim,
        )
        return [self._convolution, self.shape]

    def saved(self, has_adapters: bool) -> Saved:
        keys, values = self.shape.key_heads * self.shape.size, self.shape.heads * self.shape.value_size
        return Saved(
            self._hidden + 6 * keys + (5 + has_adapters) * values, 2 * self.shape.key_heads + 6 * self.shape.heads
        )

    def project(self, hidden: Tensor) -> Sequence[Tensor]:
        """The convolution's input, the output gate, and what the rate and the decay are made from."""
        return [layer(hidden) for layer in (self.in_proj_qkv, self.in_proj_z, self.in_proj_b, self.in_proj_a)]

    def forward(self, hidden_states: Tensor, **_: Any) -> Tensor:
        (mixed, gate, rate, decay), shape, kernels = self.project(hidden_states[0]), self.shape, self.kernels
        mixed = current_pass().convolve(
            self.index, self._convolution, mixed, self.conv1d.weight[:, 0], self.conv1d.bias
        )
        *both, value = mixed.split([shape.key_heads * shape.size] * 2 + [shape.heads * shape.value_size], dim=1)
        # The model gives queries and keys a length of 1, and RMSNorm one of sqrt(size). A rate that is `size` times
        # smaller makes up for the keys. The output is then `size` times too large, so its norm's epsilon grows too.
        query, key = (
            rms_norm(kernels, part.unflatten(1, (-1, shape.size)), None, _L2_EPSILON / shape.size) for part in both
        )
        log_decay = -self.A_log.float().exp() * functional.softplus(decay.float() + self.dt_bias)
        value = value.unflatten(1, (shape.heads, -1)).contiguous()
        output = current_pass().delta_rule(
            self.index + 1, (query, key, value, log_decay, rate.float().sigmoid() / shape.size)
        )
        output = rms_norm(kernels, output, self.norm.weight, self.norm.variance_epsilon * shape.size)
        return gated_linear(kernels, gate, output.flatten(1), SILU, self.out_proj)[None]


class ShortConvolution(Part):
    conv: nn.Conv1d
    in_proj: nn.Module
    out_proj: nn.Module

    def prepare(self, config: Any, earlier: Sequence[Part]) -> Sequence[Shape]:
        self.shape = _shape_of(self.conv, has_silu=False)
        return [self.shape]

    def saved(self, has_adapters: bool) -> Saved:
        return Saved(7 * self.shape.channels)

    def forward(self, hidden_states: Tensor, **_: Any) -> Tensor:
        input_gate, output_gate, inputs = self.in_proj(hidden_states[0]).chunk(3, dim=1)
        filtered = current_pass().convolve(
            self.index, self.shape, input_gate * inputs, self.conv.weight[:, 0], self.conv.bias
        )
        output: Tensor = self.out_proj(output_gate * filtered)[None]
        return output


def _shape_of(layer: nn.Conv1d, *, has_silu: bool) -> ConvolutionShape:
    return ConvolutionShape(
        channels=layer.in_channels, width=layer.kernel_size[0], has_bias=layer.bias is not None, has_silu=has_silu
    )


class ChainedPass(ForwardPass):
    """A pass over many tokens of each sequence, in which recurrent layers follow `_chains`."""

    _kernels: Kernels
    _chains: Chains

    def convolve(
        self, index: int, shape: ConvolutionShape, inputs: Tensor, weight: Tensor, bias: Tensor | None
    ) -> Tensor:
        taps, kept = self._chains.taps(shape.width)
        inputs = torch.cat([self._initial(index).flatten(0, 1).to(inputs.dtype), inputs])
        finals = inputs.index_select(0, kept.flatten()) if len(kept) else inputs.new_empty(0)
        self._keep(index, finals.view(len(kept), *shape.state))
        return apply(_Convolution, self._kernels, shape.has_silu, inputs, taps, weight, bias)

    def delta_rule(self, index: int, inputs: Sequence[Tensor]) -> Tensor:
        output, finals = self._kernels.delta_rule(inputs, self._initial(index), self._chains)
        self._keep(index, finals)
        return output

    @abstractmethod
    def _initial(self, index: int) -> Tensor:
        """The layer's states that the chains start from."""

    @abstractmethod
    def _keep(self, index: int, finals: Tensor) -> None:
        """Take the layer's states after `_chains.kept`."""


class _Convolution(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, kernels: Kernels, has_silu: bool, inputs: Tensor, taps: Tensor, weight: Tensor, bias: Any
    ) -> Tensor:
        ctx.kernels, ctx.has_silu = kernels, has_silu
        ctx.save_for_backward(inputs, taps, weight, bias)
        return kernels.convolve(inputs, taps, weight, bias, has_silu)

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor | None, ...]:
        grad_inputs, grad_weight, grad_bias = ctx.kernels.convolve_backward(
            gradients[0].contiguous(), *ctx.saved_tensors, ctx.has_silu
        )
        return None, None, grad_inputs, None, grad_weight, grad_bias if ctx.needs_input_grad[5] else None
