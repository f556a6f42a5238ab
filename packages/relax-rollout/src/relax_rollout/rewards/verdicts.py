"""Read a score from the judge's reply."""

import re
from collections.abc import Mapping

from relax_rollout.rewards import latex
from relax_rollout.rewards.framing import after_thinking, with_opening

_HEADING = re.compile(r"verdict(?:[ *\"']{0,4}:| is\b:?)|<verdict>", re.IGNORECASE)
_OPENING_MARKS = " \t\r\n*_`\"'[("


class VerdictReader:
    """A verdict must end its clause, so that "No doubt it is right" is unreadable and not a no."""

    def __init__(self, scores: Mapping[str, float]) -> None:
        self._scores = scores
        words = "|".join(map(re.escape, sorted(scores, key=len, reverse=True)))
        self._verdict = re.compile(rf"({words})[ *_`\"'\])]*(?:$|[\r\n(]|[.,;:!](?!\d)|(?<= )-|[\u2013\u2014])")

    def __call__(self, reply: str) -> float | None:
        stated = _HEADING.split(after_thinking(with_opening("", reply)))[-1]
        lines = "\n".join(map(latex.plain_text, stated.partition("</verdict>")[0].splitlines()))
        found = self._verdict.match(lines.lstrip(_OPENING_MARKS).lower())
        return self._scores[found[1]] if found else None
