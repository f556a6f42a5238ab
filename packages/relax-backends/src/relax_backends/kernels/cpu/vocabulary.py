"""Log-probs, entropy, their gradient and sampling. A row of logits stays in the CPU's cache between passes."""

from typing import Any

import numpy as np
from numba import prange

from relax_backends.kernels.cpu.arithmetic import address, exp, maximum
from relax_backends.kernels.cpu.jit import Array, f32, helper, kernel
from relax_backends.kernels.cpu.vectors import dot

_BLOCK = 512
"""Sums are float32 within a block of tokens, and float64 over the blocks."""


@helper
def _moments(logits: Array, top: Any, scale: Any, terms: Array) -> tuple[Any, Any]:
    """For z = (logits - top) * scale, the sums of exp(z) and of z exp(z). `terms` is scratch space."""
    for token in range(len(logits)):
        terms[2, token] = scaled = (logits[token] - top) * scale
        terms[1, token] = exp(scaled)
    ones, weights, exponents = address(terms, 0), address(terms, 1), address(terms, 2)
    return np.float64(dot(weights, ones, len(logits))), np.float64(dot(weights, exponents, len(logits)))


@helper
def _new_terms() -> Array:
    return np.ones((3, _BLOCK), np.float32)


@kernel
def score(logits: Array, targets: Array, temperature: float, scores: Array) -> None:
    for row in prange(len(logits)):
        top, scale, total, weighted = maximum(logits[row]), f32(1 / temperature), 0.0, 0.0
        terms = _new_terms()
        for start in range(0, logits.shape[1], _BLOCK):
            own_total, own_weighted = _moments(logits[row, start : start + _BLOCK], top, scale, terms)
            total, weighted = total + own_total, weighted + own_weighted
        scores[0, row] = (logits[row, targets[row]] - top) * scale - np.log(total)
        scores[1, row] = np.log(total) - weighted / total
        scores[2, row] = np.float64(top) * scale + np.log(total)


@kernel
def score_backward(grad: Array, logits: Array, targets: Array, temperature: float, scores: Array) -> None:
    """Overwrites the logits with their gradient."""
    for row in prange(len(logits)):
        scale, logsumexp = f32(1 / temperature), scores[2, row]
        constant, on_entropy = (
            (grad[2, row] - grad[0, row] - grad[1, row] * scores[1, row]) * scale,
            grad[1, row] * scale,
        )
        for token in range(logits.shape[1]):
            log_prob = logits[row, token] * scale - logsumexp
            logits[row, token] = exp(log_prob) * (constant - on_entropy * log_prob)
        logits[row, targets[row]] += grad[0, row] * scale


@helper
def _token_at(logits: Array, top: Any, scale: Any, wanted: float) -> int:
    """The first token at which the cumulative weight reaches `wanted`, or else the last that has any weight."""
    found, mass = 0, 0.0
    for token in range(len(logits)):
        weight = exp((logits[token] - top) * scale)
        if weight > 0 and mass < wanted:
            found = token
        mass += weight
    return found


@kernel
def draw(logits: Array, rows: Array, temperatures: Array, draws: Array, drawn: Array) -> None:
    blocks = -(-logits.shape[1] // _BLOCK)
    for index in prange(len(rows)):
        own, greedy = logits[rows[index]], temperatures[index] == 0
        top, scale = maximum(own), f32(1) if greedy else f32(1) / temperatures[index]
        before, terms = np.empty(blocks + 1), _new_terms()
        before[0] = 0
        for block in range(blocks):
            weight, _ = _moments(own[block * _BLOCK : (block + 1) * _BLOCK], top, scale, terms)
            before[block + 1] = before[block] + weight
        token, wanted, chosen = 0, draws[index] * before[blocks], 0
        if greedy:
            while token < len(own) - 1 and own[token] != top:
                token += 1
        else:
            while chosen < blocks - 1 and before[chosen + 1] < wanted:
                chosen += 1
            start = chosen * _BLOCK
            token = start + _token_at(own[start : start + _BLOCK], top, scale, wanted - before[chosen])
        drawn[0, index] = token
        drawn[1, index] = (own[token] - top) * scale - np.log(before[blocks])
