"""How buckets reach a set of receivers: broadcast once to each place, and shared within it.

A place is a node for buckets in host memory, and a GPU for buckets on a device. NCCL admits one process a GPU, and
itself crosses the network once for each node.
"""

import secrets
from collections import deque
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from relax_dcs import ring
from relax_dcs.channel import Channel, Transfer
from relax_dcs.client import Client
from relax_dcs.errors import TransferError
from relax_dcs.layout import ALIGNMENT, aligned
from relax_dcs.ring import Header

Seat = dict[str, Any]
"""A peer's part in a route. One with a `rank` is in the broadcast, and passes buckets on to its place's `readers`."""


def plan_seats(own_place: str | None, places: Mapping[str, str | None]) -> tuple[Seat, dict[str, Seat]]:
    """The sender's seat, and each receiver's. A peer whose place is None shares with no other."""
    members: dict[str, list[str]] = {own_place or "": [""]}
    for peer, place in places.items():
        members.setdefault(place or peer, []).append(peer)
    seats: dict[str, Seat] = {}
    for rank, (first, *others) in enumerate(members.values()):
        ticket = [secrets.token_hex(8), secrets.token_hex(16)]
        seats[first] = {"ticket": ticket, "rank": rank, "size": len(members), "readers": len(others)}
        seats |= {peer: {"ticket": ticket} for peer in others}
    return seats.pop(""), seats


class Route:
    """One peer's end. It lasts from version to version, until its members change or a transfer fails."""

    def __init__(self, client: Client, key: str, seat: Seat, slot_bytes: int, device: torch.device) -> None:
        self.key, self.slot_bytes, self.device = key, slot_bytes, device
        self._channel: Channel | None = None
        self._ring: ring.Reader | ring.Writer
        if "rank" in seat:
            self._ring = ring.Writer(seat["ticket"], seat["readers"], slot_bytes + ALIGNMENT, device, client.timeout)
            if seat["size"] > 1:
                self._channel = Channel(client, key, seat["rank"], seat["size"], device)
        else:
            self._ring = ring.Reader(seat["ticket"], device, client.timeout)
        self._connected = False
        self._sending: deque[list[Transfer]] = deque()

    def connect(self, check: Callable[[], None]) -> None:
        if not self._connected:
            self._ring.connect(check)
            if self._channel:
                self._channel.connect(check)
            self._connected = True

    def claim(self, check: Callable[[], None]) -> Tensor:
        """For the sender: the slot to fill next."""
        assert isinstance(self._ring, ring.Writer)
        self.flush(check, keep=ring.SLOTS - 1)
        return self._ring.claim(check)

    def send(self, header: Header, slot: Tensor, *, announce: bool = False) -> None:
        """`announce` sends the payload's size ahead, for receivers that cannot know it."""
        assert isinstance(self._ring, ring.Writer)
        self._ring.post(header)
        if channel := self._channel:
            frame = _frame(slot, header.size)
            _header_of(frame).copy_(torch.tensor(header))
            tensors = [torch.tensor([header.size], device=self.device), frame] if announce else [frame]
            self._sending.append([channel.broadcast(tensor) for tensor in tensors])

    def flush(self, check: Callable[[], None], *, keep: int = 0) -> None:
        """Wait until at most `keep` slots are still being broadcast."""
        while self._channel and len(self._sending) > keep:
            for transfer in self._sending.popleft():
                self._channel.wait(transfer, check)

    def receive(self, sizes: Sequence[int | None], check: Callable[[], None]) -> Iterator[tuple[Header, Tensor]]:
        """The next payloads, each valid until the next is asked for. A size of None will be announced."""
        if isinstance(self._ring, ring.Reader):
            for _ in sizes:
                header, slot = self._ring.take(check)
                yield header, slot[: header.size]
            return
        channel, writer = self._channel, self._ring
        assert channel is not None

        def expect(size: int | None) -> Transfer:
            if size is None:
                announced = channel.broadcast(torch.empty(1, dtype=torch.int64, device=self.device))
                channel.wait(announced, check)
                size = int(announced.tensor)
            if not 0 <= size <= self.slot_bytes:
                raise TransferError("a frame's size is past its limit")
            return channel.broadcast(_frame(writer.claim(check), size))

        transfers = map(expect, sizes)
        coming = next(transfers, None)
        while transfer := coming:
            coming = next(transfers, None)  # It arrives while this one is checked and applied.
            channel.wait(transfer, check)
            writer.post(header := Header(*_header_of(transfer.tensor).tolist()))
            yield header, transfer.tensor[: header.size]

    def close(self) -> None:
        self._ring.close()
        if self._channel:
            self._channel.close()


def _frame(slot: Tensor, size: int) -> Tensor:
    """A payload of `size` bytes and then its header, so that one broadcast carries both."""
    return slot[: frame_bytes(size)]


def frame_bytes(size: int) -> int:
    return aligned(size) + ALIGNMENT


def _header_of(frame: Tensor) -> Tensor:
    return frame[-ALIGNMENT:].view(torch.int64)[: len(Header._fields)]
