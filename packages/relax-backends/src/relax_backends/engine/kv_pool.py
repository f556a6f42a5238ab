"""The tensors of the KV cache. A slot holds one token's keys and values."""

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import embedding_bag

from relax_backends.model.spec import ModelSpec
from relax_backends.model.tree_attention import to_device
from relax_core import Integers

# The CPU allocator maps new pages for each larger copy, and the page faults cost more than the copy.
_CHUNK_BYTES = 4 << 20


class KvPool:
    """Keys and values for `capacity` tokens. A CPU commits the memory only as slots are first used."""

    def __init__(self, spec: ModelSpec, capacity: int) -> None:
        layers, self.heads, self._head_size = spec.cache_shape
        self.discard_slot = capacity
        """A scratch slot for tokens that are already cached, and are computed again only for their logits."""
        self._slots = capacity + 1
        shape = (layers, 2 * self.heads * self._slots, self._head_size)
        self._layers = torch.empty(shape, dtype=spec.dtype, device=spec.device).unbind()
        self._device = spec.device

    def locate(self, slots: Integers) -> Tensor:
        """The row indices of `slots`, which `read` and `write` take for any layer."""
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
        """Attention scores [sets, queries, keys] of `query` [sets, queries, head size] at `key_rows` [sets, keys]."""
        stored = self._layers[layer]
        set_bytes = max(key_rows.shape[1], 1) * self._head_size * stored.itemsize
        sets = max(_CHUNK_BYTES // set_bytes, 1) if stored.is_cpu else len(query)
        chunks = zip(query.split(sets), key_rows.split(sets), strict=True)
        return torch.cat(
            [part @ stored.index_select(0, rows.flatten()).unflatten(0, rows.shape).mT for part, rows in chunks]
        )

    def weighted_sum(self, layer: int, value_rows: Tensor, weights: Tensor) -> Tensor:
        """Weighted sums of the values at `value_rows`, without gathering them. Both inputs are [sums, values]."""
        return embedding_bag(value_rows, self._layers[layer], mode="sum", per_sample_weights=weights)
