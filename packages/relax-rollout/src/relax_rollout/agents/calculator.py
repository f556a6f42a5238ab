"""The built-in calculator. It walks a parsed expression, and runs no code."""

import ast
import operator
import re
from collections.abc import Callable
from decimal import Decimal
from fractions import Fraction
from typing import Any

_MAX_LENGTH = 300
_MAX_BITS = 4096
_ARITHMETIC = re.compile(r"[0-9.+\-*/%() ]+")
_SIGNS: dict[type, Callable[[Any], Fraction]] = {ast.UAdd: operator.pos, ast.USub: operator.neg}
_OPERATORS: dict[type, Callable[[Any, Any], Any]] = {
    ast.Add: operator.add,
    ast.Sub: operator.sub,
    ast.Mult: operator.mul,
    ast.Div: operator.truediv,
    ast.FloorDiv: operator.floordiv,
    ast.Mod: operator.mod,
    ast.Pow: operator.pow,
}


async def calculator(expression: str) -> str:
    """Work out an arithmetic expression.

    Args:
        expression: Numbers, brackets and the operators + - * / // % **, as in (12 + 3.5) * 4.
    """
    expression = " ".join(expression.split())
    if len(expression) > _MAX_LENGTH:
        raise ValueError(f"the expression is longer than {_MAX_LENGTH} characters")
    if not _ARITHMETIC.fullmatch(expression):
        raise ValueError("only numbers, brackets and + - * / // % ** are allowed")
    try:
        value = _value(ast.parse(expression, mode="eval").body, expression)
    except SyntaxError:
        raise ValueError("this is not an arithmetic expression") from None
    except ZeroDivisionError:
        raise ValueError("division by zero") from None
    return str(value) if value.denominator == 1 else f"{Decimal(value.numerator) / value.denominator:.15g}"


def _value(node: ast.expr, source: str) -> Fraction:
    match node:
        case ast.Constant(value=int() | float()):
            return Fraction(source[node.col_offset : node.end_col_offset])
        case ast.UnaryOp(op=sign, operand=operand):
            return _SIGNS[type(sign)](_value(operand, source))
        case ast.BinOp(left=first, op=op, right=second):
            left, right = _value(first, source), _value(second, source)
            if isinstance(op, ast.Pow) and right.denominator != 1:
                raise ValueError("an exponent must be a whole number")
            if (_bits(left) * abs(right) if isinstance(op, ast.Pow) else _bits(left) + _bits(right)) > _MAX_BITS:
                raise ValueError("the numbers are too large")
            return Fraction(_OPERATORS[type(op)](left, right))
    raise SyntaxError


def _bits(number: Fraction) -> int:
    return max(number.numerator.bit_length(), number.denominator.bit_length())
