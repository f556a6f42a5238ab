"""One version's bytes in host memory, in buckets that can be sent while later ones are being packed."""

import json
import threading
from collections.abc import Callable, Iterable, Iterator
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from xxhash import xxh3_64

from relax_dcs.errors import TransferError

ALIGNMENT = 64


class Bucket(NamedTuple):
    """The unit of transfer: a span of a block."""

    block: int
    capacity: int
    start: int
    stop: int


class Blocks(dict[int, Tensor]):
    """Numbered buffers that each hold whole tensors. Versions reuse them, as page faults cost more than the copy."""

    def reserve(self, block: int, capacity: int) -> Tensor:
        if block not in self or len(self[block]) != capacity:
            # Allocate with numpy, which asks the kernel for huge pages. Torch does not.
            self[block] = torch.from_numpy(np.empty(capacity, np.uint8))
        return self[block]

    def span(self, bucket: Bucket) -> Tensor:
        return self.reserve(bucket.block, bucket.capacity)[bucket.start : bucket.stop]


class Snapshot:
    """`manifest` and `checksum` are final once `complete`. The checksum covers every bucket, then the manifest."""

    def __init__(self, version: int, bucket_bytes: int, blocks: Blocks) -> None:
        self.version = version
        self.blocks = blocks
        self.buckets: list[Bucket] = []
        self.manifest = b""
        self.checksum = 0
        self.complete = False
        self.abandoned = False
        self._bucket_bytes = bucket_bytes
        self._changed = threading.Condition()
        self._hash = xxh3_64()
        self._filling = Bucket(0, 0, 0, 0)

    def pack(self, named_tensors: Iterable[tuple[str, Tensor]]) -> None:
        try:
            layout = [
                (name, str(tensor.dtype).removeprefix("torch."), tensor.shape, *self._append(tensor))
                for name, tensor in named_tensors
            ]
            self._seal()
            self.manifest = json.dumps({"version": self.version, "tensors": layout}).encode()
            self._hash.update(self.manifest)
            self.checksum = self._hash.intdigest()
            self.complete = True
        finally:
            with self._changed:
                self.abandoned = not self.complete
                self._changed.notify_all()

    def stream_buckets(self, check: Callable[[], None]) -> Iterator[Bucket]:
        """Yields each bucket as soon as it is packed. `check` is called while waiting, and raises to cancel."""
        position = 0
        while True:
            with self._changed:
                while position == len(self.buckets) and not self.complete and not self.abandoned:
                    self._changed.wait(0.1)
                    check()
                if self.abandoned:
                    raise TransferError("the sender could not read its tensors")
                if position == len(self.buckets):
                    return
            yield self.buckets[position]
            position += 1

    def _append(self, tensor: Tensor) -> tuple[int, int]:
        """Copy a tensor in, and return its block and offset."""
        size = tensor.nbytes + -tensor.nbytes % ALIGNMENT
        if self._filling.stop + size > self._filling.capacity or not self._filling.capacity:
            self._seal()
            self._filling = Bucket(self._filling.block + 1, max(size, self._bucket_bytes), 0, 0)
        block, capacity, _, offset = self._filling
        buffer = self.blocks.reserve(block, capacity)
        if size > tensor.nbytes:
            buffer[offset + tensor.nbytes : offset + size] = 0
        target = buffer[offset : offset + tensor.nbytes].view(tensor.dtype)
        # A tensor larger than a bucket goes in pieces, so that sending overlaps with copying.
        for start in range(0, size, self._bucket_bytes):
            stop = min(start + self._bucket_bytes, size)
            if stop - start == size:
                target.view(tensor.shape).copy_(tensor)
            else:
                tensor = tensor.reshape(-1)
                piece = slice(start // tensor.itemsize, stop // tensor.itemsize)
                target[piece].copy_(tensor[piece])
            self._filling = self._filling._replace(stop=offset + stop)
            if self._filling.stop - self._filling.start == self._bucket_bytes:
                self._seal()
        return block, offset

    def _seal(self) -> None:
        bucket = self._filling
        if bucket.stop > bucket.start:
            with self._changed:
                self.buckets.append(bucket)
                self._changed.notify_all()
            self._hash.update(self.blocks.span(bucket).numpy().data)
            self._filling = bucket._replace(start=bucket.stop)


def unpack(manifest: bytes, blocks: Blocks) -> tuple[int, list[tuple[str, Tensor]]]:
    """The version, and its tensors as views of `blocks`."""
    content = json.loads(manifest)
    tensors = []
    for name, dtype_name, shape, block, offset in content["tensors"]:
        dtype = getattr(torch, dtype_name)
        size = torch.Size(shape).numel() * dtype.itemsize
        data = blocks[block][offset : offset + size] if size else torch.empty(0, dtype=torch.uint8)
        tensors.append((name, data.view(dtype).view(shape)))
    return content["version"], tensors
