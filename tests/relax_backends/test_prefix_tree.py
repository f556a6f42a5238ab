import numpy as np
import pytest
import torch

from relax_backends.kernels.tiled_attention import TiledAttention
from relax_backends.model.prefix_tree import PrefixTree
from relax_backends.trainer.packing import _branches, _fill_batches, model_input


def branching_sequences(random, count, longest):
    sequences = [np.array([1])]
    for _ in range(count):
        parent = sequences[random.integers(len(sequences))]
        # Ids above one byte, since the order of sequences is that of their bytes.
        tail = random.choice([1, 2, 256, 257], size=random.integers(1, longest))
        sequences.append(np.concatenate([parent[: random.integers(len(parent) + 1)], tail]))
    return sequences


def seen_by(mask):
    return [
        [key for key in range(lowest, node + 1) if node < mask.ends[key]]
        for node, lowest in zip(mask.nodes, mask.lowest, strict=True)
    ]


def prefixes(sequences):
    return {tuple(sequence[: end + 1]) for sequence in sequences for end in range(len(sequence))}


@pytest.mark.parametrize("seed", range(6))
def test_prefix_tree_nodes_are_prefixes_and_see_exactly_their_ancestors(seed):
    random = np.random.default_rng(seed)
    sequences = branching_sequences(random, 25, 4 if seed % 2 else 50)
    tree, ancestors = PrefixTree(sequences), {}
    assert len(tree) == len(prefixes(sequences))
    for sequence, path in zip(sequences, tree.paths, strict=True):
        assert tree.tokens[path].tolist() == sequence.tolist()
        assert tree.positions[path].tolist() == list(range(len(sequence)))
        ancestors |= {node: path[: index + 1].tolist() for index, node in enumerate(path)}
    for queries in (np.arange(len(tree)), np.flatnonzero(random.random(len(tree)) < 0.5)):
        assert seen_by(tree.mask(queries)) == [ancestors[node] for node in queries]
        assert seen_by(tree.mask(queries, 3)) == [ancestors[node][-3:] for node in queries]


def test_prefix_tree_image_tokens_see_all_of_their_image_and_no_later_text():
    tree = PrefixTree([np.array([5, 6, -9, -8, -7, -30, -29, 4])], bidirectional_media=True)
    assert [seen[-1] for seen in seen_by(tree.mask(np.arange(8)))] == [0, 1, 4, 4, 4, 6, 6, 7]
    assert seen_by(tree.mask(np.array([2, 4]), 2)) == [[1, 2, 3, 4], [3, 4]]


def test_prefix_tree_attention_cost_is_linear_in_the_pack():
    def scores_per_node(count):
        tree = PrefixTree([np.array([0] * 50 + [index + 1] * 100) for index in range(count)])
        tiled = TiledAttention(tree.mask(np.arange(len(tree))), torch.device("cpu"), torch.float32)
        return sum(mask.numel() for mask in tiled._masks) / len(tree)

    assert scores_per_node(200) < 1.2 * scores_per_node(10)


@pytest.mark.parametrize(("budget", "most"), [(1, None), (30, None), (30, 2), (10_000, None)])
def test_packing_keeps_every_sample_and_fills_batches_to_the_limits(sample_of, budget, most):
    samples = [sample_of([9], tokens) for tokens in branching_sequences(np.random.default_rng(0), 30, 12)]
    batches = [batch.samples for batch in _fill_batches(_branches(samples), budget, most)]
    assert sorted(id(sample) for batch in batches for sample in batch) == sorted(map(id, samples))
    for batch, following in zip(batches, [*batches[1:], None], strict=True):
        assert len(batch) <= (most or len(samples))
        assert len(batch) == 1 or len(prefixes(map(model_input, batch))) <= budget
        if following:
            assert len(batch) == most or len(prefixes(map(model_input, [*batch, following[0]]))) > budget
