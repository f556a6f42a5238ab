"""Log-probs and entropy from hidden states, without ever holding all the logits."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from relax_backends.model.linear import project


def chunk_rows(vocabulary: int, device_type: str) -> int:
    """How many rows of logits exist at once."""
    return max(1, (2**23 if device_type == "cpu" else 2**27) // vocabulary)


def score_logits(logits: Tensor, targets: Tensor, temperature: float) -> tuple[Tensor, Tensor]:
    """[tokens, vocabulary] and [tokens] to the targets' log-probs and the entropies, each [tokens]."""
    return _score(logits, targets, temperature)[:2]


def score_hidden(hidden: Tensor, weight: Tensor, targets: Tensor, temperature: float) -> tuple[Tensor, Tensor]:
    """`score_logits` of `hidden @ weight.T`, chunk by chunk. The backward pass forms each chunk's logits again."""
    return score_with_normaliser(hidden, weight, targets, temperature)[:2]


def score_with_normaliser(
    hidden: Tensor, weight: Tensor, targets: Tensor, temperature: float
) -> tuple[Tensor, Tensor, Tensor]:
    """`score_hidden`, and the log-sum-exp of the scaled logits, by which the parts of a vocabulary combine."""
    apply: Callable[..., tuple[Tensor, Tensor, Tensor]] = _ChunkedHead.apply
    return apply(hidden, weight, targets, temperature)


def _score(logits: Tensor, targets: Tensor, temperature: float) -> tuple[Tensor, Tensor, Tensor]:
    log_probs = (logits.float() / temperature).log_softmax(-1)
    chosen = log_probs.gather(1, targets[:, None])[:, 0]
    normaliser = logits.gather(1, targets[:, None])[:, 0].float() / temperature - chosen
    return chosen, -torch.linalg.vecdot(log_probs.exp(), log_probs), normaliser


class _ChunkedHead(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, hidden: Tensor, weight: Tensor, targets: Tensor, temperature: float
    ) -> tuple[Tensor, Tensor, Tensor]:
        rows = chunk_rows(len(weight), weight.device.type)
        chunks = [
            _score(project(states, weight), wanted, temperature)
            for states, wanted in zip(hidden.split(rows), targets.split(rows), strict=True)
        ]
        log_probs, entropy, normaliser = (torch.cat(parts) for parts in zip(*chunks, strict=True))
        ctx.save_for_backward(hidden, weight, targets, entropy)
        ctx.temperature = temperature
        ctx.set_materialize_grads(False)
        return log_probs, entropy, normaliser

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor | None) -> tuple[Tensor | None, ...]:
        hidden, weight, targets, entropy = ctx.saved_tensors
        by_log_prob = torch.zeros_like(entropy) if gradients[0] is None else gradients[0]
        by_entropy, by_normaliser = gradients[1:]
        hidden_gradient = torch.empty_like(hidden)
        weight_gradient = torch.zeros_like(weight, dtype=torch.float32) if ctx.needs_input_grad[1] else None
        rows = chunk_rows(len(weight), weight.device.type)
        for start in range(0, len(hidden), rows):
            chunk = slice(start, start + rows)
            logits = project(hidden[chunk], weight).float().div_(ctx.temperature)
            # For scaled logits z: d log p(target) / dz = onehot - p, dH / dz = -p (log p + H), d normaliser / dz = p.
            factor = by_log_prob[chunk, None]
            if by_normaliser is not None:
                factor = factor - by_normaliser[chunk, None]
            if by_entropy is not None:
                factor = factor + by_entropy[chunk, None] * (logits.log_softmax(-1) + entropy[chunk, None])
            by_logit = logits.softmax(-1).mul_(factor / -ctx.temperature)
            by_logit.scatter_add_(1, targets[chunk, None], by_log_prob[chunk, None] / ctx.temperature)
            by_logit = by_logit.to(weight.dtype)
            hidden_gradient[chunk] = by_logit @ weight
            if weight_gradient is not None and weight.dtype is torch.float32:
                weight_gradient.addmm_(by_logit.T, hidden[chunk])
            elif weight_gradient is not None:
                weight_gradient.add_(by_logit.T @ hidden[chunk])
        return hidden_gradient, weight_gradient, None, None
