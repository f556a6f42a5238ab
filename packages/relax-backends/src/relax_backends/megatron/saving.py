"""Which blocks of the model a rank saves. It saves only what it holds, so a save needs no communication."""

from collections import defaultdict
from collections.abc import Callable, Collection

from torch import Tensor

from relax_backends.megatron.shards import ShardMap
from relax_backends.trainer.blocks import block_key
from relax_backends.trainer.ranks import Ranks


class OwnBlocks:
    """Replicas take turns to own a block. Building this is a collective.

    `repeated` names the tensors of which this rank has a second copy, which may be split unlike the first.
    """

    def __init__(self, shard_map: ShardMap, ranks: Ranks, repeated: Collection[str] = ()) -> None:
        held = {
            block_key(shard.name, shard.box): (local, shard)
            for local, shards in shard_map.items()
            for shard in shards
            if shard.name not in repeated
        }
        holders: dict[str, list[int]] = defaultdict(list)
        for rank, keys in enumerate(ranks.all_gather_json(list(held))):
            for key in keys:
                holders[key].append(rank)
        owners = {key: replicas[turn % len(replicas)] for turn, (key, replicas) in enumerate(holders.items())}
        self._own = [block for key, block in held.items() if owners[key] == ranks.rank]

    def of(self, select: Callable[[Tensor], Tensor], suffix: str = "") -> dict[str, Tensor]:
        """Views of the blocks, by key. `select` maps a local tensor to the one to save, such as its Adam state."""
        return {block_key(shard.name + suffix, shard.box): shard.within(select(local)) for local, shard in self._own}
