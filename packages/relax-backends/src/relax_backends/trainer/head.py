"""A chunked LM head: log-probs and entropy from hidden states, without materialising all the logits."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from relax_backends.model.linear import add_matmul, fast_linear, grad_buffer

KEPT_CHUNKS = 3
"""How many chunks keep their probabilities for the backward pass. The others are recomputed there."""


def chunk_rows(vocabulary: int, device_type: str) -> int:
    """How many rows of logits are computed at once."""
    return max(1, (2**23 if device_type == "cpu" else 2**27) // vocabulary)


def score_logits(logits: Tensor, targets: Tensor, temperature: float) -> tuple[Tensor, Tensor]:
    """[tokens, vocabulary] and [tokens] to the targets' log-probs and the entropies, each [tokens]."""
    log_probs = (logits.float() / temperature).log_softmax(-1)
    return log_probs.gather(1, targets[:, None])[:, 0], -torch.linalg.vecdot(log_probs.exp(), log_probs)


def score_hidden(hidden: Tensor, weight: Tensor, targets: Tensor, temperature: float) -> tuple[Tensor, Tensor, Tensor]:
    """`score_logits` of `hidden @ weight.T`, and the scaled logits' log-sum-exp for combining vocabulary shards."""
    apply: Callable[..., tuple[Tensor, Tensor, Tensor]] = _ChunkedHead.apply
    return apply(hidden, weight, targets, temperature, torch.is_grad_enabled())


def _to_probabilities(logits: Tensor, targets: Tensor, temperature: float) -> list[tuple[Tensor, Tensor, Tensor]]:
    """Turn the float32 `logits` into probabilities in place. Returns blocks of log-probs, entropy and log-sum-exp."""
    # On a CPU, a block is small enough to stay in the cache between the passes over it.
    rows = max(1, 2**18 // logits.shape[1]) if logits.is_cpu else len(logits)
    scores = []
    for block, wanted in zip(logits.split(rows), targets[:, None].split(rows), strict=True):
        log_probs = (block if temperature == 1 else block.div_(temperature)).log_softmax(-1)
        chosen = log_probs.gather(1, wanted)[:, 0]
        logsumexp = block.gather(1, wanted)[:, 0] - chosen
        scores.append((chosen, -log_probs.mul_(torch.exp(log_probs, out=block)).sum(-1), logsumexp))
    return scores


class _ChunkedHead(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, hidden: Tensor, weight: Tensor, targets: Tensor, temperature: float, needs_grad: bool
    ) -> tuple[Tensor, Tensor, Tensor]:
        rows = chunk_rows(len(weight), weight.device.type)
        scores = []
        kept: list[Tensor] = []
        for states, wanted in zip(hidden.split(rows), targets.split(rows), strict=True):
            values = fast_linear(states, weight).float()
            scores += _to_probabilities(values, wanted, temperature)
            if needs_grad and len(kept) < KEPT_CHUNKS:
                kept.append(values)
        log_probs, entropy, logsumexp = (torch.cat(parts) for parts in zip(*scores, strict=True))
        ctx.save_for_backward(hidden, targets, entropy)
        ctx.weight, ctx.temperature, ctx.kept = weight, temperature, kept
        ctx.set_materialize_grads(False)
        return log_probs, entropy, logsumexp

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor | None) -> tuple[Tensor | None, ...]:
        (hidden, targets, entropy), weight = ctx.saved_tensors, ctx.weight
        grad_log_prob = torch.zeros_like(entropy) if gradients[0] is None else gradients[0]
        grad_entropy, grad_logsumexp = gradients[1:]
        grad_hidden, grad_weight, returned = torch.empty_like(hidden), None, None
        if ctx.needs_input_grad[1] and (grad_weight := grad_buffer(weight)) is None:
            grad_weight = returned = torch.zeros_like(weight, dtype=torch.float32)
        rows = chunk_rows(len(weight), weight.device.type)
        for start in range(0, len(hidden), rows):
            chunk = slice(start, start + rows)
            if ctx.kept:
                probabilities = ctx.kept.pop(0)
            else:
                probabilities = fast_linear(hidden[chunk], weight).float().div_(ctx.temperature).softmax(-1)
            # For scaled logits z: d log p(target) / dz = onehot - p, dH / dz = -p (log p + H), d logsumexp / dz = p.
            factor = grad_log_prob[chunk, None]
            if grad_logsumexp is not None:
                factor = factor - grad_logsumexp[chunk, None]
            if grad_entropy is not None:
                logs = probabilities.clamp(min=torch.finfo(torch.float32).tiny).log_()
                factor = logs.add_(entropy[chunk, None]).mul_(grad_entropy[chunk, None]).add_(factor)
            grad_logit = probabilities.mul_(factor / -ctx.temperature)
            grad_logit.scatter_add_(1, targets[chunk, None], grad_log_prob[chunk, None] / ctx.temperature)
            grad_logit = grad_logit.to(weight.dtype)
            grad_hidden[chunk] = fast_linear(grad_logit, weight.T)
            if grad_weight is not None:
                add_matmul(grad_weight, grad_logit, hidden[chunk])
        return grad_hidden, returned, None, None, None
