"""Log-probs and entropy from hidden states, without ever holding all the logits."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from relax_backends.model.gradients import gradient_sum
from relax_backends.model.linear import add_products, project

KEPT_CHUNKS = 3
"""How many chunks' probabilities wait for the backward pass, which forms the others' again."""


def chunk_rows(vocabulary: int, device_type: str) -> int:
    """How many rows of logits are formed at once."""
    return max(1, (2**23 if device_type == "cpu" else 2**27) // vocabulary)


def score_logits(logits: Tensor, targets: Tensor, temperature: float) -> tuple[Tensor, Tensor]:
    """[tokens, vocabulary] and [tokens] to the targets' log-probs and the entropies, each [tokens]."""
    log_probs = (logits.float() / temperature).log_softmax(-1)
    return log_probs.gather(1, targets[:, None])[:, 0], -torch.linalg.vecdot(log_probs.exp(), log_probs)


def score_hidden(hidden: Tensor, weight: Tensor, targets: Tensor, temperature: float) -> tuple[Tensor, Tensor]:
    """`score_logits` of `hidden @ weight.T`, chunk by chunk."""
    return score_with_normaliser(hidden, weight, targets, temperature)[:2]


def score_with_normaliser(
    hidden: Tensor, weight: Tensor, targets: Tensor, temperature: float
) -> tuple[Tensor, Tensor, Tensor]:
    """`score_hidden`, and the log-sum-exp of the scaled logits, by which the parts of a vocabulary combine."""
    apply: Callable[..., tuple[Tensor, Tensor, Tensor]] = _ChunkedHead.apply
    return apply(hidden, weight, targets, temperature, torch.is_grad_enabled())


def _to_probabilities(logits: Tensor, targets: Tensor, temperature: float) -> list[tuple[Tensor, Tensor, Tensor]]:
    """Log-probs, entropies and normalisers, some rows at a time. The float32 `logits` become probabilities."""
    # On a CPU, few enough to stay in the cache from one pass over them to the next.
    rows = max(1, 2**18 // logits.shape[1]) if logits.is_cpu else len(logits)
    scores = []
    for block, wanted in zip(logits.split(rows), targets[:, None].split(rows), strict=True):
        log_probs = (block if temperature == 1 else block.div_(temperature)).log_softmax(-1)
        chosen = log_probs.gather(1, wanted)[:, 0]
        normaliser = block.gather(1, wanted)[:, 0] - chosen
        scores.append((chosen, -log_probs.mul_(torch.exp(log_probs, out=block)).sum(-1), normaliser))
    return scores


class _ChunkedHead(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, hidden: Tensor, weight: Tensor, targets: Tensor, temperature: float, keeps: bool
    ) -> tuple[Tensor, Tensor, Tensor]:
        rows = chunk_rows(len(weight), weight.device.type)
        scores = []
        kept: list[Tensor] = []
        for states, wanted in zip(hidden.split(rows), targets.split(rows), strict=True):
            values = project(states, weight).float()
            scores += _to_probabilities(values, wanted, temperature)
            if keeps and len(kept) < KEPT_CHUNKS:
                kept.append(values)
        log_probs, entropy, normaliser = (torch.cat(parts) for parts in zip(*scores, strict=True))
        ctx.save_for_backward(hidden, targets, entropy)
        ctx.weight, ctx.temperature, ctx.kept = weight, temperature, kept
        ctx.set_materialize_grads(False)
        return log_probs, entropy, normaliser

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor | None) -> tuple[Tensor | None, ...]:
        (hidden, targets, entropy), weight = ctx.saved_tensors, ctx.weight
        by_log_prob = torch.zeros_like(entropy) if gradients[0] is None else gradients[0]
        by_entropy, by_normaliser = gradients[1:]
        by_hidden, by_weight, returned = torch.empty_like(hidden), None, None
        if ctx.needs_input_grad[1] and (by_weight := gradient_sum(weight)) is None:
            by_weight = returned = torch.zeros_like(weight, dtype=torch.float32)
        rows = chunk_rows(len(weight), weight.device.type)
        for start in range(0, len(hidden), rows):
            chunk = slice(start, start + rows)
            if ctx.kept:
                probabilities = ctx.kept.pop(0)
            else:
                probabilities = project(hidden[chunk], weight).float().div_(ctx.temperature).softmax(-1)
            # For scaled logits z: d log p(target) / dz = onehot - p, dH / dz = -p (log p + H), d normaliser / dz = p.
            factor = by_log_prob[chunk, None]
            if by_normaliser is not None:
                factor = factor - by_normaliser[chunk, None]
            if by_entropy is not None:
                logs = probabilities.clamp(min=torch.finfo(torch.float32).tiny).log_()
                factor = logs.add_(entropy[chunk, None]).mul_(by_entropy[chunk, None]).add_(factor)
            by_logit = probabilities.mul_(factor / -ctx.temperature)
            by_logit.scatter_add_(1, targets[chunk, None], by_log_prob[chunk, None] / ctx.temperature)
            by_logit = by_logit.to(weight.dtype)
            by_hidden[chunk] = project(by_logit, weight.T)
            if by_weight is not None:
                add_products(by_weight, by_logit, hidden[chunk])
        return by_hidden, returned, None, None, None
