"""The statements of one C function, and the places of its arrays within one scratch array."""

import math
import re
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from gsp_agents.c_export.expressions import Entry, Expression, Loops, as_number, entries_of, nested


class _Statement(NamedTuple):
    origin: str
    lines: list[str]
    written: Entry
    used: Sequence[Entry]


class Body:
    def __init__(self) -> None:
        self.origin = ""
        """The Python function that the next statements come from."""
        self._sizes: dict[str, int] = {}
        self._statements: list[_Statement] = []

    def allocate(self, name: str, shape: Sequence[int]) -> Entry:
        name = f"{name.strip('_')}_{len(self._sizes)}"
        self._sizes[name] = math.prod(shape)
        return Entry.dense(name, shape)

    def owns(self, entry: Entry) -> bool:
        return entry.array in self._sizes

    def add(self, lines: list[str], written: Entry, used: Sequence[Entry]) -> None:
        self._statements.append(_Statement(self.origin, lines, written, list(filter(self.owns, used))))

    def store(self, target: Entry, value: Expression) -> Entry:
        used = entries_of(value)
        loops = Loops(target.layout.shape, [target, *used])
        self.add(nested(loops.outer, [f"{loops.text(target)} = {loops.text(as_number(value))};"]), target, used)
        return target

    def finish(self, results: Sequence[Entry]) -> tuple[list[str], int]:
        """Its lines, and the floats of scratch that they need. `results` stay valid after the last line."""
        statements = self._needed_for(results)
        lifetimes: dict[str, range] = {}
        for number, entries in enumerate([*([each.written, *each.used] for each in statements), results]):
            for entry in entries:
                lifetimes[entry.array] = range(lifetimes.get(entry.array, [number])[0], number + 1)
        offsets, lines, origin = self._offsets(lifetimes), [], None
        undeclared = dict(offsets)
        for statement in statements:
            if statement.origin != origin:
                origin = statement.origin
                lines += ["", f"/* {re.sub(r'[^A-Za-z0-9_.]', '', origin)} */"]
            for entry in (statement.written, *statement.used):
                if entry.array in undeclared:
                    lines.append(f"float *const {entry.array} = scratch + {undeclared.pop(entry.array)};")
            lines += statement.lines
        return lines, max(offset + self._sizes[name] for name, offset in offsets.items())

    def _needed_for(self, results: Sequence[Entry]) -> list[_Statement]:
        """Entry by entry, so a message that reads only the wheels does not compute the sensor mask."""
        is_needed = {name: torch.zeros(size, dtype=torch.bool) for name, size in self._sizes.items()}

        def flags(entry: Entry) -> Tensor:
            layout = entry.layout
            return is_needed[entry.array].as_strided(layout.shape, layout.stride(), layout.storage_offset())

        for result in results:
            flags(result).fill_(True)
        statements = []
        for statement in reversed(self._statements):
            if flags(statement.written).any():
                statements.append(statement)
                for entry in statement.used:
                    flags(entry).fill_(True)
        return statements[::-1]

    def _offsets(self, lifetimes: dict[str, range]) -> dict[str, int]:
        """Largest first, each goes in the lowest gap among those that are in use at the same time."""
        offsets: dict[str, int] = {}
        for name in sorted(lifetimes, key=lambda name: -self._sizes[name]):
            offset, own = 0, lifetimes[name]
            rivals = [each for each in offsets if lifetimes[each][0] <= own[-1] and own[0] <= lifetimes[each][-1]]
            for rival in sorted(rivals, key=offsets.__getitem__):
                if offsets[rival] < offset + self._sizes[name]:
                    offset = max(offset, offsets[rival] + self._sizes[rival])
            offsets[name] = offset
        return offsets
