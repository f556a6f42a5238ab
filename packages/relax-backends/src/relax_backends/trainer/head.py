"""A chunked LM head: log-probs and entropy from hidden states, without materialising all the logits."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from relax_backends.kernels.reference import Kernels
from relax_backends.model.backbone import cap_logits
from relax_backends.model.linear import grad_buffer

KEPT_CHUNKS = 3
"""How many chunks keep their logits for the backward pass. The others are recomputed there."""


def chunk_rows(vocabulary: int, kernels: str, device_type: str) -> int:
    """How many rows of logits are computed at once. The tuned kernels make no copies of them, so they take more."""
    if kernels == "cuda":
        return max(1, 2**28 // vocabulary // 256) * 256
    return max(1, (2**27 if device_type != "cpu" else 3 * 2**22 if kernels == "cpu" else 2**23) // vocabulary)


def score_logits(logits: Tensor, targets: Tensor, temperature: float) -> tuple[Tensor, Tensor]:
    """[tokens, vocabulary] and [tokens] to the targets' log-probs and the entropies, each [tokens]."""
    log_probs = (logits.float() / temperature).log_softmax(-1)
    return log_probs.gather(1, targets[:, None])[:, 0], -torch.linalg.vecdot(log_probs.exp(), log_probs)


def score_hidden(
    kernels: Kernels, hidden: Tensor, weight: Tensor, targets: Tensor, temperature: float, cap: float = 0
) -> Tensor:
    """[3, tokens]: `score_logits` of `hidden @ weight.T`, and the log-sum-exp for combining vocabulary shards."""
    apply: Callable[..., Tensor] = _ChunkedHead.apply
    return apply(hidden, weight, targets, temperature, cap, kernels, torch.is_grad_enabled())


class _ChunkedHead(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        hidden: Tensor,
        weight: Tensor,
        targets: Tensor,
        temperature: float,
        cap: float,
        kernels: Kernels,
        trains: bool,
    ) -> Tensor:
        rows = chunk_rows(len(weight), kernels.name, weight.device.type)
        ctx.scores, ctx.kept = [], []
        for states, wanted in zip(hidden.split(rows), targets.split(rows), strict=True):
            logits = cap_logits(kernels.linear(states, weight), cap)
            ctx.scores.append(kernels.score(logits, wanted, temperature))
            if trains and len(ctx.kept) < KEPT_CHUNKS:
                ctx.kept.append(logits)
            del logits  # Otherwise two chunks would be alive at once.
        ctx.save_for_backward(hidden, targets)
        ctx.weight, ctx.temperature, ctx.cap, ctx.kernels, ctx.rows = weight, temperature, cap, kernels, rows
        return torch.cat(ctx.scores, dim=1)

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor | None, ...]:
        (hidden, targets), weight = ctx.saved_tensors, ctx.weight
        grad_hidden, grad_weight, returned = torch.empty_like(hidden), None, None
        if ctx.needs_input_grad[1] and (grad_weight := grad_buffer(weight)) is None:
            grad_weight = returned = torch.zeros_like(weight, dtype=torch.float32)
        for index, scores in enumerate(ctx.scores):
            chunk = slice(index * ctx.rows, (index + 1) * ctx.rows)
            logits = ctx.kept.pop(0) if ctx.kept else cap_logits(ctx.kernels.linear(hidden[chunk], weight), ctx.cap)
            tanh = logits / ctx.cap if ctx.cap else None
            grad = gradients[0][:, chunk].clone(memory_format=torch.contiguous_format)
            logits = ctx.kernels.score_backward(grad, logits, targets[chunk], ctx.temperature, scores)
            if tanh is not None:
                logits.addcmul_(logits, tanh.square_(), value=-1)
            grad_hidden[chunk] = ctx.kernels.linear(logits, weight.T)
            if grad_weight is not None:
                ctx.kernels.add_weight_gradient(grad_weight, logits, hidden[chunk])
            del logits, tanh
        return grad_hidden, returned, None, None, None, None, None
