"""One call to many processes, relayed through them so that none sends more than a few messages."""

import asyncio
from collections.abc import Awaitable, Iterable, Sequence
from dataclasses import dataclass
from itertools import pairwise

from relax_core.cluster.outcome import Outcome

FAN_OUT = 8


@dataclass(frozen=True)
class Call:
    id: str
    """The same on every process that takes part."""
    method: str
    args: bytes
    ends_on_error: bool = True
    """The first error is then the only outcome, as the others may be waiting for the process that failed."""


def branches(names: Sequence[str]) -> list[Sequence[str]]:
    """The first of each relays to the rest. Neighbours stay together, as ranks fill one node after another."""
    count = min(FAN_OUT, len(names))
    return [names[start:end] for start, end in pairwise(len(names) * index // count for index in range(count + 1))]


async def merged(call: Call, parts: Iterable[Awaitable[list[Outcome]]]) -> list[Outcome]:
    """The parts' outcomes in order. Giving up here cancels no method: whoever began the call does that."""
    tasks = [asyncio.ensure_future(part) for part in parts]
    try:
        for part in asyncio.as_completed(tasks):
            if (first := (await part)[0]).failed and call.ends_on_error:
                return [first]
        return [outcome for task in tasks for outcome in task.result()]
    finally:
        for task in tasks:
            task.cancel()
