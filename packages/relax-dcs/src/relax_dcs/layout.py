"""Where a version's tensors lie in one flat run of bytes, and how that run is cut into buckets."""

import json
import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple, Self

import torch
from torch import Tensor

ALIGNMENT = 64

# Buckets are pipelined, and each end holds a few. So a small model is cut finer than `bucket_bytes` asks.
_MIN_BUCKETS = 32
_MIN_BUCKET_BYTES = 1 << 20


def aligned(size: int) -> int:
    return size + -size % ALIGNMENT


class Entry(NamedTuple):
    name: str
    dtype: torch.dtype
    shape: tuple[int, ...]

    @property
    def rows(self) -> int:
        return self.shape[0] if self.shape else 1

    @property
    def row_bytes(self) -> int:
        return math.prod(self.shape[1:]) * self.dtype.itemsize

    @property
    def nbytes(self) -> int:
        return self.rows * self.row_bytes

    def view(self, data: Tensor) -> Tensor:
        """The tensor whose bytes begin `data`."""
        return data[: self.nbytes].view(self.dtype).view(self.shape)


class Part(NamedTuple):
    """Some rows of the tensor at `position` in the version, stored from `offset` in their bucket."""

    position: int
    rows: range
    offset: int


@dataclass
class Bucket:
    start: int
    size: int
    parts: list[Part]


class Layout:
    """Every peer works out the same buckets from the `manifest`. A tensor larger than a bucket is cut by rows."""

    def __init__(self, entries: Sequence[Entry], bucket_bytes: int) -> None:
        self.entries = entries
        self.size = sum(aligned(entry.nbytes) for entry in entries)
        tensors = [(name, str(dtype).removeprefix("torch."), shape) for name, dtype, shape in entries]
        self.manifest = json.dumps({"bucket_bytes": bucket_bytes, "tensors": tensors}).encode()
        self.buckets = [Bucket(0, 0, [])]
        limit = min(bucket_bytes, max(self.size // _MIN_BUCKETS, _MIN_BUCKET_BYTES))
        for position, entry in enumerate(entries):
            for rows in _cut(entry, limit):
                size, last = aligned(len(rows) * entry.row_bytes), self.buckets[-1]
                if last.size and last.size + size > limit:
                    self.buckets.append(last := Bucket(last.start + last.size, 0, []))
                last.parts.append(Part(position, rows, last.size))
                last.size += size

    @classmethod
    def parse(cls, manifest: bytes) -> Self:
        content = json.loads(manifest)
        entries = [Entry(name, getattr(torch, dtype), tuple(shape)) for name, dtype, shape in content["tensors"]]
        return cls(entries, content["bucket_bytes"])

    @property
    def largest_bucket(self) -> int:
        return max(bucket.size for bucket in self.buckets)


def _cut(entry: Entry, limit: int) -> list[range]:
    if entry.nbytes <= limit:
        return [range(entry.rows)]
    # Cut only at aligned offsets, so that no padding comes between the parts.
    unit = ALIGNMENT // math.gcd(entry.row_bytes, ALIGNMENT)
    step = max(limit // (unit * entry.row_bytes), 1) * unit
    return [range(first, min(first + step, entry.rows)) for first in range(0, entry.rows, step)]
