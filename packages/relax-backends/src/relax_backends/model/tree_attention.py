"""Attention in which each node of a prefix tree sees its ancestors and itself."""

from collections.abc import Callable, Iterable
from functools import cache
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.nn import functional
from torch.nn.attention.flex_attention import BlockMask, flex_attention

from relax_backends.model.prefix_tree import PrefixTree, Tile

_BLOCK = 128


def to_device(array: NDArray[Any], device: torch.device) -> Tensor:
    return torch.from_numpy(array).to(device, non_blocking=True)


def additive_mask(visible: NDArray[np.bool_], device: torch.device, dtype: torch.dtype) -> Tensor:
    return torch.zeros(visible.shape, device=device, dtype=dtype).masked_fill_(to_device(~visible, device), -torch.inf)


class TreeAttention:
    """Built once for a forward pass and used by every layer."""

    def __init__(self, tiles: Iterable[Tile], device: torch.device, dtype: torch.dtype) -> None:
        listed = list(tiles)
        self.key_nodes = np.concatenate([tile.keys for tile in listed])
        """The node whose key and value must be at each index of the tensors given to `__call__`."""
        self._query_counts = [len(tile.visible) for tile in listed]
        self._key_counts = [len(tile.keys) for tile in listed]
        self._masks = [additive_mask(tile.visible, device, dtype) for tile in listed]

    def __call__(self, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        """Inputs are [heads, queries or key nodes, head size]. The result is [queries, heads, head size]."""
        if not query.is_cpu:
            # The CUDA kernel that takes a mask wants as many key heads as query heads.
            key, value = (tensor.repeat_interleave(len(query) // len(key), dim=0) for tensor in (key, value))
        # Use split, because the backward pass of each slice would allocate a tensor the size of the whole.
        queries = query[None].split(self._query_counts, dim=2)
        keys, values = key[None].split(self._key_counts, dim=2), value[None].split(self._key_counts, dim=2)
        outputs = [
            functional.scaled_dot_product_attention(q, k, v, mask, enable_gqa=query.is_cpu)
            for q, k, v, mask in zip(queries, keys, values, self._masks, strict=True)
        ]
        return torch.cat([output.transpose(1, 2) for output in outputs], dim=1).squeeze(0)


class SparseAttention:
    """`TreeAttention` as one block-sparse FlexAttention kernel, for the nodes from `first` on. It copies no keys."""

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
