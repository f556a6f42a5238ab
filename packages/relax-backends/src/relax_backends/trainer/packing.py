"""Packs samples into micro-batches under a token budget, and assigns the micro-batches to ranks."""

from bisect import bisect_left
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import Any

import numpy as np
from numpy.typing import NDArray

from relax_backends.model.media_tokens import token_keys
from relax_backends.model.prefix_tree import shared_length, tree_order
from relax_core import Integers, Sample


@dataclass(frozen=True)
class _Branch:
    """A sample or a pair in tree order, its nodes, and how many of them it does not share with the previous one."""

    samples: list[Sample]
    length: int
    new: int
    shareable: int = 0
    """How many tokens at its start may belong to a shared prefix."""


@dataclass(frozen=True)
class SharedPrefix:
    """The first `length` tokens of `sample`, which are computed once for all the `parts` that begin with them."""

    sample: Sample
    length: int
    parts: list["Part"]

    @property
    def samples(self) -> list[Sample]:
        return [s for part in self.parts for s in (part.samples if isinstance(part, SharedPrefix) else part)]


Part = SharedPrefix | list[Sample]
"""A shared prefix with the parts that continue it, or a micro-batch."""
Keys = Callable[[Sample], NDArray[Any]]
"""A key for each token of a sample's `model_input`. Samples share a prefix as far as their keys are equal."""
Agree = Callable[[int], int]
"""From the rounds that these samples need to those that all ranks will run, where others have samples of their own."""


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
    """`model_input` as `token_keys`, so that different media never count as a shared prefix."""
    return token_keys(sample.tokens, sample.media)[: len(model_input(sample))]


def pack_with_shared_prefixes(
    samples: Sequence[Sample], token_budget: int, max_samples: int | None = None, keys: Keys = input_keys
) -> list[Part]:
    """Micro-batches whose prefix trees have at most `token_budget` nodes. A longer sample or pair goes alone.

    A long untrained prefix that several micro-batches would repeat is computed only once.
    Shared prefixes count against the budget, but the micro-batches that continue them always get at least half of it.
    """
    # A shorter prefix is cheaper to repeat than to give a pass of its own.
    min_prefix = max(1, token_budget // 8)

    def parts_after(start: int, branches: Sequence[_Branch]) -> list[Part]:
        room = max(token_budget - start, token_budget // 2)
        parts: list[Part] = []
        nodes = 0
        for group, shared in _prefix_groups(branches, start + min_prefix):
            alone = group[0].length - start + sum(branch.new for branch in group[1:])
            added = sum(branch.new for branch in group)
            members = [sample for branch in group for sample in branch.samples]
            limit = max_samples or len(samples)
            last = parts[-1] if parts else None
            if isinstance(last, list) and nodes + added <= room and len(last) + len(members) <= limit:
                last.extend(members)
                nodes += added
            elif len(group) == 1 or (alone <= room and len(members) <= limit):
                parts.append(members)
                nodes = alone
            else:
                parts.append(SharedPrefix(members[0], shared, parts_after(shared, group)))
        return parts

    return parts_after(0, _branches(samples, keys))


def pack_for_ranks(
    samples: Sequence[Sample],
    ranks: int,
    token_budget: int,
    max_samples: int | None = None,
    *,
    flat_length: Callable[[Sample], int] | None = None,
    keys: Keys = input_keys,
    agree: Agree = int,
) -> list[list[list[Sample]]]:
    """Each rank's micro-batches, as `deal_to_ranks` gives them, with similar sizes in the same round.

    With `flat_length`, samples share no prefix, and each takes that many tokens of the budget.
    """
    branches = _unshared(samples, flat_length) if flat_length else _branches(samples, keys)

    def fill(budget: int) -> list[list[Sample]]:
        largest_first = sorted(_fill_batches(branches, budget, max_samples), key=lambda batch: -batch.nodes)
        return [batch.samples for batch in largest_first]

    return deal_to_ranks(fill, ranks, token_budget, agree)


def deal_to_ranks(
    fill: Callable[[int], list[list[Sample]]], ranks: int, token_budget: int, agree: Agree = int
) -> list[list[list[Sample]]]:
    """Each rank's share of the micro-batches that `fill` makes for a budget. All get equally many, some maybe empty.

    Ranks move in lockstep, and a round lasts as long as its largest micro-batch. So this takes the fewest rounds
    that the budget allows, and then the smallest budget that needs no more.
    """
    count = agree(-(-len(fill(token_budget)) // ranks)) * ranks
    batches = fill(bisect_left(range(token_budget), True, key=lambda budget: len(fill(budget)) <= count))
    batches += [[] for _ in range(count - len(batches))]
    return [batches[rank::ranks] for rank in range(ranks)]


def inseparable(samples: Sequence[Sample]) -> list[list[Sample]]:
    """The samples of each pair together, and every other one alone."""
    units: dict[tuple[bool, int], list[Sample]] = {}
    for index, sample in enumerate(samples):
        units.setdefault((False, index) if sample.pair_id is None else (True, sample.pair_id), []).append(sample)
    return list(units.values())


def _branches(samples: Sequence[Sample], keys: Keys = input_keys) -> list[_Branch]:
    """A pair takes the place of its first sample. What its others share with the neighbours is not counted."""
    units = inseparable(samples)
    inputs = [keys(unit[0]) for unit in units]
    branches: list[_Branch] = []
    previous = np.empty(0, dtype=np.int64)
    for index in tree_order(inputs):
        tokens, others = inputs[index], [keys(sample) for sample in units[index][1:]]
        common = [shared_length(tokens, other) for other in others]
        length = len(tokens) + sum(map(len, others)) - sum(common)
        shareable = min([*map(_shareable_length, units[index]), *common])
        shared = shared_length(previous, tokens) if branches else 0
        branches.append(_Branch(units[index], length, length - shared, shareable))
        previous = tokens
    return branches


def _prefix_groups(branches: Sequence[_Branch], min_shared: int) -> list[tuple[Sequence[_Branch], int]]:
    """Runs of branches that share at least `min_shared` untrained tokens, each with its shared length."""
    untrained = [branch.shareable for branch in branches]
    overlaps = [
        min(branch.length - branch.new, *pair) for branch, pair in zip(branches[1:], pairwise(untrained), strict=True)
    ]
    cuts = [0, *(index + 1 for index, overlap in enumerate(overlaps) if overlap < min_shared), len(branches)]
    return [
        (branches[low:high], min(overlaps[low : high - 1], default=0)) for low, high in pairwise(cuts) if high > low
    ]


def _shareable_length(sample: Sample) -> int:
    """A shared prefix ends before the first token that predicts a trained one, and never inside an image."""
    first = int(predicting(sample)[0])
    return min([first, *(int(item.positions[0]) for item in sample.media if first in item.positions)])


def _unshared(samples: Sequence[Sample], length: Callable[[Sample], int]) -> list[_Branch]:
    sized = [(unit, sum(map(length, unit))) for unit in inseparable(samples)]
    return [_Branch(unit, size, size) for unit, size in sorted(sized, key=lambda each: -each[1])]


def _fill_batches(branches: Sequence[_Branch], token_budget: int, max_samples: int | None) -> list[_Batch]:
    batches: list[_Batch] = []
    for branch in branches:
        is_full = batches and max_samples and len(batches[-1].samples) + len(branch.samples) > max_samples
        if not batches or batches[-1].nodes + branch.new > token_budget or is_full:
            batches.append(_Batch(list(branch.samples), branch.length))
        else:
            batches[-1].samples += branch.samples
            batches[-1].nodes += branch.new
    return batches
