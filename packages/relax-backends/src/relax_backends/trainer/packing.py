"""Which samples share a micro-batch."""

from collections.abc import Sequence

import numpy as np

from relax_backends.model.prefix_tree import shared_length, tree_order
from relax_core import Sample
from relax_core.sample import Integers


def model_input(sample: Sample) -> Integers:
    """The tokens that the trained ones are predicted from. The last trained token is only a target."""
    return sample.tokens[: np.flatnonzero(sample.loss_mask)[-1]]


def pack(samples: Sequence[Sample], token_budget: int, max_samples: int | None = None) -> list[list[Sample]]:
    """Micro-batches whose prefix trees have at most `token_budget` nodes. A longer sample goes alone."""
    inputs = [model_input(sample) for sample in samples]
    batches: list[list[Sample]] = []
    nodes, previous = 0, np.empty(0, dtype=np.int64)
    for index in tree_order(inputs):
        nodes += len(inputs[index]) - shared_length(previous, inputs[index])
        if not batches or nodes > token_budget or len(batches[-1]) == max_samples:
            batches.append([])
            nodes = len(inputs[index])
        batches[-1].append(samples[index])
        previous = inputs[index]
    return batches
