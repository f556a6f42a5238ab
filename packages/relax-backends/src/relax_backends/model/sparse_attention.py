"""A prefix tree's attention as one block-sparse kernel, through torch's FlexAttention."""

from collections.abc import Callable
from functools import cache
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.nn.attention.flex_attention import BlockMask, flex_attention

from relax_backends.model.prefix_tree import PrefixTree
from relax_backends.model.tree_attention import to_device

_BLOCK = 128


class SparseAttention:
    """As `TreeAttention`, for the queries of every node from `first` on. It copies no ancestor's keys."""

    def __init__(self, tree: PrefixTree, first: int, device: torch.device) -> None:
        self.key_nodes = np.arange(len(tree))
        # Pad, because the kernel evaluates the mask at every index of its last block.
        end = to_device(np.pad(tree.end, (0, -len(tree) % _BLOCK)), device)
        offset = torch.tensor(first, device=device)  # A Python int would be compiled in as a constant.

        def mask_mod(_batch: Tensor, _head: Tensor, query: Tensor, key: Tensor) -> Tensor:
            return (key <= query + offset) & (query + offset < end[key])

        touched, whole = visible_blocks(tree, first, _BLOCK)
        self._mask = BlockMask.from_kv_blocks(
            *_block_lists(touched & ~whole, device),
            *_block_lists(whole, device),
            BLOCK_SIZE=_BLOCK,
            mask_mod=mask_mod,
            seq_lengths=(len(tree) - first, len(tree)),
        )

    def __call__(self, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        kernel: Any = flex_attention if query.is_cpu else _compiled()
        output: Tensor = kernel(query[None], key[None], value[None], block_mask=self._mask, enable_gqa=True)
        return output[0].transpose(0, 1)


def visible_blocks(tree: PrefixTree, first: int, size: int) -> tuple[NDArray[np.bool_], NDArray[np.bool_]]:
    """[query blocks, key blocks]: where some query may see some key, and where all see all."""
    query_low, key_low = np.arange(first, len(tree), size)[:, None], np.arange(0, len(tree), size)
    query_high, key_high = query_low + size - 1, key_low + size - 1
    touched = (key_low <= query_high) & (query_low < np.maximum.reduceat(tree.end, key_low))
    return touched, (key_high <= query_low) & (query_high < np.minimum.reduceat(tree.end, key_low))


def _block_lists(blocks: NDArray[np.bool_], device: torch.device) -> tuple[Tensor, Tensor]:
    """For each row, how many blocks are set, and their columns ahead of the others."""
    counts, columns = blocks.sum(axis=1, dtype=np.int32), np.argsort(~blocks, axis=1, kind="stable").astype(np.int32)
    return to_device(counts, device)[None, None], to_device(columns, device)[None, None]


@cache
def _compiled() -> Callable[..., Any]:
    return torch.compile(flex_attention, dynamic=True)
