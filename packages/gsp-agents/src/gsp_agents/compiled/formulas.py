"""torch's elementwise operations on vectors. Parameters are named as in torch's schemas. A NaN stays a NaN."""

import math
from collections.abc import Callable
from typing import Any

from gsp_agents.compiled.llvm import Lanes

# Adding this rounds a float32 to a whole number, and leaves that plus 126, the exponent of 0.5, in the low bits.
_ROUNDER = 1.5 * 2**23 + 126
_LN2_HIGH = 355 / 512  # Its products with small whole numbers are exact.


def _at_least(x: Lanes, bound: Lanes | float) -> Lanes:
    return (x < bound).where(bound, x)


def _at_most(x: Lanes, bound: Lanes | float) -> Lanes:
    return (x > bound).where(bound, x)


def _maximum(self: Lanes, other: Lanes) -> Lanes:
    return other.compare("!=", other).where(other, _at_least(self, other))


def _minimum(self: Lanes, other: Lanes) -> Lanes:
    return other.compare("!=", other).where(other, _at_most(self, other))


def _clamp(self: Lanes, min: Lanes | None, max: Lanes | None) -> Lanes:
    self = self if min is None else _maximum(self, min)
    return self if max is None else _minimum(self, max)


def _exp_parts(x: Lanes) -> tuple[Lanes, Lanes]:
    """2**(n - 1) and exp(r) - 1, for x = n ln 2 + r. 2**n would overflow before exp(x) does. Below -87 it is 0."""
    x = _at_most(_at_least(x, -87.5), 89.0)
    rounded = x * (1 / math.log(2)) + _ROUNDER
    n = rounded - _ROUNDER
    r = x - n * _LN2_HIGH - n * (math.log(2) - _LN2_HIGH)
    series = r.like(1 / math.factorial(7))
    for power in range(6, 0, -1):
        series = series.intrinsic("fmuladd", r, 1 / math.factorial(power))
    return rounded.low_bits_as_exponent(), series * r


def _exp(self: Lanes) -> Lanes:
    half, rest = _exp_parts(self)
    return half * (rest + 1) * 2


def _expm1(self: Lanes) -> Lanes:
    half, rest = _exp_parts(self)
    return (half * rest + (half - 0.5)) * 2


def _tanh(self: Lanes) -> Lanes:
    grown = _expm1(2 * _at_most(self, 20.0))
    return grown / (grown + 2)


def _elu(self: Lanes, alpha: Lanes, scale: Lanes, input_scale: Lanes) -> Lanes:
    return (self > 0).where(self, _expm1(self * input_scale) * alpha) * scale


def _elu_backward(
    grad_output: Lanes, alpha: Lanes, scale: Lanes, input_scale: Lanes, is_result: Lanes, self_or_result: Lanes
) -> Lanes:
    below = is_result.where(self_or_result + alpha * scale, _exp(self_or_result * input_scale) * alpha * scale)
    return grad_output * (self_or_result > 0).where(scale, below * input_scale)


def _lerp(self: Lanes, end: Lanes, weight: Lanes) -> Lanes:
    """A weight of 1 copies `end`, even over a NaN."""
    return weight.compare("==", 1).where(end, self + weight * (end - self))


def _remainder(self: Lanes, other: Lanes) -> Lanes:
    """Each pass removes 24 bits of the quotient without rounding, so this is exact for quotients below 2**47."""
    rest = self
    for _ in range(2):
        quotient = (rest / other).intrinsic("trunc")
        rest = quotient.where(quotient.intrinsic("fma", other * -1, rest), rest)
    return (other < 0).where(rest > 0, rest < 0).where(rest + other, rest)


def _comparison(relation: str) -> Callable[[Lanes, Lanes], Lanes]:
    return lambda self, other: self.compare(relation, other)


def _intrinsic(name: str) -> Callable[[Lanes], Lanes]:
    return lambda self: self.intrinsic(name)


def _adam(weight: Lanes, mean: Lanes, square: Lanes, grad: Lanes, *constants: Lanes) -> tuple[Lanes, Lanes, Lanes]:
    weight_decay, mean_rate, square_rate, step_size, root_correction, eps = constants
    grad = grad + weight * weight_decay
    mean, square = mean + (grad - mean) * mean_rate, square + (grad * grad - square) * square_rate
    return weight - step_size * mean / (square.intrinsic("sqrt") * root_correction + eps), mean, square


FORMULAS: dict[str, Callable[..., Any]] = {
    "copy": lambda src: src,
    "add": lambda self, other, alpha: self + other * alpha,
    "sub": lambda self, other, alpha: self - other * alpha,
    "rsub": lambda self, other, alpha: other - self * alpha,
    "mul": lambda self, other: self * other,
    "div": lambda self, other: self / other,
    "neg": lambda self: self * -1,
    "reciprocal": lambda self: 1 / self,
    "remainder": _remainder,
    "lerp": _lerp,
    "where": lambda condition, self, other: condition.where(self, other),
    "masked_fill": lambda self, mask, value: mask.where(value, self),
    "clamp": _clamp,
    "maximum": _maximum,
    "minimum": _minimum,
    "sgn": lambda self: (self > 0) - (self < 0),
    "isnan": lambda self: self.compare("!=", self),
    "logical_and": lambda self, other: self.where(other.compare("!=", 0), 0),
    "logical_or": lambda self, other: self.where(1, other.compare("!=", 0)),
    "logical_not": lambda self: self.where(0, 1),
    "exp": _exp,
    "expm1": _expm1,
    "tanh": _tanh,
    "tanh_backward": lambda grad_output, output: grad_output * (1 - output * output),
    "sigmoid": lambda self: 1 / (1 + _exp(self * -1)),
    "sigmoid_backward": lambda grad_output, output: grad_output * output * (1 - output),
    "relu": lambda self: _at_least(self, 0),
    "threshold_backward": lambda grad_output, self, threshold: self.compare("<=", threshold).where(0, grad_output),
    "elu": _elu,
    "elu_backward": _elu_backward,
    "abs": _intrinsic("fabs"),
    **{name: _intrinsic(name) for name in ("sqrt", "log", "sin", "cos", "floor")},
    **{
        name: _comparison(sign)
        for name, sign in {"eq": "==", "ne": "!=", "lt": "<", "le": "<=", "gt": ">", "ge": ">="}.items()
    },
    # The rest are not torch's. They return a value for each of their first parameters.
    "adam": _adam,
    "accumulate_sum": lambda total, term: total + term,
    "accumulate_amax": _maximum,
    "accumulate_amin": _minimum,
}
IDENTITIES = {"sum": 0.0, "amax": -math.inf, "amin": math.inf}
