"""Load the symbolic math grader and test it, before a broken library can mark right answers wrong."""

from collections.abc import Callable
from functools import cache
from itertools import product

from relax_core import InputError
from relax_rollout.rewards.equivalence import Algebra, equivalent

# Each takes another path through the parser and the comparison.
_CASES = [
    (r"\frac{x}{2} + 1", "0.5 (x + 2)", True),
    (r"\frac{x}{2} + 1", "0.5 (x + 1)", False),
    (r"\sqrt{8}\%", r"\frac{\sqrt{2}}{50}", True),
    (r"2 \gamma \cos \pi", r"-2\gamma", True),
    ("x y = 2", r"y = \frac{2}{x}", True),
    ("2y - x = 4", r"y = \frac{x}{2} + 3", False),
]


@cache
def checked_algebra() -> Algebra:
    """Raise InputError unless known answers get their scores. This also builds the parser's tables."""
    try:
        from relax_rollout.rewards.symbolic import equal

        wrong = [case for case in _CASES if equivalent(case[0], case[1], equal) != case[2]]
    except Exception as error:
        raise _broken(f"{type(error).__name__}: {error}") from error
    if wrong:
        answer, label, is_right = wrong[0]
        raise _broken(f"it marks {answer} {'wrong' if is_right else 'right'} for the label {label}")
    return equal


def load_in_worker() -> Callable[[tuple[list[str], list[str]]], float]:
    """Grades `(answers, labels)`. A worker runs the self-test too, as on a cluster it may be on another machine."""
    algebra = checked_algebra()
    return lambda pair: float(any(equivalent(answer, label, algebra) for answer, label in product(*pair)))


def _broken(cause: str) -> InputError:
    return InputError(
        f"The math grader fails its self-test: {cause.rstrip('.')}. Reinstall math-verify, with "
        "antlr4-python3-runtime 4.9.3, 4.11 or 4.13.2."
    )
