"""How the leader puts a bucket together from the ranks' segments of it."""

import math
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import accumulate

from torch import Tensor

from relax_dcs.errors import DcsError
from relax_dcs.layout import Bucket, Entry, Layout, aligned
from relax_dcs.share import Box, Piece, Share, pieces


@dataclass
class _Run:
    """`count` pieces of one shape, evenly spaced at both ends, so that one strided copy moves them all.

    A tensor that is split evenly over 512 ranks is one run. Offsets and steps are in elements.
    """

    entry: Entry
    shape: tuple[int, ...]
    source: int
    target: int
    count: int = 1
    steps: tuple[int, int] = (0, 0)

    def extend(self, other: "_Run") -> bool:
        steps = (other.source - self.source, other.target - self.target)
        if other.shape != self.shape or min(steps) <= 0:
            return False
        if self.count > 1 and steps != (self.count * self.steps[0], self.count * self.steps[1]):
            return False
        self.steps = self.steps if self.count > 1 else steps
        self.count += 1
        return True

    def in_segments(self, segments: Tensor) -> Tensor:
        return self._view(segments, self.source, self.steps[0], self.shape)

    def in_bucket(self, data: Tensor) -> Tensor:
        return self._view(data, self.target, self.steps[1], self.entry.shape or (1,))

    def _view(self, data: Tensor, offset: int, step: int, within: tuple[int, ...]) -> Tensor:
        return data.view(self.entry.dtype)[offset:].as_strided((self.count, *self.shape), (step, *_strides(within)))


class Assembly:
    """For one bucket. `sizes` are the bytes that each rank sends, which lie in rank order in `segments`."""

    def __init__(self, layout: Layout, bucket: Bucket, boxes: Sequence[Sequence[Sequence[Box]]]) -> None:
        by_rank = [list(pieces(layout, bucket, own)) for own in boxes]
        self.sizes = [0, *(sum(piece.size for piece in own) for own in by_rank[1:])]
        self._own = [(piece, _run(layout, piece, boxes[0], 0)) for piece in by_rank[0]]
        self._runs: dict[int, list[_Run]] = {part.position: [] for part in bucket.parts}
        for rank, offset in enumerate(accumulate(self.sizes[:-1]), 1):
            for piece in by_rank[rank]:
                run, runs = _run(layout, piece, boxes[rank], offset), self._runs[piece.part.position]
                if not (runs and runs[-1].extend(run)):
                    runs.append(run)
        lengths = [(part.offset, len(part.rows) * layout.entries[part.position].row_bytes) for part in bucket.parts]
        self._padding = [slice(at + size, at + aligned(size)) for at, size in lengths if size != aligned(size)]

    def write_own(self, share: Share, data: Tensor) -> None:
        for piece, run in self._own:
            share.write(piece, run.in_bucket(data)[0])
        for padding in self._padding:
            data[padding] = 0

    def write_others(self, segments: Tensor, data: Tensor) -> None:
        for runs in self._runs.values():
            for run in runs:
                run.in_bucket(data).copy_(run.in_segments(segments))


def require_covered(entries: Sequence[Entry], boxes: Sequence[Sequence[Sequence[Box]]]) -> None:
    for position, entry in enumerate(entries):
        blocks = Counter(box for own in boxes for box in own[position])
        held, total = sum(math.prod(shape) * count for (_, shape), count in blocks.items()), math.prod(entry.shape)
        if held != total or any(count > 1 for count in blocks.values()):
            raise DcsError(
                f"The ranks' blocks must cover '{entry.name}' once. They hold {held} elements, and it has {total}."
            )


def _run(layout: Layout, piece: Piece, boxes: Sequence[Sequence[Box]], segment: int) -> _Run:
    part = piece.part
    entry, (start, _) = layout.entries[part.position], boxes[part.position][piece.block]
    index = (piece.rows.start - part.rows.start, *start[1:])
    target = sum(at * stride for at, stride in zip(index, _strides(entry.shape or (1,)), strict=True))
    itemsize = entry.dtype.itemsize
    return _Run(entry, piece.shape, (segment + piece.offset) // itemsize, part.offset // itemsize + target)


def _strides(shape: Sequence[int]) -> list[int]:
    return [math.prod(shape[dimension + 1 :]) for dimension in range(len(shape))]
