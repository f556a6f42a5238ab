"""What the engine's kernels read besides their inputs: the caches, and the tables that say who reads which part."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import accumulate
from typing import Any

import torch
from numpy.typing import NDArray
from torch import Tensor

from relax_backends.hardware import on_huge_pages
from relax_backends.kernels.shapes import AttentionShape, RecurrentShape

KeysAndValues = tuple[Tensor, Tensor]
"""Each is [tokens, key heads, head size]."""

TILE_HEADER = 3
"""A tile starts with a row of the page table, and the first and the last-plus-one position to read there."""


def to_device(array: NDArray[Any], device: torch.device) -> Tensor:
    return torch.from_numpy(array).to(device, non_blocking=True)


def tile_members(shapes: Sequence[AttentionShape]) -> int:
    """The most rows in a shared tile. A GPU kernel holds up to 64 query heads at once."""
    return max(2, min([16, *(64 // (shape.heads // shape.cached.key_heads) for shape in shapes)]))


class KvCache:
    """Every layer's keys and values, with a slot for each token. A CPU commits memory only as slots are first used.

    The memory can be freed and allocated again. GPU kernels find it through `addresses`, which never moves, so a
    CUDA graph outlives the memory that it was captured with.
    """

    def __init__(self, shapes: Sequence[AttentionShape], dtype: torch.dtype, device: torch.device) -> None:
        self._shapes, self._dtype = shapes, dtype
        self.addresses = torch.zeros((len(shapes), 2), dtype=torch.int64, device=device)
        self.layers: list[KeysAndValues] = []
        """A latent layer has one tensor in both places."""
        self.discard_slot = 0
        """A scratch slot for padding, and for cached tokens that are computed again."""

    def allocate(self, capacity: int) -> None:
        self.discard_slot, self.layers = capacity, []
        # Separate tensors fit into the gaps that training leaves in the allocator.
        for shape in self._shapes:
            size, device = (capacity + 1, shape.cached.key_heads, shape.cached.size), self.addresses.device
            parts = [torch.empty(size, dtype=self._dtype, device=device) for _ in range(1 if shape.latent_size else 2)]
            self.layers.append((parts[0], parts[-1]))
        addresses = [states.data_ptr() for layer in self.layers for states in layer]
        self.addresses.copy_(torch.tensor(addresses, dtype=torch.int64).view(-1, 2))

    def free(self) -> None:
        self.layers = []


class StateCache:
    """The float32 states of all recurrent layers, with a row for each sequence. It is found as a `KvCache` is."""

    def __init__(self, shapes: Sequence[RecurrentShape], device: torch.device) -> None:
        self._shapes = shapes
        # Each layer's part of a row begins at a multiple of 64 bytes.
        *self.offsets, self.width = accumulate((-(-math.prod(shape.state) // 16) * 16 for shape in shapes), initial=0)
        self.address = torch.zeros(1, dtype=torch.int64, device=device)
        self.allocate(0)

    def allocate(self, rows: int) -> None:
        self.rows = on_huge_pages(self.address.new_empty((rows, self.width), dtype=torch.float32))
        self.address.fill_(self.rows.data_ptr())

    def layer(self, index: int) -> Tensor:
        """[rows, *state], as a view."""
        state = self._shapes[index].state
        return self.rows.narrow(1, self.offsets[index], math.prod(state)).view(-1, *state)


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
    position p > 0 is in exactly one of these, which ends at p. A layer with a window reads only the end of each
    row's sequence, and shares nothing."""
