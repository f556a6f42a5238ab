"""Whole Hugging Face tensors from the pieces that the ranks hold. Every rank makes every call."""

import math
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence

import torch
from torch import Tensor, distributed
from torch.distributed import ProcessGroup

from relax_backends.megatron.pieces import Box, Holdings, Piece, Shapes
from relax_backends.trainer.ranks import Ranks

Select = Callable[[Tensor], Tensor]
"""From a held tensor to the one that is wanted in its place, such as its copy on the host or a moment of it."""


class Assembly:
    def __init__(self, holdings: Holdings, shapes: Shapes, ranks: Ranks) -> None:
        self._shapes = shapes
        self._ranks = ranks
        self._mine = {
            (piece.name, piece.box): (local, piece) for local, pieces in holdings.items() for piece in pieces
        }
        holders: dict[str, dict[Box, list[int]]] = {name: defaultdict(list) for name in shapes}
        for rank, keys in enumerate(ranks.exchange(list(self._mine))):
            for name, box in keys:
                holders[name][tuple((start, stop) for start, stop in box)].append(rank)
        self._senders: dict[str, dict[int, list[Piece]]] = {name: defaultdict(list) for name in shapes}
        for turn, (name, boxes) in enumerate(holders.items()):
            for box, replicas in boxes.items():
                # Replicas take turns. A sender's pieces of one tensor travel as one message.
                message = self._senders[name][replicas[turn % len(replicas)]]
                message.append(Piece(name, box, _length(message)))

    def broadcast(self, select: Select, dtype: torch.dtype, device: torch.device) -> Iterator[tuple[str, Tensor]]:
        """Each tensor in turn, on every rank."""
        for name, senders in self._senders.items():
            whole = torch.empty(self._shapes[name], dtype=dtype, device=device)
            for rank, pieces in senders.items():
                message = self._pack(pieces, select) if rank == self._ranks.rank else whole.new_empty(_length(pieces))
                distributed.broadcast(message, rank)
                _unpack(message, pieces, whole)
            yield name, whole

    def deal(self, select: Select, hosts: ProcessGroup) -> dict[str, Tensor]:
        """Each float32 tensor whole in one rank's host memory, and with no rows on the others. `hosts` is gloo."""
        me = self._ranks.rank
        dealt = {name: torch.empty(0, *shape[1:]) for name, shape in self._shapes.items()}
        for owned in _rounds(self._shapes, self._ranks.count):
            transfers, arriving, leaving = [], [], []
            for owner, name in owned:
                if owner == me:
                    dealt[name] = torch.empty(self._shapes[name])
                for rank, pieces in self._senders[name].items():
                    if owner == me:
                        message = self._pack(pieces, select).cpu() if rank == me else torch.empty(_length(pieces))
                        arriving.append((message, pieces, dealt[name]))
                        if rank != me:
                            transfers.append(distributed.irecv(message, rank, hosts))
                    elif rank == me:
                        leaving.append(self._pack(pieces, select).cpu())
                        transfers.append(distributed.isend(leaving[-1], owner, hosts))
            for transfer in filter(None, transfers):
                transfer.wait()
            for arrival in arriving:
                _unpack(*arrival)
        return dealt

    def _pack(self, pieces: Sequence[Piece], select: Select) -> Tensor:
        held = (self._mine[piece.name, piece.box] for piece in pieces)
        return torch.cat([piece.within(select(local)).view(-1) for local, piece in held])


def _rounds(shapes: Shapes, ranks: int) -> Iterator[list[tuple[int, str]]]:
    """Ranks receive a tensor each at the same time. The largest of a round goes to the one that has least."""
    names, loads = sorted(shapes, key=lambda name: -math.prod(shapes[name])), [0] * ranks
    for first in range(0, len(names), ranks):
        owned = list(zip(sorted(range(ranks), key=loads.__getitem__), names[first:], strict=False))
        for owner, name in owned:
            loads[owner] += math.prod(shapes[name])
        yield owned


def _length(message: Sequence[Piece]) -> int:
    return message[-1].offset + message[-1].size if message else 0


def _unpack(message: Tensor, pieces: Sequence[Piece], whole: Tensor) -> None:
    for piece in pieces:
        whole[piece.index] = piece.within(message)
