"""Chooses which samples fit in a report. It keeps or drops whole prompts, so that one can be followed."""

import hashlib
import heapq
import json
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from markupsafe import Markup

from relax_app.sample_rows import Row
from runkit import UsageError, read_samples, sample_name

_MOST_BYTES_READ = 2**27


@dataclass
class StepFiles:
    """Up to `most` of the files of these steps, evenly spread, and fewer if they are large."""

    run: Path
    directory: str
    stored: Sequence[int]
    most: int
    damaged: set[int] = field(default_factory=set)

    def __post_init__(self) -> None:
        stored = self.stored
        size = sum((self.run / sample_name(step, self.directory)).stat().st_size for step in stored)
        count = min(len(stored), self.most, max(2, len(stored) * _MOST_BYTES_READ // max(size, 1)))
        self.steps = [stored[index * (len(stored) - 1) // max(count - 1, 1)] for index in range(count)]

    def __iter__(self) -> Iterator[tuple[int, list[Row]]]:
        """The two ends come first and the rest in a scattered order, so that any number of them covers the run."""
        for step in sorted(self.steps, key=lambda step: (self.steps[0] < step < self.steps[-1], _digest(step))):
            yield step, self.read(step)

    def read(self, step: int) -> list[Row]:
        try:
            rows = read_samples(self.run, step, self.directory)
        except UsageError:
            rows = [{}]
        if not all(row.keys() >= {"prompt", "response", "group", "trajectory"} for row in rows):
            self.damaged.add(step)
            return []
        # Earlier releases stored no ids.
        return [row | {"prompt_id": row.get("prompt_id") or _digest(row["prompt"], row.get("label"))} for row in rows]


class SamplePool:
    """Holds rendered rows within both limits. A prompt of a lower `rank` stays longer, and ties go by a hash."""

    def __init__(self, most_rows: int, most_bytes: int, rank: Callable[[str], int]) -> None:
        self._rows_left, self._bytes_left, self._rank = most_rows, most_bytes, rank
        self._kept: dict[str, list[tuple[int, Markup, int]]] = defaultdict(list)
        self._worst_first: list[tuple[float, str]] = []
        self._cutoff = float("inf")

    def offer(self, prompt: str, step: int, render: Callable[[], Markup]) -> None:
        if (priority := self._rank(prompt) + int(_digest(prompt)[:8], 16) / 16**8) >= self._cutoff:
            return
        if prompt not in self._kept:
            heapq.heappush(self._worst_first, (-priority, prompt))
        html = render()
        self._kept[prompt].append((step, html, size := len(html.encode("utf-8", "backslashreplace"))))
        self._rows_left, self._bytes_left = self._rows_left - 1, self._bytes_left - size
        while min(self._rows_left, self._bytes_left) < 0:
            if len(self._kept) > 1:
                negated, worst = heapq.heappop(self._worst_first)
                self._cutoff, dropped = -negated, self._kept.pop(worst)
            else:  # One prompt alone is too much, so it keeps the rows that came first.
                self._cutoff, dropped = 0, [next(iter(self._kept.values())).pop()]
            self._rows_left += len(dropped)
            self._bytes_left += sum(size for _, _, size in dropped)

    @property
    def rows(self) -> list[tuple[int, Markup]]:
        return [(step, html) for rows in self._kept.values() for step, html, _ in rows]


def _digest(*values: object) -> str:
    return hashlib.blake2b(json.dumps(values).encode(), digest_size=8).hexdigest()
