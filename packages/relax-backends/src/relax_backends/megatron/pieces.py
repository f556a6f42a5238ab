"""Which blocks of which Hugging Face tensors a rank's parameters hold. Plain arithmetic on names and shapes."""

import math
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import pairwise

import torch
from torch import Tensor

from relax_backends.megatron.families import EMBEDDING, FUSED_EXPERTS, HEAD, Rule, Split
from relax_core import InputError

Shapes = Mapping[str, tuple[int, ...]]
Box = tuple[tuple[int, int], ...]
"""A start and a stop in each dimension."""


@dataclass(frozen=True)
class Piece:
    """A block of the tensor `name`, which lies in one run from `offset` in a flattened local tensor."""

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


Holdings = Mapping[Tensor, Sequence[Piece]]
"""A rank's tensors, and what each holds. The rest of a tensor is padding."""
Read = Callable[[str, Sequence[slice]], Tensor]


@dataclass(frozen=True)
class Share:
    rank: int = 0
    count: int = 1


@dataclass(frozen=True, kw_only=True)
class Mapper:
    """Applies a family's rules for one rank. `shapes` are those of the whole Hugging Face model."""

    rules: Sequence[Rule]
    shapes: Shapes
    key_value_heads: int
    first_layer: int
    tensor: Share
    expert: Share
    expert_tensor: Share
    body: str = "model"

    def pieces(self, name: str, shape: Sequence[int]) -> list[Piece]:
        rule, numbers = self._match(name)
        # Tied to the embedding, of which the last pipeline stage has its own copy.
        sources = [EMBEDDING if source == HEAD and HEAD not in self.shapes else source for source in rule.sources]
        layer = self.first_layer + numbers.get("layer", 0)
        sources = [source.format(body=self.body, layer=layer) for source in sources]
        leading: Box = ()
        if "expert" in numbers:
            (source,), share = sources, self.expert_tensor
            experts, rows, _ = self.shapes[source]
            expert = self.expert.rank * experts // self.expert.count + numbers["expert"]
            leading = ((expert, expert + 1),)
            parts = [(source, part) for part in _divide(range(rows), len(FUSED_EXPERTS[source.rpartition(".")[2]]))]
        else:
            share, parts = self.tensor, [(source, range(self.shapes[source][0])) for source in sources]
        turns = {Split.HEADS: self.key_value_heads, Split.GATED: share.count}.get(rule.split, 1)
        runs = [(source, _divide(part, turns)[turn]) for turn in range(turns) for source, part in parts]
        row_rank = 0 if rule.split in (Split.NONE, Split.COLUMNS) else share.rank
        column_rank = share.rank if rule.split is Split.COLUMNS else 0
        columns = tuple((column_rank * width, (column_rank + 1) * width) for width in shape[1:])
        pieces, row = [], -row_rank * shape[0]
        for source, run in runs:
            if mine := run[max(-row, 0) : max(shape[0] - row, 0)]:
                box = (*leading, (mine.start, mine.stop), *columns)
                pieces.append(Piece(source, box, max(row, 0) * math.prod(shape[1:])))
            row += len(run)
        return pieces

    def _match(self, name: str) -> tuple[Rule, dict[str, int]]:
        for rule in self.rules:
            for template in rule.names:
                if match := re.fullmatch(template.format(layer=r"(?P<layer>\d+)", expert=r"(?P<expert>\d+)"), name):
                    return rule, {key: int(number) for key, number in match.groupdict().items()}
        raise InputError(f"megatron_options: they give the model a parameter that its checkpoint lacks, {name}.")


def whole(name: str, shape: Sequence[int]) -> list[Piece]:
    """What a parameter holds that is not split."""
    return [Piece(name, tuple((0, size) for size in shape), 0)]


def narrowed(pieces: Sequence[Piece], start: int, stop: int) -> list[Piece]:
    """What the run from `start` to `stop` of a flattened tensor holds, as the distributed optimizer cuts them."""
    return [
        Piece(piece.name, box, piece.offset + skipped - start)
        for piece in pieces
        for box, skipped in _boxes(piece.box, max(start - piece.offset, 0), min(stop - piece.offset, piece.size))
    ]


@torch.no_grad()
def fill(holdings: Holdings, read: Read) -> None:
    """Read every piece into its place, and zero the padding."""
    for local, pieces in holdings.items():
        if sum(piece.size for piece in pieces) < local.numel():
            local.zero_()
        for piece in pieces:
            piece.within(local).copy_(read(piece.name, piece.index))


def _divide(rows: range, count: int) -> list[range]:
    size = len(rows) // count
    return [rows[part * size : (part + 1) * size] for part in range(count)]


def _boxes(box: Box, start: int, stop: int) -> Iterator[tuple[Box, int]]:
    """A run of a box's elements as the end of a row, whole rows and the start of a row, each with its offset."""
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
