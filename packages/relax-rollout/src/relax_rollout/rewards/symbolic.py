"""Equality of mathematical expressions. SymPy can hang, so responses are compared only in a worker process."""

import logging
import random
import re
from fractions import Fraction
from functools import lru_cache
from typing import Any

import sympy
from latex2sympy2_extended.latex2sympy2 import ConversionConfig, NormalizationConfig, latex2sympy, normalize_latex
from math_verify import verify
from sympy.core.function import AppliedUndef
from sympy.core.relational import Relational

from relax_rollout.rewards.quantities import decimal_number

# math-verify warns that its timeouts are off. They would count as wrong answers, so the pool's are used instead.
logging.getLogger("math_verify").setLevel(logging.ERROR)

# Unit handling is off: it would strip the m from 6m, and the second value from "8 or 9".
_NORMALIZATION = NormalizationConfig(basic_latex=True, units=False, malformed_operators=True, nits=True, boxed="none")
_INTEGER_FACTOR = r"(?<![_^\d.])\d+|\\frac\{\d+\}\{\d+\}|(?<![A-Za-z])\(\d+\)"
_REWRITES = [
    # The grammar that is generated for antlr 4.9.3 fails on these two, which the others read.
    (r"%", r"\\cdot\\frac{1}{100}"),
    (r"\\([gG])amma(?! ?\()", r"\\text{\1ammaletter}"),
    (r"([\d.]+) ?\N{DEGREE SIGN}", r"(\1\\cdot\\frac{\\pi}{180})"),
    # The parser takes the e of 3e8 for Euler's number.
    (r"(?<=\d)e(?=[+-]\d\d|-?\d+(?![\w.^]))", "E"),
    # It adds two numbers that stand side by side, as if 2(3) were a mixed number.
    (rf"({_INTEGER_FACTOR}) ?(?=[(\[{{]|\\binom)", r"\1\\cdot "),
    (r"(\\frac\{\d+\}\{\d+\}|\(\d+\)) ?(?=\\frac|\d)", r"\1\\cdot "),
    (r"(?<![A-Za-z])E(?=_)", r"\\text{E}"),
    (r"'", r"_{prime}"),
]
_SIDE_BY_SIDE = re.compile(r"(?<![_^\d.])\d+ +\d")
# What SymPy raises for an expression that has no value, or for a question that it cannot decide.
_UNDECIDABLE = (
    TypeError,
    ValueError,
    ArithmeticError,
    NotImplementedError,
    RecursionError,
    sympy.polys.BasePolynomialError,
)
# Expressions with these cannot be compared by evaluating them at a few positive points.
_NOT_SMOOTH = (
    *(sympy.Abs, sympy.floor, sympy.ceiling, sympy.Mod, sympy.Max, sympy.Min, sympy.sign, sympy.Piecewise),
    *(AppliedUndef, sympy.Sum, sympy.Product, sympy.Integral, sympy.Derivative, sympy.Limit),
)
_DIGITS = 60
_EXACT = Fraction(1, 10**45)
_POINTS = 6
_MAX_DENOMINATOR = 1000


def equal(answer: str, label: str) -> bool:
    """False if the answer cannot be parsed, or if the label is not valid LaTeX.

    Any other failure on a label is a bug in the parser, and is raised.
    """
    ignore_case = not any(map(_has_both_cases, (answer, label)))
    try:
        wanted = _parse(label, ignore_case)
    except Exception as error:
        if type(error) is Exception:  # The parser raises a bare Exception for a syntax error.
            return False
        raise RuntimeError(f"the LaTeX parser failed on the label {label!r}: {error!r}") from error
    try:
        given = _parse(answer, ignore_case)
    except Exception:  # Nonsense such as a sum of two sets raises whatever SymPy happens to.
        return False
    try:
        return _same(given, wanted)
    except _UNDECIDABLE:
        return False


def _has_both_cases(text: str) -> bool:
    """Whether case tells two of its variables apart, as in R - r."""
    letters = set(re.findall(r"[A-Za-z]", re.sub(r"\\(?:begin|end)\{\w+\}|\\[A-Za-z]+", "", text)))
    return len({letter.lower() for letter in letters}) < len(letters)


@lru_cache(maxsize=1024)
def _parse(text: str, ignore_case: bool) -> Any:
    for pattern, replacement in _REWRITES:
        text = re.sub(pattern, replacement, text)
    text = normalize_latex(text, _NORMALIZATION)
    if _SIDE_BY_SIDE.search(text):
        return None
    conversion = ConversionConfig(lowercase_symbols=ignore_case)
    return latex2sympy(text, is_real=True, normalization_config=None, conversion_config=conversion)


def _same(given: Any, wanted: Any) -> bool:
    if not all(isinstance(side, sympy.Basic | sympy.MatrixBase) for side in (given, wanted)):
        return False
    if any(getattr(side, "is_Matrix", False) for side in (given, wanted)):
        given, wanted = given.doit(), wanted.doit()
        is_pair = all(isinstance(side, sympy.MatrixBase) for side in (given, wanted)) and given.shape == wanted.shape
        return is_pair and all(map(_same, given, wanted))
    if isinstance(given, sympy.Expr) and isinstance(wanted, sympy.Expr):
        return _same_value(given, wanted)
    if all(isinstance(side, sympy.Eq) and isinstance(side.rhs, sympy.Expr) for side in (given, wanted)):
        return _same_equation(given, wanted)
    if isinstance(given, Relational) and isinstance(wanted, Relational) and _is_multiple(given, wanted):
        return True
    # An inequality that is not solved may be the question, copied.
    if isinstance(wanted, sympy.Set) and isinstance(given, Relational | sympy.And):
        is_solved = all(any(side.is_Symbol for side in part.args) for part in given.atoms(Relational))
        return is_solved and _same_set(given, wanted)
    return _same_set(given, wanted)


def _same_value(given: Any, wanted: Any) -> bool:
    numbers = [decimal_number(_digits(number)) for side in (given, wanted) for number in side.atoms(sympy.Float)]
    tolerance = sum(number.tolerance / number.value for number in numbers if number.value)
    given, wanted = _exact(given), _exact(wanted)
    if given.has(sympy.nan, sympy.zoo) or wanted.has(sympy.nan, sympy.zoo):
        return False
    if given == wanted:
        return True
    difference = given - wanted
    if difference.is_Rational and not tolerance:
        return bool(difference == 0)
    if wanted == 0 or given.has(*_NOT_SMOOTH) or wanted.has(*_NOT_SMOOTH):
        return bool(sympy.simplify(difference) == 0)
    symbols = sorted(given.free_symbols | wanted.free_symbols, key=str)
    draws = random.Random(0)
    for _ in range(_POINTS if symbols else 1):
        point = {symbol: sympy.Float(3 ** draws.uniform(-2, 2), _DIGITS + 20) for symbol in symbols}
        ours, theirs = (side.xreplace(point).evalf(_DIGITS) for side in (given, wanted))
        if not (ours.is_finite and theirs.is_finite):
            return False
        if not abs(ours - theirs).evalf() <= sympy.Rational(tolerance or _EXACT) * abs(theirs).evalf():
            return False
    return True


def _digits(number: Any) -> str:
    return format(abs(number), "f") if abs(number) < 1 else str(abs(number)).partition("e")[0]


def _exact(expression: Any) -> Any:
    """Evaluate the expression, with decimals as fractions, i as the imaginary unit, and odd roots real."""
    exact = {number: sympy.Rational(str(number)) for number in expression.atoms(sympy.Float)}
    unit = {symbol: sympy.I for symbol in expression.free_symbols if str(symbol) == "i"}
    return sympy.real_root(expression.xreplace(exact | unit).doit())


def _same_equation(given: Any, wanted: Any) -> bool:
    if not wanted.free_symbols:
        return all(map(_same, given.args, wanted.args))
    if _is_multiple(given, wanted):
        return True
    # math-verify compares their solutions. It rounds numbers, and takes any two that it cannot solve for equal.
    numbers = [number for side in (given, wanted) for number in _exact(side.lhs - side.rhs).atoms(sympy.Rational)]
    return bool(
        given.free_symbols == wanted.free_symbols
        and all(number.q < _MAX_DENOMINATOR for number in numbers)
        and verify(wanted, given, timeout_seconds=None, raise_on_error=True)
        and sympy.solve(wanted, wanted.free_symbols)
    )


def _is_multiple(given: Any, wanted: Any) -> bool:
    """Whether one relation is the other times a constant that keeps its direction."""
    given, wanted = (side.reversed if side.rel_op in (">", ">=") else side for side in (given, wanted))
    if given.rel_op != wanted.rel_op or not all(isinstance(arg, sympy.Expr) for arg in (*given.args, *wanted.args)):
        return False
    ratio = sympy.simplify(_exact(given.lhs - given.rhs) / _exact(wanted.lhs - wanted.rhs))
    return bool(ratio.is_number and (ratio.is_positive or (given.rel_op in ("==", "!=") and ratio.is_negative)))


def _same_set(given: Any, wanted: Any) -> bool:
    if len(given.free_symbols | wanted.free_symbols) > 1:
        return False
    ours, theirs = _as_set(given), _as_set(wanted)
    if ours is None or theirs is None:
        return False
    return bool(ours == theirs or ours.symmetric_difference(theirs).is_empty)


def _as_set(value: Any) -> Any:
    """The real numbers that a set or a condition on one variable allows, or None."""
    if isinstance(value, sympy.Eq):  # The parser reads x ∈ S as x = S.
        value = value.rhs
    if isinstance(value, sympy.FiniteSet) and all(isinstance(part, Relational | sympy.And) for part in value.args):
        return None
    if isinstance(value, Relational | sympy.And) and len(value.free_symbols) == 1:
        return value.as_set()
    return value.doit() if isinstance(value, sympy.Set) else None
