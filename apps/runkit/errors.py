"""The error for invalid input, and spelling suggestions."""

import difflib
from collections.abc import Iterable


class UsageError(ValueError):
    """Invalid input. The message says what to change, so it is shown without a traceback."""


def did_you_mean(wrong: str, valid: Iterable[str]) -> str:
    """A clause to append that names the nearest valid word, or nothing if none is near."""
    by_lower_case = {name.lower(): name for name in valid}
    nearest = difflib.get_close_matches(wrong.lower(), by_lower_case, n=1, cutoff=0.5)
    return f"; did you mean {by_lower_case[nearest[0]]}?" if nearest else ""
