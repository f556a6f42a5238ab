"""Gathers full Hugging Face tensors from the ranks' shards. Every rank makes every call."""

from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence

import torch
from torch import Tensor, distributed

from relax_backends.megatron.shards import Shapes, Shard, ShardMap
from relax_backends.trainer.blocks import Box
from relax_backends.trainer.ranks import Ranks
from relax_dcs import Shards

Select = Callable[[Tensor], Tensor]
"""Maps a local tensor to the one to gather in its place, such as its host copy or its optimizer state."""


class WeightGatherer:
    def __init__(self, shard_map: ShardMap, shapes: Shapes, ranks: Ranks) -> None:
        self._shapes = shapes
        self._ranks = ranks
        self._mine = {
            (shard.name, shard.box): (local, shard) for local, shards in shard_map.items() for shard in shards
        }
        holders: dict[str, dict[Box, list[int]]] = {name: defaultdict(list) for name in shapes}
        for rank, keys in enumerate(ranks.all_gather_json(list(self._mine))):
            for name, box in keys:
                holders[name][tuple((start, stop) for start, stop in box)].append(rank)
        self._senders: dict[str, dict[int, list[Shard]]] = {name: defaultdict(list) for name in shapes}
        for turn, (name, boxes) in enumerate(holders.items()):
            for box, replicas in boxes.items():
                # Replicas take turns. A sender's shards of one tensor travel as one message.
                message = self._senders[name][replicas[turn % len(replicas)]]
                message.append(Shard(name, box, _length(message)))

    def shards(self, dtype: torch.dtype) -> Iterator[tuple[str, Shards]]:
        """Views of the blocks that are this rank's to send. It is not a collective."""
        for name, senders in self._senders.items():
            held = (self._mine[name, shard.box] for shard in senders.get(self._ranks.rank, ()))
            blocks = [([start for start, _ in shard.box], shard.within(local)) for local, shard in held]
            yield name, Shards(self._shapes[name], dtype, blocks)

    def broadcast(self, select: Select, dtype: torch.dtype, device: torch.device) -> Iterator[tuple[str, Tensor]]:
        """Yield each full tensor in turn, on every rank."""
        for name, senders in self._senders.items():
            full = torch.empty(self._shapes[name], dtype=dtype, device=device)
            for rank, shards in senders.items():
                message = self._pack(shards, select) if rank == self._ranks.rank else full.new_empty(_length(shards))
                distributed.broadcast(message, rank)
                _unpack(message, shards, full)
            yield name, full

    def _pack(self, shards: Sequence[Shard], select: Select) -> Tensor:
        held = (self._mine[shard.name, shard.box] for shard in shards)
        return torch.cat([shard.within(select(local)).view(-1) for local, shard in held])


def _length(message: Sequence[Shard]) -> int:
    return message[-1].offset + message[-1].size if message else 0


def _unpack(message: Tensor, shards: Sequence[Shard], full: Tensor) -> None:
    for shard in shards:
        full[shard.index] = shard.within(message)
