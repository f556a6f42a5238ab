import numpy as np
import pytest

from relax_core import Group, Prompt, Sample
from relax_core.dealing import deal, hand_of


def groups_of(lengths, *, pairs=False):
    groups = []
    for number, own in enumerate(lengths):
        samples = [Sample.from_prompt(Prompt(tokens=[0] * length), group_id=number) for length in own]
        for sample in samples:
            sample.pair_id = number if pairs else None
        groups.append(Group(number, samples, row=number))
    return groups


def hands(groups, ranks, sampler, computed=None):
    samples = [sample for group in groups for sample in group.samples]
    dealt = deal(groups, samples, samples if computed is None else computed, ranks, sampler)
    return [hand_of(items, [groups[item.row] for item in items]) for items in dealt]


def loads(dealt):
    return [sum(len(sample.tokens) for sample in hand.own) for hand in dealt]


def rows(dealt):
    return [[group.id for group in hand.groups] for hand in dealt]


@pytest.mark.parametrize("sampler", ["group", "rank-aware", "sequential"])
def test_deal_gives_each_computed_sample_to_one_rank_with_its_whole_group_beside_it(sampler):
    random = np.random.default_rng(0)
    for _ in range(50):
        groups = groups_of(random.integers(1, 99, (random.integers(1, 9), random.integers(1, 6))))
        computed = [sample for group in groups for sample in group.samples if random.random() < 0.7]
        dealt = hands(groups, int(random.integers(1, 7)), sampler, computed)
        assert sorted(id(sample) for hand in dealt for sample in hand.own) == sorted(map(id, computed))
        for hand in dealt:
            assert hand.samples == [sample for group in hand.groups for sample in group.samples]
            assert {group.id for group in hand.groups} == {sample.group_id for sample in hand.own}


def test_deal_does_what_each_samplers_name_says():
    groups = groups_of([[30, 30, 30, 30], [5, 5], [10, 10], [5, 5]])
    assert rows(hands(groups, 2, "sequential")) == [[0, 2], [1, 3]]
    assert rows(hands(groups, 2, "group")) == [[0], [1, 2, 3]]
    assert loads(hands(groups, 2, "rank-aware")) == [90, 70]


def test_deal_rank_aware_fills_more_ranks_than_groups_and_splits_few_of_many():
    assert loads(hands(groups_of([[10] * 8] * 2), 8, "rank-aware")) == [20] * 8
    many = groups_of(np.random.default_rng(0).lognormal(6, 0.5, (256, 1)).astype(int).repeat(8, axis=1))
    dealt = hands(many, 64, "rank-aware")
    assert max(loads(dealt)) < 1.06 * np.mean(loads(dealt))
    assert sum(map(len, rows(dealt))) < 1.2 * len(many)


def test_deal_never_splits_a_pair():
    assert loads(hands(groups_of([[50, 50], [1, 1]], pairs=True), 2, "rank-aware")) == [100, 2]
