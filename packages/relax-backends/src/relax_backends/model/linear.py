"""Matrix products through oneDNN on the CPU.

torch's default, MKL, is about half as fast on AMD processors.
"""

import os
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from relax_backends.model.gradients import gradient_sum

_HAS_ONEDNN = torch.backends.mkldnn.is_available() and torch.backends.cpu.get_cpu_capability().startswith("AVX")
_BLOCK_ROWS = 2048


def project(rows: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """`functional.linear`, for use where no gradient is needed."""
    if _suits_onednn(weight) and weight.numel():
        result: Tensor = torch.ops.mkldnn._linear_pointwise(rows, weight, bias, "none", [], "")
        return result
    return functional.linear(rows, weight, bias)


def add_products(total: Tensor, by_output: Tensor, rows: Tensor) -> None:
    """`total += by_output.T @ rows`, where `total` may be of a wider type."""
    if _suits_onednn(rows):
        # oneDNN cannot add in place, so each block's product is small enough to be added from the cache.
        for part, columns in zip(total.split(_BLOCK_ROWS), by_output.split(_BLOCK_ROWS, dim=1), strict=True):
            # As a batch of one, since torch transposes a plain matrix on a single thread.
            part.add_(project(columns.T[None].contiguous()[0], rows.T))
    elif total.dtype is rows.dtype:
        total.addmm_(by_output.T, rows)
    else:
        total.add_(by_output.T @ rows)


def weight_gradient(weight: Tensor, by_output: Tensor, rows: Tensor) -> Tensor | None:
    """What a backward pass returns for the weight of `rows @ weight.T`."""
    by_output, rows = by_output.flatten(0, -2), rows.flatten(0, -2)
    if (total := gradient_sum(weight)) is None:
        return project(by_output.T, rows.T)
    add_products(total, by_output, rows)
    return None


def _suits_onednn(weight: Tensor) -> bool:
    return _HAS_ONEDNN and weight.is_cpu and weight.dtype is torch.float32


class _Projection(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, rows: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        ctx.save_for_backward(rows if ctx.needs_input_grad[1] else None)
        ctx.weight = weight  # Not among the saved, of which gradient checkpointing gives back copies.
        return project(rows, weight, bias)

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor | None, ...]:
        (rows,), weight = ctx.saved_tensors, ctx.weight
        wants_rows, wants_weight, wants_bias = ctx.needs_input_grad
        return (
            project(gradients[0], weight.T) if wants_rows else None,
            weight_gradient(weight, gradients[0], rows) if wants_weight else None,
            gradients[0].flatten(0, -2).sum(0) if wants_bias else None,
        )


class FastLinear(nn.Linear):
    def forward(self, input: Tensor) -> Tensor:
        if not _suits_onednn(self.weight):
            return super().forward(input)
        apply = _Projection.apply if torch.is_grad_enabled() else project
        result: Tensor = apply(input, self.weight, self.bias)
        return result


def keep_few_kernels(count: int) -> None:
    """Save memory at a few milliseconds for each new number of rows. This has no effect after the first product.

    oneDNN, and torch above it, would each keep kernels for the last 1,024 shapes, which take half a GiB and fragment
    the heap by as much again, over hundreds of steps. One pass needs about a dozen.
    """
    for capacity in ("ONEDNN_PRIMITIVE_CACHE_CAPACITY", "LRU_CACHE_CAPACITY"):
        os.environ.setdefault(capacity, str(count))


def use_fast_linear(model: nn.Module) -> None:
    for module in model.modules():
        if type(module) is nn.Linear:
            module.__class__ = FastLinear
