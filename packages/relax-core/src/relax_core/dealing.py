"""Which of a step's samples each data-parallel rank works on. It needs only their outlines."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

import numpy as np

from relax_core.sample import Group, Sample

BusSampler = Literal["group", "rank-aware", "sequential"]

_TOLERATED_IMBALANCE = 0.05
"""Splitting a group has its row read twice, and its prompt computed twice."""


class Item(NamedTuple):
    """What a rank takes of one group, as places among the group's samples."""

    row: Any
    samples: list[int]
    """Those that belong to the update, and that the loss weighs each other against."""
    own: list[int]
    """Those of them that this rank computes."""


Deal = list[list[Item]]
"""For each rank, in the order of the groups."""


@dataclass(frozen=True)
class Hand:
    """A rank's items, once it has read them."""

    groups: list[Group]
    samples: list[Sample]
    own: list[Sample]


def deal(
    groups: Sequence[Group], samples: Sequence[Sample], computed: Collection[Sample], ranks: int, sampler: BusSampler
) -> Deal:
    """Share out the `computed` ones of `samples`. A group that has none goes to no rank."""
    wanted = set(computed)
    units = [own for group in groups if (own := [sample for sample in group.samples if sample in wanted])]
    hands = [units[rank::ranks] for rank in range(ranks)] if sampler == "sequential" else _balanced(units, ranks)
    if sampler == "rank-aware":
        _even_out(hands)
    places = {sample: (at, index) for at, group in enumerate(groups) for index, sample in enumerate(group.samples)}
    in_update: dict[int, list[int]] = {}
    for at, index in map(places.__getitem__, samples):
        in_update.setdefault(at, []).append(index)
    dealt = []
    for hand in hands:
        own_places: dict[int, list[int]] = {}
        for at, index in sorted(places[sample] for unit in hand for sample in unit):
            own_places.setdefault(at, []).append(index)
        dealt.append([Item(groups[at].row, in_update[at], own) for at, own in own_places.items()])
    return dealt


def to_every_rank(groups: Sequence[Group], samples: Sequence[Sample], ranks: int) -> Deal:
    return deal(groups, samples, samples, 1, "sequential") * ranks


def hand_of(items: Sequence[Item], groups: Sequence[Group]) -> Hand:
    """`groups` are those at the items' rows."""
    pairs = list(zip(items, groups, strict=True))
    samples = [group.samples[index] for item, group in pairs for index in item.samples]
    own = {group.samples[index] for item, group in pairs for index in item.own}
    return Hand(list(groups), samples, [sample for sample in samples if sample in own])


def _tokens(samples: Sequence[Sample]) -> int:
    return sum(len(sample.loss_mask) for sample in samples)


def _balanced(units: Sequence[list[Sample]], ranks: int) -> list[list[list[Sample]]]:
    """The longest first, each to the rank that has the fewest tokens."""
    hands: list[list[list[Sample]]] = [[] for _ in range(ranks)]
    loads = np.zeros(ranks, dtype=np.int64)
    for unit in sorted(units, key=_tokens, reverse=True):
        hands[lightest := loads.argmin()].append(unit)
        loads[lightest] += _tokens(unit)
    return hands


def _even_out(hands: list[list[list[Sample]]]) -> None:
    """Move samples from the fullest rank to the emptiest, several of one group at a time. A pair stays together."""
    loads = np.array([sum(map(_tokens, hand)) for hand in hands])
    mean = loads.mean()
    while loads[source := int(loads.argmax())] > (1 + _TOLERATED_IMBALANCE) * mean:
        target = int(loads.argmin())
        gap, wanted = loads[source] - loads[target], min(loads[source] - mean, mean - loads[target])
        splittable = [unit for unit in hands[source] if len(unit) > 1 and unit[0].pair_id is None]
        unit = next((unit for unit in splittable if min(_tokens([sample]) for sample in unit) < gap), None)
        if unit is None:
            return
        unit.sort(key=lambda sample: -len(sample.loss_mask))
        moved = [unit.pop()]
        while len(unit) > 1 and _tokens([*moved, unit[-1]]) <= wanted:
            moved.append(unit.pop())
        hands[target].append(moved)
        loads[source] -= _tokens(moved)
        loads[target] += _tokens(moved)
