"""Tree attention from torch's masked attention, a tile of queries at a time."""

from contextlib import nullcontext

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional
from torch.nn.attention import SDPBackend, sdpa_kernel

from relax_backends.kernels.shapes import AttentionShape
from relax_backends.kernels.tables import to_device
from relax_backends.model.prefix_tree import TreeMask


def attention(
    shape: AttentionShape, query: Tensor, key: Tensor, value: Tensor, mask: Tensor, sinks: Tensor | None
) -> Tensor:
    """Attention on [batch, tokens, heads, head size]. `mask` is True or 0 where a key is seen, or False or -inf."""
    is_plain = sinks is None and not shape.softcap
    query, key, value = (part.transpose(1, 2) for part in (query, key, value))
    if not (query.is_cpu and is_plain):
        # The CUDA kernel that takes a mask wants as many key heads as query heads.
        key, value = (part.repeat_interleave(query.shape[1] // part.shape[1], dim=1) for part in (key, value))
    if is_plain:
        # Leave out cuDNN, which spends a large part of a second on each new shape.
        with nullcontext() if query.is_cpu else sdpa_kernel([SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]):
            return functional.scaled_dot_product_attention(
                query, key, value, mask, scale=shape.scale, enable_gqa=query.is_cpu
            ).transpose(1, 2)
    scores = (query @ key.mT).float() * shape.scale
    if shape.softcap:
        scores = shape.softcap * torch.tanh(scores / shape.softcap)
    scores = scores.masked_fill(~mask, -torch.inf) if mask.dtype is torch.bool else scores + mask
    if sinks is not None:
        scores = torch.cat([scores, sinks.float()[:, None, None].expand(*scores.shape[:-1], 1)], dim=-1)
    return (scores.softmax(-1)[..., : key.shape[2]].to(value.dtype) @ value).transpose(1, 2)


class TiledAttention:
    """Built once for a forward pass, and used by every layer with its window.

    A tile reads only its first query's ancestors and the nodes that it spans. So the cost follows the length of a
    sequence, not the size of the tree.
    """

    def __init__(self, mask: TreeMask, device: torch.device, dtype: torch.dtype) -> None:
        every = np.arange(len(mask.ends))
        depths = every - np.bincount(mask.ends, minlength=len(every)).cumsum()[: len(every)]
        # Deep trees get larger tiles, as each tile holds a copy of its ancestors' keys.
        self._size = max(128, int(depths.max()) // 8)
        listed, self._masks = [], []
        for start in range(0, len(mask.nodes), self._size):
            nodes, lowest = (part[start : start + self._size, None] for part in (mask.nodes, mask.lowest))
            keys = every[lowest.min() : nodes.max() + 1]
            listed.append(keys := keys[mask.ends[keys] > nodes[0]])
            unseen = to_device((keys < lowest) | (nodes < keys) | (mask.ends[keys] <= nodes), device)
            self._masks.append(torch.zeros_like(unseen, dtype=dtype).masked_fill_(unseen, -torch.inf))
        self.key_nodes = np.concatenate(listed)
        """The node whose key and value must be at each index of the tensors given to `__call__`."""

    def __call__(
        self, shape: AttentionShape, query: Tensor, key: Tensor, value: Tensor, sinks: Tensor | None
    ) -> Tensor:
        # Use split, because the backward pass of each slice would allocate a tensor the size of the whole.
        counts = [mask.shape[1] for mask in self._masks]
        queries, keys, values = (
            query[None].split(self._size, 1),
            key[None].split(counts, 1),
            value[None].split(counts, 1),
        )
        tiles = zip(queries, keys, values, self._masks, strict=True)
        return torch.cat([attention(shape, *tile, sinks) for tile in tiles], 1)[0]
