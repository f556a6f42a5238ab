"""Token sequences merged so that each distinct prefix appears once."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from relax_core import Floats, Integers


def tree_order(sequences: Sequence[NDArray[Any]]) -> list[int]:
    """An order in which sequences that share a prefix are neighbours."""
    return sorted(range(len(sequences)), key=lambda index: sequences[index].tobytes())


def shared_length(first: NDArray[Any], second: NDArray[Any]) -> int:
    length = min(len(first), len(second))
    differences = np.flatnonzero(first[:length] != second[:length])
    return int(differences[0]) if len(differences) else length


def continues_media(keys: Integers) -> NDArray[np.bool_]:
    """For each of these `token_keys`, whether it and the one before it are placeholders of one item."""
    return np.concatenate([[False], (keys[:-1] < -1) & (keys[1:] == keys[:-1] + 1)])


@dataclass(frozen=True)
class TreeMask:
    """Query q sees node k exactly when `lowest[q] <= k <= nodes[q] < ends[k]`. `nodes` never fall."""

    nodes: Integers
    lowest: Integers
    ends: Integers


class PrefixTree:
    """Nodes are numbered depth first, so node i is node j or its ancestor exactly when i <= j < end[i].

    With `bidirectional_media`, the tokens of an image all see each other. No sequence may then end inside one.
    With `keys`, one for each token, sequences share a prefix only as far as those are equal.
    """

    def __init__(
        self,
        sequences: Sequence[Integers],
        *,
        bidirectional_media: bool = False,
        keys: Sequence[NDArray[Any]] | None = None,
    ) -> None:
        keys = keys or sequences
        self._bidirectional_media = bidirectional_media
        empty = np.empty(0, dtype=np.int64)
        self.paths = [empty] * len(sequences)
        """For each sequence, the node of each of its tokens."""
        most = sum(map(len, sequences))
        tokens, positions, end = (np.empty(most, dtype=np.int64) for _ in range(3))
        size, previous, path = 0, empty, empty
        for index in tree_order(keys):
            sequence = sequences[index]
            shared = shared_length(previous, keys[index]) if size else 0
            new = np.arange(size, size + len(sequence) - shared)
            size += len(new)
            self.paths[index] = path = np.concatenate([path[:shared], new])
            tokens[new], positions[new] = sequence[shared:], np.arange(shared, len(sequence))
            end[path] = size
            previous = keys[index]
        self.tokens, self.positions, self.end = tokens[:size], positions[:size], end[:size]

    def __len__(self) -> int:
        return len(self.tokens)

    def merge(self, values: Sequence[Floats]) -> Floats:
        """Each sequence's [rows, tokens], which must agree on shared prefixes, as [rows, nodes]."""
        merged = np.empty((len(values[0]), len(self)), dtype=np.float32)
        for path, own in zip(self.paths, values, strict=True):
            merged[:, path] = own[:, : len(path)]
        return merged

    def ancestors(self, distance: int) -> Integers:
        """Each node's ancestor that many tokens before it, or -1."""
        found = np.full(len(self), -1)
        for path in self.paths:
            found[path[distance:]] = path[: max(0, len(path) - distance)]
        return found

    def mask(self, queries: Integers, window: int = 0) -> TreeMask:
        """What the ascending nodes `queries` attend to: the last `window` tokens, or with 0 all of them."""
        nodes = queries
        if self._bidirectional_media:
            # A token of an image sees what the image's last one sees.
            last_nodes = np.flatnonzero(~np.append(continues_media(self.tokens)[1:], False))
            nodes = last_nodes[np.searchsorted(last_nodes, queries)]
        lowest = self.ancestors(window - 1)[queries].clip(min=0) if window else np.zeros_like(queries)
        return TreeMask(nodes, lowest, self.end)
