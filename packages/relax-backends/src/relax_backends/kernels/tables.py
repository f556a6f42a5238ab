"""What the attention kernels read besides the queries: the KV cache, and the tables that say who sees which keys."""

from dataclasses import dataclass
from typing import Any

import torch
from numpy.typing import NDArray
from torch import Tensor

KeysAndValues = tuple[Tensor, Tensor]
"""Each is [tokens, key heads, head size]."""

TILE_HEADER = 3
"""A tile starts with a row of the page table, and the first and the last-plus-one position to read there."""


def to_device(array: NDArray[Any], device: torch.device) -> Tensor:
    return torch.from_numpy(array).to(device, non_blocking=True)


def tile_members(heads: int, key_heads: int) -> int:
    """The most rows in a shared tile. A GPU kernel holds up to 64 query heads at once."""
    return max(2, min(16, 64 // (heads // key_heads)))


class KvCache:
    """Every layer's keys and values, with a slot for each token. A CPU commits memory only as slots are first used.

    The memory can be freed and allocated again. GPU kernels find it through `addresses`, which never moves, so a
    CUDA graph outlives the memory that it was captured with.
    """

    def __init__(self, layers: int, heads: int, head_size: int, dtype: torch.dtype, device: torch.device) -> None:
        self.heads, self._head_size, self._dtype = heads, head_size, dtype
        self.addresses = torch.zeros((layers, 2), dtype=torch.int64, device=device)
        self.layers: list[KeysAndValues] = []
        self.discard_slot = 0
        """A scratch slot for padding, and for cached tokens that are computed again only for their logits."""

    def allocate(self, capacity: int) -> None:
        shape, device = (capacity + 1, self.heads, self._head_size), self.addresses.device
        self.discard_slot = capacity
        # Separate tensors fit into the gaps that training leaves in the allocator.
        self.layers = [
            (
                torch.empty(shape, dtype=self._dtype, device=device),
                torch.empty(shape, dtype=self._dtype, device=device),
            )
            for _ in range(len(self.addresses))
        ]
        self.addresses.copy_(torch.tensor([[keys.data_ptr(), values.data_ptr()] for keys, values in self.layers]))

    def free(self) -> None:
        self.layers = []


@dataclass(frozen=True)
class DecodeTables:
    """Which slots each row of a decode step attends to, as int32 tensors.

    A tile is a range of one sequence's slots, followed by the rows that attend to it, and padded with -1.
    """

    page_table: Tensor
    """[sequences, positions]: each token's slot."""
    own: Tensor
    """[rows, TILE_HEADER + 1]: for each row in order, the tile that it reads alone, which ends with its new token."""
    shared: Tensor
    """[tiles, TILE_HEADER + members]: prompts that several rows read together. A row whose own tile starts at
    position p > 0 is in exactly one of these, which ends at p."""
