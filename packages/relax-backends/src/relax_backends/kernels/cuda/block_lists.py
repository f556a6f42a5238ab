"""Which blocks of a tree's attention the kernels must not skip, and how the keys' gradient shares them out."""

from typing import NamedTuple

import numpy as np

from relax_backends.model.prefix_tree import TreeMask
from relax_core import Integers

_WANTED_PROGRAMS = 512
_SHORTEST_PIECE = 16


class Pieces(NamedTuple):
    table: Integers
    """[pieces, 4]: a key block, and its three offsets into the list. Piece p < blocks is the first of block p."""
    further: Integers
    """[blocks that were cut, 3]: each, and the first and the last-plus-one of its further pieces."""


def block_lists(
    mask: TreeMask, query_block: int, key_block: int, prefix_length: int, *, by_keys: bool
) -> tuple[Integers, Integers]:
    """A flat list of the key blocks that each query block sees, or the reverse, and the offsets into it.

    For block b, those from offset 2b to 2b + 1 need no mask, and those from 2b + 1 to 2b + 2 do. With a
    `prefix_length` the keys are the prefix's, and otherwise the tree's.
    """
    nodes, lowest = (part.reshape(-1, query_block) for part in (mask.nodes, mask.lowest))
    low, high = nodes[:, :1], nodes[:, -1:]
    first = np.arange(-prefix_length, 0 if prefix_length else len(mask.ends), key_block)
    touched, whole = lowest.min(axis=1, keepdims=True) < first + key_block, lowest.max(axis=1, keepdims=True) <= first
    if not prefix_length:
        ends = mask.ends.reshape(-1, key_block)
        touched &= (first <= high) & (low < ends.max(axis=1))
        whole &= (first + key_block - 1 <= low) & (high < ends.min(axis=1))
    touched, whole = (touched.T, whole.T) if by_keys else (touched, whole)
    listed = np.stack([whole, touched & ~whole], axis=1).reshape(-1, whole.shape[1])
    return np.append(np.nonzero(listed)[1], 0), np.concatenate([[0], listed.sum(axis=1).cumsum()])


def in_pieces(offsets: Integers, key_heads: int) -> Pieces:
    """Cuts the long lists of `block_lists`. Every query sees a shared prompt, whose few programs would end last."""
    starts, masked, ends = offsets[:-1:2], offsets[1::2], offsets[2::2]
    longest = max(_SHORTEST_PIECE, int(offsets[-1]) * key_heads // _WANTED_PROGRAMS)
    more = ((ends - starts - 1) // longest).clip(min=0)
    bounds, blocks = np.concatenate([[0], more.cumsum()]), np.arange(len(more))
    owners = np.concatenate([blocks, blocks.repeat(more)])
    turns = np.concatenate([0 * blocks, np.arange(bounds[-1]) - bounds[:-1].repeat(more) + 1])
    first = starts[owners] + turns * longest
    last = np.minimum(first + longest, ends[owners])
    further = np.stack([blocks, len(more) + bounds[:-1], len(more) + bounds[1:]], axis=1)
    return Pieces(np.stack([owners, first, masked[owners].clip(first, last), last], axis=1), further[more > 0])
