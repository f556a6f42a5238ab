"""Read a score from the judge's reply."""

import re
from collections.abc import Mapping

_HEADING = re.compile(r"verdict[ *]{0,4}:", re.IGNORECASE)
_OPENING_MARKS = " \t\r\n*_`\"'[("


class VerdictReader:
    """A verdict must end its clause, so that "No doubt it is right" is unreadable and not a no."""

    def __init__(self, scores: Mapping[str, float]) -> None:
        self._scores = scores
        words = "|".join(map(re.escape, sorted(scores, key=len, reverse=True)))
        self._verdict = re.compile(rf"({words})[ *_`\"'\])]*(?:$|[\r\n(]|[.,;:!](?!\d)|(?<= )-|[\u2013\u2014])")

    def __call__(self, reply: str) -> float | None:
        reply = reply.rpartition("</think>")[2]
        if "<think>" in reply:
            return None
        found = self._verdict.match(_HEADING.split(reply)[-1].lstrip(_OPENING_MARKS).lower())
        return self._scores[found[1]] if found else None
