"""Attention in which each node of a prefix tree sees its ancestors and itself."""

from collections.abc import Iterable
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.nn import functional

from relax_backends.model.prefix_tree import Tile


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
