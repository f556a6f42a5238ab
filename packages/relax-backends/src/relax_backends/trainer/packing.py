"""Which samples share a micro-batch, and which rank computes it."""

from bisect import bisect_left
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np

from relax_backends.model.media_tokens import token_keys
from relax_backends.model.prefix_tree import shared_length, tree_order
from relax_core import Sample
from relax_core.sample import Integers


@dataclass(frozen=True)
class _Branch:
    """A sample in tree order: its tokens, and how many of them the sample before it lacks."""

    sample: Sample
    length: int
    new: int


@dataclass
class _Batch:
    samples: list[Sample]
    nodes: int


def model_input(sample: Sample) -> Integers:
    """The tokens that the trained ones are predicted from. The last trained token is only a target."""
    return sample.tokens[: np.flatnonzero(sample.loss_mask)[-1]]


def input_keys(sample: Sample) -> Integers:
    """`model_input`, in which different media differ."""
    return token_keys(sample.tokens, sample.media)[: len(model_input(sample))]


def pack(samples: Sequence[Sample], token_budget: int, max_samples: int | None = None) -> list[list[Sample]]:
    """Micro-batches whose prefix trees have at most `token_budget` nodes. A longer sample goes alone."""
    return [batch.samples for batch in _cut(_branches(samples), token_budget, max_samples)]


def deal(
    samples: Sequence[Sample],
    ranks: int,
    token_budget: int,
    max_samples: int | None = None,
    *,
    flat_length: Callable[[Sample], int] | None = None,
) -> list[list[list[Sample]]]:
    """Each rank's micro-batches. All have equally many, so some may be empty.

    Ranks move in lockstep, and a round lasts as long as its largest micro-batch. So this takes the fewest rounds
    that the budget allows, then the smallest budget that needs no more, and puts like sizes in the same round.
    With `flat_length`, samples share no prefix, and each takes that many tokens of the budget.
    """
    branches = _unshared(samples, flat_length) if flat_length else _branches(samples)
    places = -(-len(_cut(branches, token_budget, max_samples)) // ranks) * ranks
    budget = bisect_left(range(token_budget), True, key=lambda size: len(_cut(branches, size, max_samples)) <= places)
    batches = [batch.samples for batch in sorted(_cut(branches, budget, max_samples), key=lambda batch: -batch.nodes)]
    batches += [[] for _ in range(places - len(batches))]
    return [batches[rank::ranks] for rank in range(ranks)]


def _branches(samples: Sequence[Sample]) -> list[_Branch]:
    inputs = [input_keys(sample) for sample in samples]
    branches, previous = [], np.empty(0, dtype=np.int64)
    for index in tree_order(inputs):
        tokens = inputs[index]
        branches.append(_Branch(samples[index], len(tokens), len(tokens) - shared_length(previous, tokens)))
        previous = tokens
    return branches


def _unshared(samples: Sequence[Sample], length: Callable[[Sample], int]) -> list[_Branch]:
    return [_Branch(sample, length(sample), length(sample)) for sample in sorted(samples, key=length, reverse=True)]


def _cut(branches: Sequence[_Branch], token_budget: int, max_samples: int | None) -> list[_Batch]:
    batches: list[_Batch] = []
    for branch in branches:
        if not batches or batches[-1].nodes + branch.new > token_budget or len(batches[-1].samples) == max_samples:
            batches.append(_Batch([branch.sample], branch.length))
        else:
            batches[-1].samples.append(branch.sample)
            batches[-1].nodes += branch.new
    return batches
