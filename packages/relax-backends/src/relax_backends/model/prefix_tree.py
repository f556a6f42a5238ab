"""Token sequences merged so that each distinct prefix appears once."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from relax_core import Floats, Integers


def tree_order(sequences: Sequence[Integers]) -> list[int]:
    """An order in which sequences that share a prefix are neighbours."""
    return sorted(range(len(sequences)), key=lambda index: sequences[index].tobytes())


def shared_length(first: Integers, second: Integers) -> int:
    length = min(len(first), len(second))
    differences = np.flatnonzero(first[:length] != second[:length])
    return int(differences[0]) if len(differences) else length


@dataclass(frozen=True)
class Tile:
    """The attention of a run of query nodes: the key nodes that any of them sees, and the [queries, keys] mask."""

    keys: Integers
    visible: NDArray[np.bool_]


class PrefixTree:
    """Nodes are numbered depth first, so node i is node j or its ancestor exactly when i <= j < end[i]."""

    def __init__(self, sequences: Sequence[Integers]) -> None:
        empty = np.empty(0, dtype=np.int64)
        self.paths = [empty] * len(sequences)
        """For each sequence, the node of each of its tokens."""
        most = sum(map(len, sequences))
        tokens, positions, end, owner = (np.empty(most, dtype=np.int64) for _ in range(4))
        size, previous, path = 0, empty, empty
        for index in tree_order(sequences):
            sequence = sequences[index]
            shared = shared_length(previous, sequence)
            new = np.arange(size, size + len(sequence) - shared)
            size += len(new)
            self.paths[index] = path = np.concatenate([path[:shared], new])
            tokens[new], positions[new], owner[new] = sequence[shared:], np.arange(shared, len(sequence)), index
            end[path] = size
            previous = sequence
        self.tokens, self.positions, self.end, self._owner = tokens[:size], positions[:size], end[:size], owner[:size]

    def __len__(self) -> int:
        return len(self.tokens)

    def merge(self, values: Sequence[Floats]) -> Floats:
        """Each sequence's [rows, tokens], which must agree on shared prefixes, as [rows, nodes]."""
        merged = np.empty((len(values[0]), len(self)), dtype=np.float32)
        for path, own in zip(self.paths, values, strict=True):
            merged[:, path] = own[:, : len(path)]
        return merged

    def tiles(self, queries: Integers) -> Iterator[Tile]:
        """Split ascending queries into tiles. Each sees only its first node's ancestors and the nodes that it spans.

        So the cost of attention follows the length of a sequence, not the size of the tree.
        """
        # Deep trees get larger tiles, as each tile holds a copy of its ancestors' keys.
        size = max(128, int(self.positions.max()) // 8)
        for start in range(0, len(queries), size):
            run = queries[start : start + size]
            first, last = run[0], run[-1]
            ancestors = self.paths[self._owner[first]][: self.positions[first]]
            keys = np.concatenate([ancestors, np.arange(first, last + 1)])
            yield Tile(keys, (keys <= run[:, None]) & (run[:, None] < self.end[keys]))
