"""A mixture of experts. Rows are sorted by expert on the device, so that nothing waits for the host."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from relax_backends.kernels.reference import Kernels
from relax_backends.kernels.shapes import ExpertsShape, Gating, Shape
from relax_backends.layers.mlp import gated, gating_of
from relax_backends.layers.part import Part, Saved, apply
from relax_backends.model.expert_adapters import expert_adapter
from relax_backends.model.linear import grad_buffer


class Experts(Part):
    """For the modules that follow transformers' experts interface, which sets the attributes below."""

    is_transposed: bool
    is_concatenated: bool
    has_bias: bool
    down_proj: Tensor
    _apply_gate: Callable[[Tensor], Tensor]

    def prepare(self, config: Any, earlier: Sequence[Part]) -> Sequence[Shape]:
        count, self._hidden, inner = (self.down_proj.mT if self.is_transposed else self.down_proj).shape
        self.shape = ExpertsShape(
            count=count,
            top_k=self.top_k(config),
            inner=inner,
            gating=self.gating(config),
            is_transposed=self.is_transposed,
        )
        return [self.shape]

    def top_k(self, config: Any) -> int:
        return int(config.num_experts_per_tok)

    def gating(self, config: Any) -> Gating | None:
        return gating_of(config)

    def saved(self, has_adapters: bool) -> Saved:
        shape = self.shape
        return Saved(self._hidden + shape.top_k * (2 * self._hidden + 3 * shape.inner), shape.count + 10 * shape.top_k)

    def forward(self, hidden: Tensor, chosen: Tensor, weights: Tensor) -> Tensor:
        """`hidden` is [rows, hidden]. The `chosen` experts and their `weights` are [rows, top k]."""
        ascending, order = chosen.flatten().sort(stable=True)
        everyone = torch.arange(self.shape.count, device=hidden.device)
        ends = torch.searchsorted(ascending, everyone, right=True, out_int32=True)
        places = torch.empty_like(order).index_copy_(0, order, torch.arange(len(order), device=order.device))
        both = self._project("gate_up_proj", apply(_Gather, hidden, order // chosen.shape[1], places), ascending, ends)
        if self.shape.gating is None:
            activated = self._apply_gate(both)
        else:
            gate, up = both.chunk(2, dim=1) if self.is_concatenated else both.unflatten(1, (-1, 2)).unbind(2)
            activated = gated(self.kernels, gate, up, self.shape.gating)
        outputs = self._project("down_proj", activated, ascending, ends)
        by_row = apply(_Gather, outputs, places, order).view(*chosen.shape, -1)
        return (by_row * weights.to(hidden.dtype)[..., None]).sum(1)

    def _project(self, name: str, rows: Tensor, experts: Tensor, ends: Tensor) -> Tensor:
        outputs = self._multiply(rows, getattr(self, name), ends, self.is_transposed)
        if self.has_bias:
            outputs = outputs + functional.embedding(experts, getattr(self, f"{name}_bias"))
        if adapter := expert_adapter(self, name):
            down, up, scale = adapter
            outputs = outputs.add(self._multiply(self._multiply(rows, down, ends), up, ends), alpha=scale)
        return outputs

    def _multiply(self, rows: Tensor, weights: Tensor, ends: Tensor, is_transposed: bool = False) -> Tensor:
        if self.kernels.name == "cpu" and torch.is_grad_enabled():
            return apply(_GroupedLinear, self.kernels, rows, weights, ends, is_transposed)
        return self.kernels.grouped_linear(rows, weights.mT if is_transposed else weights, ends)


class _Gather(torch.autograd.Function):
    """`index_select` that takes every row equally often. `places` lists where each row goes, row by row.

    torch's own gradient uses atomic additions on a GPU, which are slow and round in no fixed order.
    """

    @staticmethod
    def forward(ctx: Any, rows: Tensor, index: Tensor, places: Tensor) -> Tensor:
        ctx.places, ctx.copies = places, len(index) // len(rows)
        return rows.index_select(0, index)

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor | None, ...]:
        grad = gradients[0].index_select(0, ctx.places)
        return grad if ctx.copies == 1 else grad.unflatten(0, (-1, ctx.copies)).sum(1), None, None


class _GroupedLinear(torch.autograd.Function):
    """As in `FastLinear`, the weights' gradient is added in place."""

    @staticmethod
    def forward(
        ctx: Any, kernels: Kernels, rows: Tensor, weights: Tensor, ends: Tensor, is_transposed: bool
    ) -> Tensor:
        ctx.save_for_backward(rows if ctx.needs_input_grad[2] else None, ends)
        ctx.kernels, ctx.weights, ctx.is_transposed = kernels, weights, is_transposed
        return kernels.grouped_linear(rows, weights.mT if is_transposed else weights, ends)

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor | None, ...]:
        (rows, ends), grad, weights, returned = ctx.saved_tensors, gradients[0].contiguous(), ctx.weights, None
        if ctx.needs_input_grad[2]:
            if (total := grad_buffer(weights)) is None:
                total = returned = torch.zeros_like(weights)
            ctx.kernels.add_grouped_gradient(total.mT if ctx.is_transposed else total, grad, rows, ends)
        reverse = weights if ctx.is_transposed else weights.mT
        return (
            None,
            ctx.kernels.grouped_linear(grad, reverse, ends) if ctx.needs_input_grad[1] else None,
            returned,
            None,
            None,
        )
