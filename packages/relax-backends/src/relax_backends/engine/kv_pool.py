"""The memory behind the cache's slots."""

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import embedding_bag

from relax_backends.model.spec import ModelSpec
from relax_backends.model.tree_attention import to_device
from relax_core import Integers

# A CPU's allocator maps larger copies afresh each time, and touching their pages costs more than filling them.
_PIECE_BYTES = 4 << 20


class KvPool:
    """Keys and values for `capacity` tokens. A CPU commits the memory only as slots are first used."""

    def __init__(self, spec: ModelSpec, capacity: int) -> None:
        layers, self.heads, self._head_size = spec.cache_shape
        self.discard_slot = capacity
        """Where a token that is computed again, only for its logits, is written."""
        self._slots = capacity + 1
        shape = (layers, 2 * self.heads * self._slots, self._head_size)
        self._layers = torch.empty(shape, dtype=spec.dtype, device=spec.device).unbind()
        self._device = spec.device

    def locate(self, slots: Integers) -> Tensor:
        """The rows of `slots`, for `read` and `write` in every layer."""
        return to_device((np.arange(2 * self.heads)[:, None] * self._slots + slots.ravel()).ravel(), self._device)

    def layer(self, layer: int) -> Tensor:
        """A view of keys and values, as [2, heads, slots, head size]."""
        return self._layers[layer].view(2, self.heads, self._slots, self._head_size)

    def write(self, layer: int, rows: Tensor, key: Tensor, value: Tensor) -> None:
        """`key` and `value` are [heads, slots, head size]."""
        self._layers[layer].index_copy_(0, rows, torch.cat([key, value]).flatten(0, 1))

    def read(self, layer: int, rows: Tensor) -> tuple[Tensor, Tensor]:
        """Keys and values, each [heads, slots, head size]."""
        key, value = self._layers[layer].index_select(0, rows).view(2, self.heads, -1, self._head_size)
        return key, value

    def scores(self, layer: int, key_rows: Tensor, query: Tensor) -> Tensor:
        """Of queries [sets, queries, head size] with the keys at [sets, keys], as [sets, queries, keys]."""
        stored = self._layers[layer]
        set_bytes = max(key_rows.shape[1], 1) * self._head_size * stored.itemsize
        sets = max(_PIECE_BYTES // set_bytes, 1) if stored.is_cpu else len(query)
        pieces = zip(query.split(sets), key_rows.split(sets), strict=True)
        return torch.cat(
            [own @ stored.index_select(0, rows.flatten()).unflatten(0, rows.shape).mT for own, rows in pieces]
        )

    def weighted_sum(self, layer: int, value_rows: Tensor, weights: Tensor) -> Tensor:
        """Of the values at each row of `value_rows`, without a copy of them. Both are [sums, values]."""
        return embedding_bag(value_rows, self._layers[layer], mode="sum", per_sample_weights=weights)
