"""A version on the wire: frames that carry its manifest, and then a frame for each bucket."""

import os
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch
from torch import Tensor
from xxhash import xxh3_64_intdigest

from relax_dcs.buffers import HOST, allocate, checksum_for
from relax_dcs.delta import apply_delta, encode_delta
from relax_dcs.errors import ChangedError, TransferError
from relax_dcs.layout import Bucket, Layout
from relax_dcs.ranks import Reader, Source
from relax_dcs.ring import Header
from relax_dcs.route import Route, frame_bytes

MAX_MANIFEST_BYTES = 64 << 20
MAX_VERSION_BYTES = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")

_WHOLE = -1


def slot_bytes(layout: Layout) -> int:
    return max(layout.largest_bucket, 1 << 16)


def send_version(route: Route, source: Source, reader: Reader, *, delta: bool, check: Callable[[], None]) -> int:
    """Returns the bytes sent. With `delta`, every receiver has the base that `reader` reads too."""
    manifest = torch.frombuffer(bytearray(source.layout.manifest), dtype=torch.uint8)
    sent, signature = 0, xxh3_64_intdigest(source.layout.manifest) >> 1
    for chunk in manifest.split(route.slot_bytes):
        (slot := route.claim(check))[: len(chunk)] = chunk
        route.send(Header(len(chunk), _WHOLE, signature), slot)
        sent += frame_bytes(len(chunk))
    base = allocate(route.slot_bytes * delta)
    for number, bucket in enumerate(source.layout.buckets):
        slot = route.claim(check)
        if delta:
            reader.read_into(base[: bucket.size])
        header = Header(bucket.size, _WHOLE, read_bucket(source, number, reader, slot))
        if delta and (encoded := encode_delta(base[: bucket.size].numpy(), slot[: bucket.size].numpy())):
            header = header._replace(size=len(encoded[1]), changes=encoded[0])
            slot[: header.size] = torch.from_numpy(encoded[1])
        route.send(header, slot, announce=delta)
        sent += frame_bytes(header.size)
    route.flush(check)
    return sent


def read_bucket(source: Source, number: int, reader: Reader, slot: Tensor) -> int:
    """Returns its checksum. The first reading of a bucket is what later ones must match."""
    reader.read_into(data := slot[: source.layout.buckets[number].size])
    value = (checksum := checksum_for(data.device))(data)
    if number == len(source.checksums):
        source.checksums.append((checksum, value))
    first, expected = source.checksums[number]
    if (value if first is checksum else first(data)) != expected:
        raise ChangedError(f"the sender's tensors have changed since version {source.version}")
    return value


class Decoder:
    """A receiver's end. It holds a whole version only if asked to, for staging or as the base of the next delta."""

    def __init__(self) -> None:
        self._layout = Layout([], 0)
        self._whole = self._large = allocate(0)

    def tensors(
        self, route: Route, invite: Mapping[str, Any], *, keep: bool, check: Callable[[], None]
    ) -> Iterator[tuple[str, Tensor]]:
        """Each tensor once its bytes have matched their checksums. Without `keep`, it is valid until the next."""
        layout = self._read_manifest(route, invite["manifest_bytes"], check)
        held = layout.size if keep else max((entry.nbytes for entry in layout.entries), default=0)
        require_room(held)
        if len(self._whole) != layout.size * keep:
            self._whole = allocate(layout.size * keep)
        tensor = self._large
        sizes = [None if invite["as_deltas"] else bucket.size for bucket in layout.buckets]
        for bucket, frame in zip(layout.buckets, route.receive(sizes, check), strict=True):
            data = self._verified(bucket, *frame, keep=keep)
            for position, rows, offset in bucket.parts:
                entry = layout.entries[position]
                before, size = rows.start * entry.row_bytes, len(rows) * entry.row_bytes
                if keep:
                    tensor = self._whole[bucket.start + offset - before :]
                elif size == entry.nbytes:
                    tensor = data[offset:]
                else:
                    tensor = tensor if before else self._room_for(entry.nbytes, data.device)
                    tensor[before : before + size] = data[offset : offset + size]
                if rows.stop == entry.rows:
                    yield entry.name, entry.view(tensor)

    def _room_for(self, size: int, device: torch.device) -> Tensor:
        """For a tensor that spans buckets. Host memory is kept, since page faults cost more than the copy."""
        if device != HOST:
            return allocate(size, device)
        if len(self._large) < size:
            self._large = allocate(size)
        return self._large

    def _read_manifest(self, route: Route, size: int, check: Callable[[], None]) -> Layout:
        if size > MAX_MANIFEST_BYTES:
            raise TransferError(f"the names and shapes take {size} bytes, and {MAX_MANIFEST_BYTES} are allowed")
        frames = route.receive([min(route.slot_bytes, size - at) for at in range(0, size, route.slot_bytes)], check)
        chunks = [(header.checksum, payload.cpu().numpy().tobytes()) for header, payload in frames]
        manifest = b"".join(chunk for _, chunk in chunks)
        if xxh3_64_intdigest(manifest) >> 1 != chunks[0][0]:
            raise TransferError("the names and shapes did not match their checksum")
        if manifest != self._layout.manifest:
            self._layout = Layout.parse(manifest)
        return self._layout

    def _verified(self, bucket: Bucket, header: Header, payload: Tensor, *, keep: bool) -> Tensor:
        kept, data = self._whole[bucket.start : bucket.start + bucket.size], payload
        if header.changes != _WHOLE:
            apply_delta(kept.numpy(), header.changes, payload.numpy())
            data = kept
        elif keep:
            kept.copy_(payload)
        if len(data) != bucket.size or checksum_for(data.device)(data) != header.checksum:
            raise TransferError("the weights did not match their checksum")
        return data


def require_room(size: int) -> None:
    if size > MAX_VERSION_BYTES:
        raise TransferError(f"the weights do not fit in the receiver's host memory of {MAX_VERSION_BYTES} bytes")
