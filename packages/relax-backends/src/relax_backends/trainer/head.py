"""A chunked LM head: log-probs and entropy from hidden states, without materialising all the logits."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from relax_backends.kernels.reference import Kernels
from relax_backends.model.backbone import cap_logits
from relax_backends.model.linear import grad_buffer
from relax_backends.trainer.chosen_logits import Cells, likeliest
from relax_backends.trainer.scoring import Extra, Scores
from relax_core import TokenSets

KEPT_CHUNKS = 3
"""How many chunks keep their logits for the backward pass. The others are recomputed there."""


def chunk_rows(vocabulary: int, kernels: str, device_type: str) -> int:
    """How many rows of logits are computed at once. The tuned kernels make no copies of them, so they take more."""
    if kernels == "cuda":
        return max(1, 2**28 // vocabulary // 256) * 256
    return max(1, (2**27 if device_type != "cpu" else 3 * 2**22 if kernels == "cpu" else 2**23) // vocabulary)


def score_logits(
    logits: Tensor, targets: Tensor, temperature: float, extra: tuple[Tensor, Tensor] | int | None = None
) -> Scores:
    """[tokens, vocabulary] and [tokens] to their scores. `extra` is the index of some cells, or a k."""
    log_probs = (logits.float() / temperature).log_softmax(-1)
    scores = log_probs.gather(1, targets[:, None])[:, 0], -torch.linalg.vecdot(log_probs.exp(), log_probs)
    if extra is None:
        return scores
    return *scores, likeliest(*log_probs.topk(extra)) if isinstance(extra, int) else log_probs[extra]


def score_hidden(
    kernels: Kernels,
    hidden: Tensor,
    weight: Tensor,
    targets: Tensor,
    temperature: float,
    cap: float = 0,
    extra: Extra = None,
) -> tuple[Scores, Tensor]:
    """The scores of `hidden @ weight.T`, and the log-sum-exp of each row, for combining vocabulary shards."""
    apply: Callable[..., tuple[Tensor, Tensor]] = _ChunkedHead.apply
    rows, vocabulary = chunk_rows(len(weight), kernels.name, weight.device.type), len(weight)
    wanted = Cells(extra, len(hidden), vocabulary, rows, hidden.device) if isinstance(extra, TokenSets) else extra
    scores, answer = apply(hidden, weight, targets, temperature, cap, kernels, rows, wanted, torch.is_grad_enabled())
    if isinstance(wanted, Cells):
        answer = wanted.entries(answer - scores[2].index_select(0, wanted.rows))
    return (scores[0], scores[1], answer) if wanted else (scores[0], scores[1]), scores[2]


class _ChunkedHead(torch.autograd.Function):
    """Returns the kernels' scores, and either the scaled logits of the `wanted` cells or the `likeliest` tokens."""

    @staticmethod
    def forward(
        ctx: Any,
        hidden: Tensor,
        weight: Tensor,
        targets: Tensor,
        temperature: float,
        cap: float,
        kernels: Kernels,
        rows: int,
        wanted: Cells | int | None,
        trains: bool,
    ) -> tuple[Tensor, Tensor | None]:
        ctx.scores, ctx.kept, answers = [], [], []
        for index, (states, own) in enumerate(zip(hidden.split(rows), targets.split(rows), strict=True)):
            logits = cap_logits(kernels.linear(states, weight), cap)
            ctx.scores.append(kernels.score(logits, own, temperature))
            if isinstance(wanted, Cells):
                answers.append(logits[wanted.chunks[index]].float() / temperature)
            elif wanted:
                largest, tokens = logits.topk(wanted)
                answers.append(likeliest(largest.float() / temperature - ctx.scores[-1][2, :, None], tokens))
            if trains and len(ctx.kept) < KEPT_CHUNKS:
                ctx.kept.append(logits)
            del logits  # Otherwise two chunks would be alive at once.
        ctx.save_for_backward(hidden, targets)
        ctx.weight, ctx.temperature, ctx.cap, ctx.kernels, ctx.rows = weight, temperature, cap, kernels, rows
        ctx.cells = wanted if isinstance(wanted, Cells) else None
        return torch.cat(ctx.scores, dim=1), torch.cat(answers) if wanted else None

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor | None, ...]:
        (hidden, targets), weight = ctx.saved_tensors, ctx.weight
        grad_hidden, grad_weight, returned = torch.empty_like(hidden), None, None
        if ctx.needs_input_grad[1] and (grad_weight := grad_buffer(weight)) is None:
            grad_weight = returned = torch.zeros_like(weight, dtype=torch.float32)
        on_cells = gradients[1].split(ctx.cells.sizes) if ctx.cells else ()
        for index, scores in enumerate(ctx.scores):
            chunk = slice(index * ctx.rows, (index + 1) * ctx.rows)
            logits = ctx.kept.pop(0) if ctx.kept else cap_logits(ctx.kernels.linear(hidden[chunk], weight), ctx.cap)
            tanh = logits / ctx.cap if ctx.cap else None
            grad = gradients[0][:, chunk].clone(memory_format=torch.contiguous_format)
            if ctx.cells:
                cells = ctx.cells.chunks[index]
                exact = _cell_gradient(grad, logits, targets[chunk], ctx.temperature, scores, cells, on_cells[index])
            logits = ctx.kernels.score_backward(grad, logits, targets[chunk], ctx.temperature, scores)
            if ctx.cells:
                logits[cells] = exact.to(logits.dtype)
            if tanh is not None:
                logits.addcmul_(logits, tanh.square_(), value=-1)
            grad_hidden[chunk] = ctx.kernels.linear(logits, weight.T)
            if grad_weight is not None:
                ctx.kernels.add_weight_gradient(grad_weight, logits, hidden[chunk])
            del logits, tanh
        return grad_hidden, returned, *[None] * 7


def _cell_gradient(
    grad: Tensor,
    logits: Tensor,
    targets: Tensor,
    temperature: float,
    scores: Tensor,
    cells: tuple[Tensor, Tensor],
    on_cells: Tensor,
) -> Tensor:
    """`Kernels.score_backward` at the cells, plus their own gradient. The two nearly cancel, so this is in float32."""
    rows, tokens = cells
    (on_log_prob, on_entropy, on_logsumexp), (_, entropy, logsumexp) = grad[:, rows], scores[:, rows]
    log_probs = logits[cells].float() / temperature - logsumexp
    through_softmax = log_probs.exp() * (on_logsumexp - on_log_prob - on_entropy * (log_probs + entropy))
    gradient: Tensor = through_softmax + on_log_prob * (tokens == targets[rows]) + on_cells
    return gradient / temperature
