"""Maps a rank's Megatron parameters to shards of Hugging Face tensors, using only names and shapes."""

import math
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import pairwise

import torch
from torch import Tensor

from relax_backends.megatron.families import EMBEDDING, FUSED_EXPERTS, HEAD, Rule, Split
from relax_backends.trainer.blocks import Box
from relax_core import InputError

Shapes = Mapping[str, tuple[int, ...]]
Rows = tuple[str, range]
"""A tensor's name, and some of its rows."""


@dataclass(frozen=True)
class Shard:
    """A block of the tensor `name`, stored contiguously from `offset` in a flattened local tensor."""

    name: str
    box: Box
    offset: int

    @property
    def index(self) -> tuple[slice, ...]:
        return tuple(slice(*span) for span in self.box)

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(stop - start for start, stop in self.box)

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    def within(self, local: Tensor) -> Tensor:
        return local.detach().view(-1)[self.offset : self.offset + self.size].view(self.shape)


ShardMap = Mapping[Tensor, Sequence[Shard]]
"""A rank's tensors, and what each holds. The rest of a tensor is padding."""
Read = Callable[[str, Sequence[slice]], Tensor]


@dataclass(frozen=True)
class GroupRank:
    rank: int
    count: int


@dataclass(frozen=True, kw_only=True)
class WeightMapper:
    """Applies a family's rules for one rank. `shapes` are those of the whole Hugging Face model."""

    rules: Sequence[Rule]
    shapes: Shapes
    key_value_heads: int
    first_layer: int
    tensor: GroupRank
    expert: GroupRank
    expert_tensor: GroupRank
    body: str = "model"

    def shards(self, name: str, shape: Sequence[int]) -> list[Shard]:
        if name.startswith("encoders."):  # Each rank that has the encoders has all of them.
            return [Shard(name.removeprefix("encoders."), tuple((0, size) for size in shape), 0)]
        rule, numbers = self._match(name)
        _, sources = self.sources(name)
        leading: Box = ()
        if "expert" in numbers:
            (source,), group = sources, self.expert_tensor
            experts, rows, _ = self.shapes[source]
            expert = self.expert.rank * experts // self.expert.count + numbers["expert"]
            leading = ((expert, expert + 1),)
            parts = [(source, part) for part in _divide(range(rows), len(FUSED_EXPERTS[source.rpartition(".")[2]]))]
        else:
            group, parts = self.tensor, [(source, range(self.shapes[source][0])) for source in sources]
        row_rank = 0 if rule.split in (Split.NONE, Split.COLUMNS) else group.rank
        column_rank = group.rank if rule.split is Split.COLUMNS else 0
        columns = tuple((column_rank * width, (column_rank + 1) * width) for width in shape[1:])
        shards, row = [], -row_rank * shape[0]
        for source, run in self._interleave(parts, rule.split, group.count):
            if mine := run[max(-row, 0) : max(shape[0] - row, 0)]:
                box = (*leading, (mine.start, mine.stop), *columns)
                shards.append(Shard(source, box, max(row, 0) * math.prod(shape[1:])))
            row += len(run)
        return shards

    def sources(self, name: str) -> tuple[Split, list[str]]:
        """How a parameter is split, and the tensors that it is made of on all ranks."""
        rule, numbers = self._match(name)
        # A tied head loads from the embedding, of which the last pipeline stage has its own copy.
        sources = [EMBEDDING if source == HEAD and HEAD not in self.shapes else source for source in rule.sources]
        layer = self.first_layer + numbers.get("layer", 0)
        return rule.split, [source.format(body=self.body, layer=layer) for source in sources]

    def _interleave(self, parts: list[Rows], split: Split, ranks: int) -> Iterator[Rows]:
        """The sources' rows, in the order in which they fill the parameter on all ranks."""
        if split is Split.LINEAR_HEADS:
            (source, rows), *others = parts
            values = self.shapes[f"{source.rsplit('.', 2)[0]}.in_proj_z.weight"][0]
            parts = [*((source, part) for part in (*_divide(rows[:-values], 2), rows[-values:])), *others]
        turns = ranks if split in (Split.GATED, Split.LINEAR_HEADS) else 1
        if split in (Split.HEADS, Split.HEADS_WITH_GATES):
            turns = self.key_value_heads
        for turn in range(turns):
            runs = [(source, _divide(part, turns)[turn]) for source, part in parts]
            if split is Split.HEADS_WITH_GATES:
                (source, rows), (_, key) = runs[:2]
                heads = _divide(rows, len(rows) // len(key))
                runs[:1] = [(source, head) for head in heads[::2] + heads[1::2]]
            yield from runs

    def _match(self, name: str) -> tuple[Rule, dict[str, int]]:
        for rule in self.rules:
            for template in rule.names:
                if match := re.fullmatch(template.format(layer=r"(?P<layer>\d+)", expert=r"(?P<expert>\d+)"), name):
                    return rule, {key: int(number) for key, number in match.groupdict().items()}
        raise InputError(f"megatron_options: they give the model a parameter that its checkpoint lacks, {name}.")


def slice_shards(shards: Sequence[Shard], start: int, stop: int) -> list[Shard]:
    """The shards within elements `start` to `stop` of a flattened tensor, as the distributed optimizer slices it."""
    return [
        Shard(shard.name, box, shard.offset + skipped - start)
        for shard in shards
        for box, skipped in _boxes(shard.box, max(start - shard.offset, 0), min(stop - shard.offset, shard.size))
    ]


@torch.no_grad()
def load_shards(shard_map: ShardMap, read: Read) -> None:
    """Read every shard into its place, and zero the padding."""
    for local, shards in shard_map.items():
        if sum(shard.size for shard in shards) < local.numel():
            local.zero_()
        for shard in shards:
            shard.within(local).copy_(read(shard.name, shard.index))


def _divide(rows: range, count: int) -> list[range]:
    size = len(rows) // count
    return [rows[part * size : (part + 1) * size] for part in range(count)]


def _boxes(box: Box, start: int, stop: int) -> Iterator[tuple[Box, int]]:
    """Split a flat range of a box into a row's end, whole rows and a row's start. Each box comes with its offset."""
    if start >= stop:
        return
    top, row = box[0][0], box[1:]
    width = math.prod(right - left for left, right in row)
    row_ends = (-(-start // width) * width, stop // width * width)
    for first, last in pairwise(sorted({start, stop, *(end for end in row_ends if start < end < stop)})):
        rows, skipped = (top + first // width, top + (last - 1) // width + 1), first - first % width
        if first % width == last % width == 0:
            yield (rows, *row), first
        else:
            yield from (((rows, *part), skipped + at) for part, at in _boxes(row, first - skipped, last - skipped))
