"""The parts of a Hugging Face decoder layer, run with our kernels. They keep their weights and their names."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from relax_backends.kernels.reference import Kernels
from relax_backends.model.expert_adapters import expert_adapter
from relax_backends.model.linear import FastLinear, grad_buffer, weight_gradient

Attend = Callable[[int, Tensor, Tensor, Tensor], Tensor]
"""A layer's index, queries, keys and values, each [tokens, heads, head size], to an output like the queries."""


def use_fused_layers(language_model: Any, kernels: Kernels, activation: str) -> None:
    def convert(module: Any, kind: type[nn.Module]) -> None:
        if module is not None:
            module.__class__, module.kernels = kind, kernels

    if type(language_model.embed_tokens) is nn.Embedding:
        convert(language_model.embed_tokens, _Embedding)
    convert(language_model.norm, _RMSNorm)
    for layer in language_model.layers:
        attention, mlp = layer.self_attn, layer.mlp
        convert(attention, _Attention)
        attention.has_head_norms = hasattr(attention, "q_norm")
        head_norms = [attention.q_norm, attention.k_norm] if attention.has_head_norms else []
        for norm in (layer.input_layernorm, layer.post_attention_layernorm, *head_norms):
            convert(norm, _RMSNorm)
        if not hasattr(mlp, "experts"):
            convert(mlp if activation == "silu" else None, _SwiGLU)
        elif kernels.has_graphs:
            mlp.experts.forward = partial(_run_experts, kernels, mlp.experts, mlp.experts.forward)


def _apply(function: type[torch.autograd.Function], *arguments: Any) -> Tensor:
    apply: Callable[..., Tensor] = function.apply
    return apply(*arguments)


class _Embedding(nn.Embedding):
    def forward(self, input: Tensor) -> Tensor:
        if not (torch.is_grad_enabled() and self.weight.requires_grad) or grad_buffer(self.weight) is None:
            return super().forward(input)
        return _apply(_EmbeddingFunction, input, self.weight, self.padding_idx)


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
    kernels: Kernels
    weight: Tensor
    variance_epsilon: float

    def forward(self, hidden: Tensor) -> Tensor:
        if not torch.is_grad_enabled():
            return self.kernels.norm(hidden, self.weight, self.variance_epsilon)[0]
        return _apply(_RMSNormFunction, self.kernels, hidden, self.weight, self.variance_epsilon)


class _RMSNormFunction(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, kernels: Kernels, hidden: Tensor, weight: Tensor, epsilon: float) -> Tensor:
        normed, scale = kernels.norm(hidden, weight, epsilon)
        ctx.kernels = kernels
        ctx.save_for_backward(hidden, weight, scale)
        return normed

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor | None, ...]:
        return None, *ctx.kernels.norm_backward(gradients[0].contiguous(), *ctx.saved_tensors), None


class _Attention(nn.Module):
    kernels: Kernels
    layer_idx: int
    head_dim: int
    has_head_norms: bool
    q_proj: nn.Module
    k_proj: nn.Module
    v_proj: nn.Module
    o_proj: nn.Module
    q_norm: nn.Module
    k_norm: nn.Module

    def forward(
        self, hidden_states: Tensor, position_embeddings: tuple[Tensor, Tensor], attend: Attend, **_: Any
    ) -> tuple[Tensor, None]:
        """`hidden_states` is [1, tokens, hidden]."""
        shape = (hidden_states.shape[1], -1, self.head_dim)
        query, key = self.q_proj(hidden_states).view(shape), self.k_proj(hidden_states).view(shape)
        if self.has_head_norms:
            query, key = self.q_norm(query), self.k_norm(key)
        rotate = partial(_apply, _RotaryFunction, self.kernels) if torch.is_grad_enabled() else self.kernels.rotate
        query, key = rotate(query, *position_embeddings), rotate(key, *position_embeddings)
        output = attend(self.layer_idx, query, key, self.v_proj(hidden_states).view(shape))
        return self.o_proj(output.reshape(1, shape[0], -1)), None


class _RotaryFunction(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, kernels: Kernels, states: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
        ctx.kernels, ctx.angles = kernels, (cos, sin)
        return kernels.rotate(states, cos, sin)

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor | None, ...]:
        return None, ctx.kernels.rotate(gradients[0].contiguous(), *ctx.angles, inverse=True), None, None


class _SwiGLU(nn.Module):
    kernels: Kernels
    gate_proj: nn.Module
    up_proj: nn.Module
    down_proj: nn.Module

    def forward(self, hidden: Tensor) -> Tensor:
        gate, up, down = self.gate_proj(hidden), self.up_proj(hidden), self.down_proj
        if not torch.is_grad_enabled():
            output: Tensor = down(self.kernels.swiglu(gate, up))
        elif type(down) is FastLinear and down.bias is None:
            output = _apply(_SwiGLUFunction, self.kernels, gate, up, down.weight)
        else:
            output = down(_apply(_SwiGLUFunction, self.kernels, gate, up, None))
        return output


class _SwiGLUFunction(torch.autograd.Function):
    """`silu(gate) * up`, times `weight.T` if there is one. It saves only `gate` and `up` for the backward pass."""

    @staticmethod
    def forward(ctx: Any, kernels: Kernels, gate: Tensor, up: Tensor, weight: Tensor | None) -> Tensor:
        ctx.save_for_backward(gate, up)
        ctx.kernels, ctx.weight = kernels, weight
        activated = kernels.swiglu(gate, up)
        return activated if weight is None else kernels.linear(activated, weight)

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor | None, ...]:
        (grad,), kernels, weight = gradients, ctx.kernels, ctx.weight
        own = grad.clone(memory_format=torch.contiguous_format) if weight is None else kernels.linear(grad, weight.T)
        grad_gate, grad_up, activated = kernels.swiglu_backward(own, *ctx.saved_tensors)
        trains_weight = weight is not None and ctx.needs_input_grad[3]
        return None, grad_gate, grad_up, weight_gradient(kernels, weight, grad, activated) if trains_weight else None


def _run_experts(
    kernels: Kernels, experts: Any, original: Callable[..., Tensor], hidden: Tensor, chosen: Tensor, weights: Tensor
) -> Tensor:
    """In the engine, run the experts without waiting for the host. `chosen` and `weights` are [tokens, top k]."""
    if not torch.is_inference_mode_enabled():
        return original(hidden, chosen, weights)
    ascending, order = chosen.flatten().sort()
    everyone = torch.arange(len(experts.down_proj), device=hidden.device)
    ends = torch.searchsorted(ascending, everyone, right=True, out_int32=True)

    def project(name: str, rows: Tensor) -> Tensor:
        outputs = kernels.grouped_linear(rows, getattr(experts, name), ends)
        if adapter := expert_adapter(experts, name):
            down, up, scale = adapter
            outputs.add_(kernels.grouped_linear(kernels.grouped_linear(rows, down, ends), up, ends), alpha=scale)
        return outputs

    gate, up = project("gate_up_proj", hidden[order // chosen.shape[1]]).chunk(2, dim=-1)
    outputs = project("down_proj", experts.act_fn(gate) * up)
    by_token = torch.empty_like(outputs).index_copy_(0, order, outputs).unflatten(0, chosen.shape)
    mixed: Tensor = (by_token * weights[..., None]).sum(1).to(hidden.dtype)
    return mixed
