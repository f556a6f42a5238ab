"""Embeddings that add their gradient in place."""

from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from relax_backends.layers.part import Part, apply
from relax_backends.model.linear import grad_buffer


class Embedding(Part):
    weight: Tensor
    padding_idx: int | None

    def forward(self, tokens: Tensor) -> Tensor:
        # On a GPU, `index_add_` sums in no fixed order.
        trains = torch.is_grad_enabled() and self.weight.requires_grad
        if not (trains and self.weight.is_cpu) or grad_buffer(self.weight) is None:
            return functional.embedding(tokens, self.weight, self.padding_idx)
        return apply(_EmbeddingFunction, tokens, self.weight, self.padding_idx)


class ScaledEmbedding(Embedding):
    embed_scale: Tensor

    def forward(self, tokens: Tensor) -> Tensor:
        return super().forward(tokens) * self.embed_scale.to(self.weight.dtype)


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
