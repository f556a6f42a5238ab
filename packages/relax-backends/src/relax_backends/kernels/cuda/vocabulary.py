"""Log-probs, entropy, their gradient and sampling, straight from the logits, with no float32 copy of them."""

import torch
from torch import Tensor
from triton import language as tl

from relax_backends.kernels.cuda.launch import blocks, kernel, power_of_two
from relax_backends.kernels.cuda.softmax import NOTHING_SEEN


def _constants(logits: Tensor) -> dict[str, int]:
    return {"vocabulary": logits.shape[1], "block": min(4096, power_of_two(logits.shape[1])), "num_warps": 8}


def score(logits: Tensor, targets: Tensor, temperature: float) -> Tensor:
    scores = logits.new_empty((3, len(logits)), dtype=torch.float32)
    score_kernel[(len(logits),)](logits, targets, scores, float(temperature), **_constants(logits))
    return scores


def score_backward(grad: Tensor, logits: Tensor, targets: Tensor, temperature: float, scores: Tensor) -> Tensor:
    constants = _constants(logits)
    grid = len(logits), blocks(logits.shape[1], constants["block"])
    score_backward_kernel[grid](grad, logits, targets, scores, float(temperature), **constants)
    return logits


def draw(logits: Tensor, rows: Tensor, temperatures: Tensor, draws: Tensor) -> Tensor:
    drawn = logits.new_empty((2, len(rows)), dtype=torch.float32)
    draw_kernel[(len(rows),)](logits, rows, temperatures, draws, drawn, **_constants(logits))
    return drawn


@kernel()
def _scaled(row: tl.tensor, tokens: tl.tensor, temperature: tl.tensor, vocabulary: tl.constexpr) -> tl.tensor:
    return tl.load(row + tokens, mask=tokens < vocabulary, other=-float("inf")).to(tl.float32) * (1 / temperature)


@kernel()
def _moments(
    row: tl.tensor, temperature: tl.tensor, vocabulary: tl.constexpr, block: tl.constexpr
) -> tuple[tl.tensor, tl.tensor, tl.tensor, tl.tensor]:
    """Of the scaled logits z: their maximum m, its first token, the sum of exp(z - m), and that of z exp(z - m)."""
    # Each lane keeps sums of its own, so that the threads need to meet only at the end.
    peak, best = tl.full([block], NOTHING_SEEN, tl.float32), tl.zeros([block], tl.int32)
    total, weighted = tl.zeros([block], tl.float32), tl.zeros([block], tl.float32)
    for start in range(0, vocabulary, block):
        tokens = start + tl.arange(0, block)
        scaled = _scaled(row, tokens, temperature, vocabulary)
        rises = scaled > peak
        smaller = tl.exp(-tl.abs(scaled - peak))
        total = tl.where(rises, total * smaller + 1, total + smaller)
        weighted = tl.where(rises, weighted * smaller + scaled, weighted + smaller * tl.maximum(scaled, NOTHING_SEEN))
        peak, best = tl.where(rises, scaled, peak), tl.where(rises, tokens, best)
    top = tl.max(peak, 0)
    rescale = tl.exp(peak - top)
    first = tl.min(tl.where(peak == top, best, vocabulary - 1), 0)
    return top, first, tl.sum(total * rescale, 0), tl.sum(weighted * rescale, 0)


@kernel()
def score_kernel(
    logits: tl.tensor,
    targets: tl.tensor,
    scores: tl.tensor,
    temperature: float,
    vocabulary: tl.constexpr,
    block: tl.constexpr,
) -> None:
    index, rows = tl.program_id(0), tl.num_programs(0)
    row = logits + index.to(tl.int64) * vocabulary
    top, _, total, weighted = _moments(row, temperature, vocabulary, block)
    tl.store(scores + index, _scaled(row, tl.load(targets + index), temperature, vocabulary) - top - tl.log(total))
    tl.store(scores + rows + index, top - weighted / total + tl.log(total))
    tl.store(scores + 2 * rows + index, top + tl.log(total))


@kernel()
def score_backward_kernel(
    grad: tl.tensor,
    logits: tl.tensor,
    targets: tl.tensor,
    scores: tl.tensor,
    temperature: float,
    vocabulary: tl.constexpr,
    block: tl.constexpr,
) -> None:
    """Overwrites the logits with their gradient."""
    index, rows = tl.program_id(0), tl.num_programs(0)
    row, tokens = logits + index.to(tl.int64) * vocabulary, tl.program_id(1) * block + tl.arange(0, block)
    on_log_prob, on_entropy = tl.load(grad + index), tl.load(grad + rows + index)
    log_probs = _scaled(row, tokens, temperature, vocabulary) - tl.load(scores + 2 * rows + index)
    surprise = tl.maximum(log_probs, NOTHING_SEEN) + tl.load(scores + rows + index)
    result = tl.exp(log_probs) * (tl.load(grad + 2 * rows + index) - on_log_prob - on_entropy * surprise)
    result += tl.where(tokens == tl.load(targets + index), on_log_prob, 0.0)
    tl.store(row + tokens, (result * (1 / temperature)).to(logits.dtype.element_ty), mask=tokens < vocabulary)


@kernel()
def draw_kernel(
    logits: tl.tensor,
    rows: tl.tensor,
    temperatures: tl.tensor,
    draws: tl.tensor,
    drawn: tl.tensor,
    vocabulary: tl.constexpr,
    block: tl.constexpr,
) -> None:
    index = tl.program_id(0)
    row, given = logits + tl.load(rows + index) * vocabulary, tl.load(temperatures + index)
    temperature = tl.where(given == 0, 1.0, given)
    top, token, total, _ = _moments(row, temperature, vocabulary, block)
    if given != 0:
        # Find the block in which the draw falls, and then the token in it.
        wanted, mass, before, chosen = tl.load(draws + index) * total, 0.0, 0.0, 0
        for start in range(0, vocabulary, block):
            own = tl.sum(tl.exp(_scaled(row, start + tl.arange(0, block), temperature, vocabulary) - top), 0)
            reached = (mass < wanted) & (own > 0)
            chosen, before = tl.where(reached, start, chosen), tl.where(reached, mass, before)
            mass += own
        tokens = chosen + tl.arange(0, block)
        weights = tl.exp(_scaled(row, tokens, temperature, vocabulary) - top)
        found = tl.min(tl.where((before + tl.cumsum(weights, 0) >= wanted) & (weights > 0), tokens, vocabulary), 0)
        # Rounding may leave the block's sum just short of the draw. The likeliest token then stays.
        token = tl.where(found < vocabulary, found, token)
    tl.store(drawn + index, token.to(tl.float32))
    tl.store(drawn + tl.num_programs(0) + index, _scaled(row, token, temperature, vocabulary) - top - tl.log(total))
