"""Tree attention from torch's masked attention, a tile of nodes at a time."""

from collections.abc import Iterable
from contextlib import nullcontext

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional
from torch.nn.attention import SDPBackend, sdpa_kernel

from relax_backends.kernels.tables import to_device
from relax_backends.model.prefix_tree import Tile


def attention(query: Tensor, key: Tensor, value: Tensor, mask: Tensor) -> Tensor:
    """Masked attention on [batch, tokens, heads, head size]."""
    if not query.is_cpu:
        # The CUDA kernel that takes a mask wants as many key heads as query heads.
        key, value = (part.repeat_interleave(query.shape[2] // part.shape[2], dim=2) for part in (key, value))
    # Leave out cuDNN, which spends a large part of a second on each new shape.
    with nullcontext() if query.is_cpu else sdpa_kernel([SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]):
        query, key, value = (part.transpose(1, 2) for part in (query, key, value))
        return functional.scaled_dot_product_attention(query, key, value, mask, enable_gqa=query.is_cpu).transpose(
            1, 2
        )


class TiledAttention:
    """Built once for a forward pass and used by every layer."""

    def __init__(self, tiles: Iterable[Tile], device: torch.device, dtype: torch.dtype) -> None:
        listed = list(tiles)
        self.key_nodes = np.concatenate([tile.keys for tile in listed])
        """The node whose key and value must be at each index of the tensors given to `__call__`."""
        self._query_counts = [len(tile.visible) for tile in listed]
        self._key_counts = [len(tile.keys) for tile in listed]
        hidden = [to_device(~tile.visible, device) for tile in listed]
        self._masks = [torch.zeros_like(mask, dtype=dtype).masked_fill_(mask, -torch.inf) for mask in hidden]

    def __call__(self, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        # Use split, because the backward pass of each slice would allocate a tensor the size of the whole.
        queries = query[None].split(self._query_counts, dim=1)
        keys, values = key[None].split(self._key_counts, dim=1), value[None].split(self._key_counts, dim=1)
        return torch.cat([attention(*tile) for tile in zip(queries, keys, values, self._masks, strict=True)], 1)[0]
