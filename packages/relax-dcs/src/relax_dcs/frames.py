"""The wire format of a snapshot: a header and a payload for each bucket, then for the manifest."""

import os
from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor
from xxhash import xxh3_64

from relax_dcs.channel import Channel, Transfer
from relax_dcs.delta import apply_delta, encode_delta
from relax_dcs.errors import TransferError
from relax_dcs.snapshot import Blocks, Bucket, Snapshot

# A header is seven uint64s: the kind, the payload's size, a detail, and the bucket's four fields.
# The detail is the number of changed words for a delta, and the version's checksum for the manifest.
_FULL, _DELTA, _MANIFEST = range(3)
_HEADER_WORDS = 7
_MAX_IN_FLIGHT = 8

MAX_MANIFEST_BYTES = 64 << 20
MAX_VERSION_BYTES = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")  # A version is staged in host memory.


def send_snapshot(channel: Channel, snapshot: Snapshot, base: Snapshot | None, check: Callable[[], None]) -> int:
    """Returns the bytes broadcast. Given the `base` that every receiver has staged, sends deltas against it."""

    def send(kind: int, payload: Tensor, detail: int, bucket: Bucket) -> int:
        header = torch.from_numpy(np.array([kind, len(payload), detail, *bucket], np.uint64).view(np.uint8))
        channel.drain(check, keep=_MAX_IN_FLIGHT)
        channel.broadcast(header)
        if len(payload):
            channel.broadcast(payload)
        return len(header) + len(payload)

    sent = 0
    known = set(base.buckets) if base else set()
    for bucket in snapshot.stream_buckets(check):
        data = snapshot.blocks.span(bucket)
        if base and bucket in known and (delta := encode_delta(base.blocks.span(bucket).numpy(), data.numpy())):
            sent += send(_DELTA, torch.from_numpy(delta[1]), delta[0], bucket)
        else:
            sent += send(_FULL, data, 0, bucket)
    manifest = torch.frombuffer(bytearray(snapshot.manifest), dtype=torch.uint8)
    sent += send(_MANIFEST, manifest, snapshot.checksum, Bucket(0, 0, 0, 0))
    channel.drain(check)
    return sent


def receive_snapshot(channel: Channel, blocks: Blocks, check: Callable[[], None]) -> bytes:
    """Stage a version in `blocks`, and return its manifest once all of it has matched the checksum."""
    digest = xxh3_64()

    def receive(size: int) -> Transfer:
        return channel.broadcast(torch.empty(size, dtype=torch.uint8, device="cpu"))

    def finish_bucket(bucket: Bucket, changes: int | None, payload: Transfer | None) -> None:
        data = blocks.span(bucket).numpy()
        if payload:
            channel.wait(payload, check)
            if changes is not None:
                apply_delta(data, changes, payload.host.numpy())
        digest.update(data.data)

    header = receive(8 * _HEADER_WORDS)
    previous, staged = None, 0
    while True:
        channel.wait(header, check)
        kind, size, detail, *fields = header.host.numpy().view(np.uint64).tolist()
        if kind == _MANIFEST:
            break
        bucket = Bucket(*fields)
        _check_bucket(kind, size, bucket, staged)
        staged += bucket.stop - bucket.start
        payload = channel.broadcast(blocks.span(bucket)) if kind == _FULL else receive(size) if size else None
        header = receive(8 * _HEADER_WORDS)
        # Hash the previous bucket now, so that hashing overlaps the next transfer.
        if previous:
            finish_bucket(*previous)
        previous = (bucket, detail if kind == _DELTA else None, payload)
    if size > MAX_MANIFEST_BYTES:
        raise TransferError(f"the tensors' names and shapes take {size} bytes, and {MAX_MANIFEST_BYTES} are allowed")
    last = receive(size)
    if previous:
        finish_bucket(*previous)
    channel.wait(last, check)
    manifest = last.host.numpy().tobytes()
    digest.update(manifest)
    if digest.intdigest() != detail:
        raise TransferError("the weights did not match their checksum")
    return manifest


def _check_bucket(kind: int, size: int, bucket: Bucket, staged: int) -> None:
    """Validates a header before memory is allocated for it. `staged` is the size of the earlier buckets."""
    length = bucket.stop - bucket.start
    size_fits = size == length if kind == _FULL else kind == _DELTA and size < length
    if not (size_fits and bucket.start < bucket.stop <= bucket.capacity):
        raise TransferError("a frame's header is malformed")
    if max(staged + length, bucket.capacity) > MAX_VERSION_BYTES:
        raise TransferError(f"the weights do not fit in the receiver's host memory of {MAX_VERSION_BYTES} bytes")
