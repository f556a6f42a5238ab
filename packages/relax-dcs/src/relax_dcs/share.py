"""The blocks of a version's tensors that one rank sends."""

import math
import threading
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, Self

import torch
from torch import Tensor

from relax_dcs.layout import Bucket, Entry, Layout, Part, aligned

Box = tuple[tuple[int, ...], tuple[int, ...]]
"""A block's first index in each dimension, and its shape."""


@dataclass(frozen=True)
class Shards:
    """This rank's blocks of a tensor, each with its first index in every dimension. They are sent as `dtype`.

    Over all ranks, the blocks cover the tensor once. A rank may have none.
    """

    shape: Sequence[int]
    dtype: torch.dtype
    blocks: Sequence[tuple[Sequence[int], Tensor]] = ()

    @classmethod
    def of(cls, tensor: Tensor, dtype: torch.dtype | None = None) -> Self:
        """From a DTensor. One that is not simply sharded or replicated is gathered, which is a collective."""
        from torch.distributed.tensor import Replicate, Shard

        sharded: Any = tensor.detach()
        mesh, start, shape = sharded.device_mesh, [0] * tensor.ndim, list(tensor.shape)
        if not all(type(placement) in (Shard, Replicate) for placement in sharded.placements):
            sharded = sharded.redistribute(placements=[Replicate()] * mesh.ndim)
        is_replica = False
        for placement, index, count in zip(sharded.placements, mesh.get_coordinate(), mesh.shape, strict=True):
            if placement.is_replicate():
                is_replica |= index > 0
                continue
            # As in `torch.chunk`, the last ranks may get less, or nothing.
            length = shape[placement.dim]
            first = min(index * (chunk := -(-length // count)), length)
            start[placement.dim] += first
            shape[placement.dim] = min(chunk, length - first)
        return cls(tensor.shape, dtype or tensor.dtype, [] if is_replica else [(start, sharded.to_local())])


class Piece(NamedTuple):
    """The rows of a rank's `block` that lie in `part`. They start at `offset` in the rank's segment of the bucket."""

    part: Part
    block: int
    rows: range
    shape: tuple[int, ...]
    offset: int
    size: int


def pieces(layout: Layout, bucket: Bucket, boxes: Sequence[Sequence[Box]]) -> Iterator[Piece]:
    """What a rank sends of `bucket`, given its blocks of each tensor. `rows` are counted in the whole tensor."""
    offset = 0
    for part in bucket.parts:
        for block, (start, shape) in enumerate(boxes[part.position]):
            if rows := range(max(start[0], part.rows.start), min(start[0] + shape[0], part.rows.stop)):
                size = aligned(len(rows) * math.prod(shape[1:]) * layout.entries[part.position].dtype.itemsize)
                yield Piece(part, block, rows, (len(rows), *shape[1:]), offset, size)
                offset += size


class Share:
    """Refers to the caller's tensors until `keep` copies them. `spare` is an earlier share, whose copies it reuses."""

    def __init__(self, spare: "Share | None" = None) -> None:
        self.entries: list[Entry] = []
        self.boxes: list[list[Box]] = []
        self._blocks: list[list[Tensor]] = []
        self._copies: dict[tuple[int, int], Tensor] = {}
        self._spare: dict[tuple[int, int], Tensor] = spare._spare | spare._copies if spare else {}
        self._lock = threading.Lock()

    def read(self, shards: Iterable[tuple[str, Shards]], *, copy: bool) -> None:
        for name, each in shards:
            entry, blocks = Entry(name, each.dtype, tuple(each.shape)), []
            for start, block in each.blocks:
                sides = zip(start, block.shape, entry.shape, strict=False)
                if not len(start) == block.ndim == len(entry.shape) or any(not 0 <= a <= c - b for a, b, c in sides):
                    raise ValueError(f"'{name}' of shape {entry.shape} has no block {tuple(block.shape)} at {start}.")
                if block.numel():
                    blocks.append((tuple(start) or (0,), torch.atleast_1d(block.detach())))
            self.entries.append(entry)
            self.boxes.append([(start, tuple(block.shape)) for start, block in blocks])
            self._blocks.append([block for _, block in blocks])
            if copy:
                self._copy(len(self.entries) - 1)

    def keep(self) -> None:
        with self._lock:
            for position in range(len(self.entries)):
                self._copy(position)

    def write(self, piece: Piece, target: Tensor) -> None:
        position = piece.part.position
        first = piece.rows.start - self.boxes[position][piece.block][0][0]
        with self._lock:
            target.copy_(self._blocks[position][piece.block][first : first + len(piece.rows)])

    def _copy(self, position: int) -> None:
        dtype, blocks = self.entries[position].dtype, self._blocks[position]
        for index, block in enumerate(blocks):
            if (position, index) not in self._copies:
                # Reuse memory, since page faults cost more than the copy.
                copy = self._spare.pop((position, index), None)
                if copy is None or (copy.dtype, copy.shape) != (dtype, block.shape):
                    copy = torch.empty(block.shape, dtype=dtype, device="cpu")
                blocks[index] = self._copies[position, index] = copy.copy_(block)
