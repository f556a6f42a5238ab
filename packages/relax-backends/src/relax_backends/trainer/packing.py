"""Which samples share a micro-batch, and which rank computes it."""

from bisect import bisect_left
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import pairwise

import numpy as np

from relax_backends.model.media_tokens import token_keys
from relax_backends.model.prefix_tree import shared_length, tree_order
from relax_core import Integers, Sample


@dataclass(frozen=True)
class _Branch:
    """A sample in tree order: its tokens, and how many of them the sample before it lacks."""

    sample: Sample
    length: int
    new: int


@dataclass(frozen=True)
class Trunk:
    """The first `length` tokens of `sample`, which are computed once for all the `parts` that begin with them."""

    sample: Sample
    length: int
    parts: list["Part"]


Part = Trunk | list[Sample]
"""A trunk, or a micro-batch."""


@dataclass
class _Batch:
    samples: list[Sample]
    nodes: int


def model_input(sample: Sample) -> Integers:
    """The tokens that the trained ones are predicted from. The last trained token is only a target."""
    return sample.tokens[: np.flatnonzero(sample.loss_mask)[-1]]


def predicting(sample: Sample) -> Integers:
    """The position before each trained token."""
    return np.flatnonzero(sample.loss_mask[1:])


def input_keys(sample: Sample) -> Integers:
    """`model_input`, in which different media differ."""
    return token_keys(sample.tokens, sample.media)[: len(model_input(sample))]


def pack(samples: Sequence[Sample], token_budget: int, max_samples: int | None = None) -> list[list[Sample]]:
    """Micro-batches whose prefix trees have at most `token_budget` nodes. A longer sample goes alone."""
    return [batch.samples for batch in _cut(_branches(samples), token_budget, max_samples)]


def pack_on_trunks(samples: Sequence[Sample], token_budget: int, max_samples: int | None = None) -> list[Part]:
    """As `pack`, but a long untrained prefix that several micro-batches would repeat becomes a trunk.

    Trunks count against the budget, except that the micro-batches on them always have half of it.
    """
    # A shorter prefix is cheaper to repeat than to give a pass of its own.
    shortest_trunk = max(1, token_budget // 8)

    def parts_after(start: int, branches: Sequence[_Branch]) -> list[Part]:
        room = max(token_budget - start, token_budget // 2)
        parts: list[Part] = []
        nodes = 0
        for family, shared in _families(branches, start + shortest_trunk):
            alone = family[0].length - start + sum(branch.new for branch in family[1:])
            added = sum(branch.new for branch in family)
            own = [branch.sample for branch in family]
            most = max_samples or len(branches)
            if parts and isinstance(parts[-1], list) and nodes + added <= room and len(parts[-1]) + len(own) <= most:
                parts[-1] += own
                nodes += added
            elif len(own) == 1 or (alone <= room and len(own) <= most):
                parts.append(own)
                nodes = alone
            else:
                parts.append(Trunk(own[0], shared, parts_after(shared, family)))
        return parts

    return parts_after(0, _branches(samples))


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


def _families(branches: Sequence[_Branch], least: int) -> list[tuple[Sequence[_Branch], int]]:
    """Runs of branches that share `least` tokens or more before any predicts a trained one, and how many they do."""
    untrained = [int(predicting(branch.sample)[0]) for branch in branches]
    joints = [
        min(branch.length - branch.new, *pair) for branch, pair in zip(branches[1:], pairwise(untrained), strict=True)
    ]
    cuts = [0, *(index + 1 for index, joint in enumerate(joints) if joint < least), len(branches)]
    return [(branches[low:high], min(joints[low : high - 1], default=0)) for low, high in pairwise(cuts) if high > low]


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
