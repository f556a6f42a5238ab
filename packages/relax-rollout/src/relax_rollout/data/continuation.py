"""Carries a run's place in its prompts over to other data."""

import math
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from fractions import Fraction

from relax_rollout.data.stream import PromptStream


@dataclass(frozen=True, kw_only=True)
class StreamPosition:
    """How far a run has got, in terms that hold for any data. `issued` and `waiting` are the ledger's."""

    step: int = 0
    issued: int = 0
    waiting: Sequence[int] = ()
    sources: Sequence[tuple[str, int, int]] = ()
    """Each source's name, the epoch that it is in, and how many prompts it has given."""
    seen: Sequence[str] = ()
    """The ids of the rows that have had their turn in those epochs."""


class ContinuedStream(PromptStream):
    """Goes on from `origin`. Each source first ends its epoch with the rows that have not had their turn.

    Prompts keep their numbers, so the ledger needs no change. The waiting numbers get the first prompts.
    """

    def __init__(self, stream: PromptStream, origin: StreamPosition) -> None:
        super().__init__(stream.tables, seed=stream._seed, shuffle=stream._shuffle)
        self._origin = origin
        self._waiting = {number: rank for rank, number in enumerate(origin.waiting)}
        seen, known = Counter(origin.seen), {name: (epoch, draws) for name, epoch, draws in origin.sources}
        # A "turn" is a source's own count of draws: the epoch times its length, plus the place in the epoch's order.
        self._skipped: list[list[int]] = []
        self._first_turns: list[list[int]] = []
        self._then: list[int] = []
        for position, table in enumerate(self.tables):
            epoch, draws = known.get(table.source.name, (0, 0))
            skipped, left = [], []
            has_epochs = seen and not table.endless
            for turn in range(epoch * len(table), (epoch + 1) * len(table)) if has_epochs else ():
                if seen[row := self._id_at(position, turn)] > 0:
                    seen[row] -= 1
                    skipped.append(turn)
                else:
                    left.append(turn)
            self._skipped.append(skipped)
            self._first_turns.append(left)
            self._then.append(draws if table.endless else epoch * len(table) + len(skipped) + len(left))

    def draws_left(self, epochs: int) -> int:
        """How many draws after the origin complete that many epochs."""
        done = (then - len(left) for then, left in zip(self._then, self._first_turns, strict=True))
        return sum(max(0, epochs * len(table) - count) for table, count in zip(self.tables, done, strict=True))

    def position(self, step: int, issued: int, waiting: Sequence[int], batch: int = 1) -> StreamPosition:
        """An epoch counts as the current one until a whole `batch` of the next is drawn, so added rows come next."""
        sources, seen, unused = [], [], {self._source_of(number) for number in waiting}
        left = issued - self._origin.issued + len(self._waiting)
        total = sum(table.source.weight for table in self.tables)
        for position, (table, share) in enumerate(zip(self.tables, self._shares, strict=True)):
            weight = table.source.weight / total
            left -= (count := int(left * share + Fraction(1, 2)))
            upcoming = self._turn(position, count)
            latest = self._turn(position, count - 1) if count else max(self._skipped[position], default=upcoming)
            epoch = max(0, latest - math.ceil(batch * weight) + 1) // len(table)
            sources.append((table.source.name, epoch, upcoming))
            if not table.endless:
                turns = range(epoch * len(table), (epoch + 1) * len(table))
                skipped = set(self._skipped[position])
                had = (turn for turn in turns if turn < upcoming or turn in skipped)
                seen += [self._id_at(position, turn) for turn in had if (position, turn) not in unused]
        return StreamPosition(step=step, issued=issued, waiting=list(waiting), sources=sources, seen=seen)

    def _source_of(self, index: int) -> tuple[int, int]:
        origin = self._origin
        since = self._waiting[index] if index < origin.issued else index - origin.issued + len(self._waiting)
        position, count = super()._source_of(since)
        return position, self._turn(position, count)

    def _turn(self, position: int, count: int) -> int:
        first = self._first_turns[position]
        return first[count] if count < len(first) else self._then[position] + count - len(first)

    def _id_at(self, position: int, turn: int) -> str:
        epoch, place = divmod(turn, len(table := self.tables[position]))
        return table.prompt_id(int(self._order(position, epoch)[place]) if self._shuffle else place)
