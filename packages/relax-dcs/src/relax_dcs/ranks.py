"""The sender's ranks. Each holds its own share of a version, and hands it to the leader a bucket at a time.

They talk over a process group of their own, from background threads, so a late joiner is served while they train.
"""

import json
import logging
import math
import threading
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from enum import IntEnum
from functools import cached_property

import torch
from torch import Tensor
from xxhash import xxh3_64_hexdigest

from relax_dcs.assembly import Assembly, require_covered
from relax_dcs.buffers import HOST, Checksum, allocate
from relax_dcs.channel import Channel
from relax_dcs.client import Client
from relax_dcs.errors import DcsError, RankError, SyncError
from relax_dcs.layout import Layout
from relax_dcs.process_group import meet
from relax_dcs.share import Box, Piece, Shards, Share, pieces

logger = logging.getLogger(__name__)


class _Command(IntEnum):
    BEGIN = 0
    SEND = 1
    END = 2
    STOP = 3


@dataclass(eq=False)
class Source:
    """A version, as the leader sees it. Version numbers may repeat, so sources are compared by identity."""

    version: int
    layout: Layout
    in_place: bool
    """The ranks read their callers' tensors, which training may have changed since."""
    checksums: list[tuple[Checksum, int]] = field(default_factory=list)
    """Of each bucket, from when it was first read."""


class _Rank:
    def __init__(self, client: Client, rank: int, size: int, gpu: torch.device | None, bucket_bytes: int) -> None:
        self._client, self._rank, self._size, self._gpu, self._bucket_bytes = client, rank, size, gpu, bucket_bytes
        self._share, self._base = Share(), Share()
        self._layout = Layout([], bucket_bytes)
        try:
            self._key = meet(client, "weight sender", rank, size) if size > 1 else ""
        except SyncError as error:  # That would say that all the other peers have succeeded.
            raise RankError(str(error)) from None
        # Followers wait for the leader for as long as training takes. They notice its end by the closed connection.
        self._host = Channel(client, f"{self._key}/gloo", rank, size, HOST, patient=True)
        if size > 1:
            self._host.connect(lambda: None)

    def keep(self) -> None:
        self._share.keep()

    def _read(self, shards: Iterable[tuple[str, Shards]], *, copy: bool, delta: bool) -> bool:
        """Replace the share, and tell whether its layout has changed. With `delta`, the old one becomes the base."""
        old = self._share
        self._share = share = Share(self._base if delta else old)
        self._base = old if delta else self._base
        try:
            share.read(shards, copy=copy)
        except BaseException:
            self._share = Share()
            raise
        if share.entries != self._layout.entries:
            self._layout = Layout(share.entries, self._bucket_bytes)
            return True
        return share.boxes != old.boxes

    @cached_property
    def _device(self) -> Channel:
        assert self._gpu is not None
        channel = Channel(self._client, f"{self._key}/nccl", self._rank, self._size, self._gpu, patient=True)
        channel.connect(lambda: None)
        return channel

    def _close_channels(self) -> None:
        self._host.close()
        if "_device" in vars(self):
            self._device.close()


class Leader(_Rank):
    def __init__(self, client: Client, size: int, gpu: torch.device | None, bucket_bytes: int) -> None:
        super().__init__(client, 0, size, gpu, bucket_bytes)
        self._boxes: list[list[list[Box]]] = [[] for _ in range(size)]
        self._manifests = [""] * size
        self._assemblies: list[Assembly] = []
        self._segments = allocate(0)
        self._lock = threading.RLock()
        self._closed = False

    def read(
        self, version: int, shards: Iterable[tuple[str, Shards]], *, copy: bool, delta: bool
    ) -> tuple[Source, bool]:
        """The new version, and whether it is laid out as the last one was. It waits for any `reading` to end."""
        with self._lock, self._stopping_on_error():
            self._command(_Command.BEGIN)
            assemblies, self._assemblies = self._assemblies, []
            changed = self._read(shards, copy=copy, delta=delta)
            changed |= self._hear_layouts() or not assemblies
            if changed:
                self._boxes[0], layout = self._share.boxes, self._layout
                ours = xxh3_64_hexdigest(layout.manifest)
                if others := [rank for rank in range(1, self._size) if self._manifests[rank] != ours]:
                    raise DcsError(f"Rank {others[0]} did not publish the names, dtypes and shapes that rank 0 did.")
                require_covered(layout.entries, self._boxes)
                assemblies = [Assembly(layout, bucket, self._boxes) for bucket in layout.buckets]
            self._assemblies = assemblies
            return Source(version, self._layout, in_place=not copy), not changed

    @contextmanager
    def reserved(self) -> Iterator[None]:
        """No new version is read meanwhile."""
        with self._lock:
            yield

    @contextmanager
    def reading(self, device: torch.device, *, with_base: bool) -> Iterator["Reader"]:
        """Call it while `reserved`."""
        self._command(_Command.SEND, device != HOST, with_base)
        needed = max(sum(assembly.sizes) for assembly in self._assemblies)
        if (len(self._segments), self._segments.device) != (needed, device):
            self._segments = allocate(needed, device)
        channel = self._host if device == HOST or self._size == 1 else self._device
        shares = [self._base, self._share] if with_base else [self._share]
        reader = Reader(channel, self._segments, ((each, share) for each in self._assemblies for share in shares))
        try:
            yield reader
        finally:
            reader.discard_rest()

    def end(self) -> None:
        """Let the followers' `finish` return."""
        with self._lock:
            self._command(_Command.END)

    def stop_followers(self) -> None:
        """After an error of the leader's, for which they would otherwise wait for ever."""
        if self._size > 1:
            self.close()

    def close(self) -> None:
        if not self._closed:
            with self._lock, suppress(RankError):
                self._command(_Command.STOP)
            self._closed = True
            self._close_channels()

    @contextmanager
    def _stopping_on_error(self) -> Iterator[None]:
        try:
            yield
        except BaseException:
            self.stop_followers()
            raise

    def _command(self, command: _Command, on_gpu: bool = False, with_base: bool = False) -> None:
        if self._closed:
            raise RankError("The sender has closed.")
        if self._size > 1:
            with _as_rank_errors():
                self._host.wait(self._host.broadcast(torch.tensor([command, on_gpu, with_base])), lambda: None)

    def _hear_layouts(self) -> bool:
        """A follower describes its blocks only when they have changed."""
        lengths = torch.zeros(self._size - 1, dtype=torch.int64)
        with _as_rank_errors():
            if self._size > 1:
                self._host.gather(lengths, [0] + [1] * len(lengths))()
        if failed := (lengths < 0).nonzero().flatten().tolist():
            raise RankError(f"Rank {failed[0] + 1} could not read its tensors. Read its log.")
        if not lengths.any():
            return False
        with _as_rank_errors():
            self._host.gather(text := allocate(int(lengths.sum())), [0, *lengths.tolist()])()
        for rank, message in enumerate(text.split(lengths.tolist()), 1):
            if len(message):
                self._manifests[rank], boxes = json.loads(message.numpy().tobytes())
                self._boxes[rank] = [[(tuple(start), tuple(shape)) for start, shape in each] for each in boxes]
        return True


class Reader:
    """Reads a version's buckets in order. With a base, each bucket comes twice: first as it was, then as it is."""

    def __init__(self, channel: Channel, segments: Tensor, turns: Iterator[tuple[Assembly, Share]]) -> None:
        self._channel, self._segments, self._turns = channel, segments, turns
        self._broken = False

    def read_into(self, data: Tensor) -> None:
        assembly, share = next(self._turns)
        self._broken = True
        with _as_rank_errors():
            wait = self._channel.gather(self._segments, assembly.sizes)
            assembly.write_own(share, data)
            wait()
            assembly.write_others(self._segments, data)
        self._broken = False

    def discard_rest(self) -> None:
        """The followers cannot be told to stop half-way."""
        with _as_rank_errors():
            for assembly, _ in () if self._broken else self._turns:
                self._channel.gather(self._segments, assembly.sizes)()


class Follower(_Rank):
    def __init__(self, client: Client, rank: int, size: int, gpu: torch.device | None, bucket_bytes: int) -> None:
        super().__init__(client, rank, size, gpu, bucket_bytes)
        self._pieces: list[list[Piece]] = []
        self._segment = allocate(0)
        self._changed = threading.Condition()
        self._begun = self._started = self._ended = 0
        self._error: str | None = None
        self._closed = False
        self._thread = threading.Thread(target=self._run, name="dcs-follower", daemon=True)
        self._thread.start()

    def start(self, shards: Iterable[tuple[str, Shards]], *, copy: bool, delta: bool) -> None:
        self._started += 1
        # Until then, the leader may still be reading the last version for a late joiner.
        self._await(lambda: self._begun >= self._started)
        message = b""
        try:
            changed = self._read(shards, copy=copy, delta=delta)
        except BaseException:
            with suppress(RuntimeError):
                self._host.contribute(torch.tensor([-1]))
            raise
        if changed or not self._pieces:
            layout, boxes = self._layout, self._share.boxes
            self._pieces = [list(pieces(layout, bucket, boxes)) for bucket in layout.buckets]
            message = json.dumps([xxh3_64_hexdigest(layout.manifest), boxes]).encode()
        with _as_rank_errors():
            self._host.contribute(torch.tensor([len(message)]))
            if message:
                self._host.contribute(torch.frombuffer(bytearray(message), dtype=torch.uint8))

    def finish(self) -> None:
        self._await(lambda: self._ended >= self._started)

    def close(self) -> None:
        self._closed = True
        self._thread.join(self._client.timeout)

    def _await(self, condition: Callable[[], bool]) -> None:
        with self._changed:
            self._changed.wait_for(lambda: condition() or self._error)
            if not condition():
                raise RankError(f"Rank {self._rank} cannot reach the leader of weight sync: {self._error}")

    def _run(self) -> None:
        error = "it has closed."
        try:
            while (command := self._next_command())[0] != _Command.STOP:
                kind, on_gpu, with_base = command
                if kind == _Command.SEND:
                    self._send(self._device if on_gpu else self._host, with_base=bool(with_base))
                with self._changed:
                    self._begun += kind == _Command.BEGIN
                    self._ended = self._begun if kind == _Command.END else self._ended
                    self._changed.notify_all()
        except Exception as cause:
            error = str(cause)
            logger.info("Rank %d has left weight sync: %s", self._rank, error)
        finally:
            self._close_channels()
            with self._changed:
                self._error = error
                self._changed.notify_all()

    def _next_command(self) -> list[int]:
        def check() -> None:
            if self._closed:
                raise RankError("this rank has closed.")

        command = torch.zeros(3, dtype=torch.int64)
        self._host.wait(self._host.broadcast(command), check, timeout=math.inf)
        return command.tolist()

    def _send(self, channel: Channel, *, with_base: bool) -> None:
        sizes = [sum(piece.size for piece in own) for own in self._pieces]
        if (len(self._segment), self._segment.device) != (max(sizes), channel.device):
            self._segment = allocate(max(sizes), channel.device)
        for own, size in zip(self._pieces, sizes, strict=True):
            for share in [self._base, self._share] if with_base else [self._share]:
                for piece in own:
                    target = self._segment[piece.offset :].view(self._layout.entries[piece.part.position].dtype)
                    share.write(piece, target[: math.prod(piece.shape)].view(piece.shape))
                channel.contribute(self._segment[:size])


@contextmanager
def _as_rank_errors() -> Iterator[None]:
    try:
        yield
    except RuntimeError as error:
        raise RankError(f"The weights could not be read from the sender's ranks ({error}).") from error
