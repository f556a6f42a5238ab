"""Run a reasoning-gym grader in a worker. Some of them pass the answer to `eval`, which here runs no code."""

import ast
import io
import pickle
import re
import sys
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager, redirect_stdout
from fractions import Fraction
from functools import cache, partial
from typing import Any

from relax_rollout.gym.generator import Entry, Generator

# SymPy rewrites the text before it evaluates it: x + 2 becomes Symbol('x') + Integer(2).
_TAKE_TEXT = ("Symbol", "Float")
_MATH_NAMES = {
    *("Integer", "Rational", "E", "I", "pi", "sqrt", "exp", "log", "ln", "Abs", "abs"),
    *(f"{a}{f}{h}" for a in ("", "a") for f in ("sin", "cos", "tan", "cot", "sec", "csc") for h in ("", "h")),
}
_OPERATORS = (ast.Add, ast.Sub, ast.Mult, ast.Div, ast.FloorDiv, ast.Mod, ast.Pow)


def load_in_worker() -> Callable[[tuple[Entry, str]], float]:
    import reasoning_gym  # noqa: F401  # Now, so that the import does not count toward a sample's time limit.

    return lambda request: grade(*request)


def grade(entry: Entry, answer: str) -> float:
    name, dataset, original = entry.generator.name, _dataset(entry.generator), pickle.loads(entry.pickled)
    if name == "game_of_life_halting":  # Its grader gives any text full credit.
        return float(answer.lower() == str(entry.answer).lower())
    if name == "coin_flip":  # Its grader gives full credit to any start of the answer, such as 0.
        return float(_is_near(answer, str(entry.answer)))
    if name == "complex_arithmetic" and "nan" in answer.replace(" ", "").lower():
        return 0.0  # Its grader gives it min(1, nan), which is 1.
    if name == "puzzle24" and sorted(re.findall(r"\d+", answer)) != sorted(map(str, original["metadata"]["numbers"])):
        answer = ""  # Its grader would take 6 + 6 + 6 + 6 for any puzzle.
    with _without_eval(dataset, original), redirect_stdout(io.StringIO()), warnings.catch_warnings(action="ignore"):
        try:
            return float(dataset.score_answer(answer, original))
        except Exception:
            # Some raise on an answer that they cannot read. One that raises on the right answer too is broken.
            dataset.score_answer(entry.answer, original)
            return 0.0


def _is_near(answer: str, probability: str) -> bool:
    """The package's tolerance, except that 0 does not pass for a small probability."""
    try:
        given, right = Fraction(answer), Fraction(probability)
    except (ValueError, ZeroDivisionError):
        return False
    return abs(given - right) <= 1e-4 and (given > 0) == (right > 0)


@cache
def _dataset(generator: Generator) -> Any:
    return generator.dataset(seed=0)


@contextmanager
def _without_eval(dataset: Any, entry: dict[str, Any]) -> Iterator[None]:
    """Shadow the builtin in the two modules that call it. Other rewards share this process, so undo that after."""
    own = [text for text in entry["metadata"].values() if isinstance(text, str)]
    shadows = {
        type(dataset).__module__: partial(_eval_literal, own),
        "sympy.parsing.sympy_parser": _eval_math,
    }
    for module, shadow in shadows.items():
        vars(sys.modules[module])["eval"] = shadow
    try:
        yield
    finally:
        for module in shadows:
            del vars(sys.modules[module])["eval"]


def _eval_literal(own: list[str], text: str) -> Any:
    """A grader may also evaluate a problem that its own generator wrote."""
    return eval(text, {"__builtins__": {}}) if text in own else ast.literal_eval(text)


def _eval_math(text: str, global_names: dict[str, Any], local_names: dict[str, Any]) -> Any:
    if not _is_math(ast.parse(text, mode="eval").body, {*_MATH_NAMES, *local_names}):
        raise ValueError("the answer is not a mathematical expression")
    return eval(text, global_names, local_names)


def _is_math(node: ast.expr, names: set[str]) -> bool:
    match node:
        case ast.Constant(value=int() | float()):
            return True
        case ast.Name(id=name):
            return name in names
        case ast.UnaryOp(op=ast.UAdd() | ast.USub(), operand=operand):
            return _is_math(operand, names)
        case ast.BinOp(left=left, op=op, right=right):
            return isinstance(op, _OPERATORS) and _is_math(left, names) and _is_math(right, names)
        case ast.Call(func=ast.Name(id=name), args=[ast.Constant(value=str())], keywords=[]):
            return name in _TAKE_TEXT
        case ast.Call(func=ast.Name(id=name), args=arguments, keywords=[]):
            return name in _MATH_NAMES and all(_is_math(argument, names) for argument in arguments)
    return False
