"""The rotary embedding."""

from typing import Any

import torch
from torch import Tensor

from relax_backends.kernels.reference import Kernels
from relax_backends.layers.part import apply

Angles = tuple[Tensor, Tensor]
"""Cosines and sines, each [rows, pairs of rotated channels]."""


def angles_by_layer(language_model: Any, hidden: Tensor, position_ids: Tensor) -> list[Angles]:
    """From the model's own module, which may have other frequencies for each type of layer."""
    rotary, kinds = language_model.rotary_emb, _kinds(language_model)
    computed = {}
    for kind in dict.fromkeys(kinds):
        cos, sin = rotary(hidden, position_ids, kind) if kind else rotary(hidden, position_ids)
        # Most families repeat each angle for the other channel of its pair.
        pairs = _pairs(rotary, kind)
        computed[kind] = cos[0, :, :pairs].contiguous(), sin[0, :, :pairs].contiguous()
    return [computed[kind] for kind in kinds]


def rotary_sizes(language_model: Any) -> list[int]:
    """How many channels of a head each layer rotates."""
    return [2 * _pairs(language_model.rotary_emb, kind) for kind in _kinds(language_model)]


def rotate(kernels: Kernels, states: Tensor, angles: Angles) -> Tensor:
    if not torch.is_grad_enabled():
        return kernels.rotate(states.contiguous(), *angles)
    return apply(_RotaryFunction, kernels, states.contiguous(), *angles)


def _kinds(language_model: Any) -> list[str]:
    is_uniform = hasattr(language_model.rotary_emb, "inv_freq")
    return [""] * len(language_model.layers) if is_uniform else list(language_model.config.layer_types)


def _pairs(rotary: Any, kind: str) -> int:
    return len(getattr(rotary, f"{kind}_inv_freq" if kind else "inv_freq"))


class _RotaryFunction(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, kernels: Kernels, states: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
        ctx.kernels, ctx.angles = kernels, (cos, sin)
        return kernels.rotate(states, cos, sin)

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor | None, ...]:
        return None, ctx.kernels.rotate(gradients[0].contiguous(), *ctx.angles, inverse=True), None, None
