"""Equality of mathematical expressions. It can run for ever, so only workers import this module."""

import logging
from collections.abc import Callable
from typing import Any

from math_verify import LatexExtractionConfig, parse, verify


def load() -> Callable[[tuple[str, str]], float]:
    """Build the parser's tables now, so that the first call's time limit does not pay for them."""
    # It warns that its own time-outs are off.
    logging.getLogger("math_verify").setLevel(logging.ERROR)
    _equivalent((r"\frac{x}{2} + 1", "0.5 (x + 2)"))
    return _equivalent


def _equivalent(pair: tuple[str, str]) -> float:
    # math-verify reports its own time-outs as a wrong answer. With them off, the pool reports a failure.
    answer, expected = pair
    return float(verify(_parse(expected), _parse(answer), timeout_seconds=None))


def _parse(latex: str) -> Any:
    boxed = f"\\boxed{{{' '.join(latex.split())}}}"
    return parse(boxed, [LatexExtractionConfig(boxed_match_priority=0)], parsing_timeout=None)
