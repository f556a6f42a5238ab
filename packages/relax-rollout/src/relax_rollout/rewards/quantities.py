"""Parse one value: its exact number, and its percent sign, unit or base."""

import re
from dataclasses import dataclass
from decimal import Decimal
from fractions import Fraction
from typing import NamedTuple, Self

from relax_rollout.rewards import latex

_DECIMAL = r"(?:\d+(?:\.\d+)?|\.\d+)"
_POWER_OF_TEN = r"10 ?\^ ?[{(]? ?(?P<power>[+-]? ?\d{1,3}) ?[})]?"
_SCIENTIFIC = re.compile(
    rf"(?P<digits>{_DECIMAL})(?:(?:[eE]| [eE] ?)(?P<exponent>[+-]?\d{{1,3}})"
    rf"| ?(?:\\times|\\cdot|[x*]) ?{_POWER_OF_TEN})?",
    re.ASCII,
)
_FRACTION = re.compile(r"(?P<whole>\d+)? ?\\frac ?\{ ?(?P<top>-?[\d.]+) ?\} ?\{ ?(?P<bottom>-?[\d.]+) ?\}")
_SLASHED = re.compile(r"(?:(?P<whole>\d+) )?(?P<top>[\d.]+) ?/ ?(?P<bottom>[\d.]+)")
_REPEATING = re.compile(r"(?P<whole>\d*)\.(?P<fixed>\d*) ?\\(?:overline|bar|dot) ?\{?(?P<cycle>\d{1,99})\}?")
_IN_BASE = re.compile(r"\(?(?P<digits>-?\d[\dA-F]*(?:\.[\dA-F]+)?)\)? ?_ ?\{? ?\(?(?P<base>\d{1,2})\)? ?\}?")
_SCALES = {"thousand": 10**3, "million": 10**6, "billion": 10**9, "trillion": 10**12}
_UNIT_NAMES = (
    "mm millimeter millimetre, cm centimeter centimetre, m meter metre, km kilometer kilometre, nm nanometer, "
    "in inch inches, ft foot feet, yd yard, mi mile, mg milligram, g gram, kg kilogram, lb pound, oz ounce, "
    "ml milliliter millilitre, l liter litre, ms millisecond, s sec second, min minute, h hr hour, day, week, month, "
    "yr year, am, pm, \N{DEGREE SIGN} deg degree, rad radian, dollar usd, cent, j joule, kj, ev, mev, n newton, "
    "w watt, kw, v volt, hz hertz, khz, mhz, pa pascal, kpa, k kelvin, mol mole, mph"
)
_UNITS = {name: names.split()[0] for names in _UNIT_NAMES.split(", ") for name in names.split()}
_UNIT_POWER = re.compile(r"\^ ?(?:\{ ?-?\d ?\}|-?\d)")
_UNIT_START = r"\\text(?=\{)|\\mu ?\\text(?=\{)|\N{DEGREE SIGN}"
_TEXT_UNIT = re.compile(r"(?:\\text\{[^{}]*\}|\\cdot|\\mu|\N{DEGREE SIGN} ?[CF]?|[ /])+")
_BARE_UNIT = re.compile(r"(?<=[\d})]) ?([A-Za-z][A-Za-z./ ]*)(?:\^\{?\d\}?)?")
_WORD = re.compile(r"(?!abc)(?=[A-Za-z]*[aeiouy])[A-Za-z][a-z]{3,}")
_MIN_PLACES, _MIN_DIGITS = 6, 4


class Number(NamedTuple):
    value: Fraction
    tolerance: Fraction = Fraction(0)
    """How far the exact value may be from one that was rounded."""

    def times(self, factor: Fraction) -> "Number":
        return Number(self.value * factor, self.tolerance * abs(factor))

    def matches(self, other: "Number") -> bool:
        return abs(self.value - other.value) <= max(self.tolerance, other.tolerance)


@dataclass(frozen=True)
class Quantity:
    value: str
    scale: Fraction | None = None
    """What a percent sign or a word such as million multiplies it by."""
    units: frozenset[str] = frozenset()
    """Empty unless every word of its unit is a known one."""
    base: int | None = None
    unit_powers: tuple[str, ...] = ()
    """The exponents in its unit other than 1, without their signs, so that m/s^2 is m s^{-2}."""

    @classmethod
    def of(cls, text: str) -> Self:
        """`text` must have been through `latex.normalize`."""
        value, unit = _split_unit(text)
        powers = tuple(sorted(re.findall(r"\^[ {-]*([2-9])", text.removeprefix(value))))
        words = re.findall(r"[a-z]+|\N{DEGREE SIGN}", unit.lower().replace(".", ""))
        scale = Fraction(_SCALES[words.pop(0)]) if words and words[0] in _SCALES else None
        if value.endswith("%") and len(latex.split(value.lstrip("+-"), r"(?<![eE])[+-]")) == 1:
            value, scale = value[:-1].strip(), Fraction(1, 100)
        known = [_UNITS.get(word) or _UNITS.get(word.removesuffix("s"), "") for word in words]
        units = frozenset(known if all(known) else ())
        if (written := _IN_BASE.fullmatch(value)) and (written["digits"].isdigit() or int(written["base"]) > 1):
            return cls(written["digits"], scale, units, int(written["base"]))
        return cls(latex.unwrap(value), scale, units, unit_powers=powers)

    def conflicts(self, other: Self) -> bool:
        """A unit or a base may be left out, but not changed."""
        if self.units and other.units and (self.units, self.unit_powers) != (other.units, other.unit_powers):
            return True
        return bool(self.base and other.base and self.base != other.base)


def read_number(text: str) -> Number | None:
    """The value of an integer, a decimal, a fraction or a number in scientific notation."""
    sign = Fraction(-1 if text.startswith("-") else 1)
    text = text[1:].lstrip() if text.startswith(("+", "-")) else text
    if match := _SCIENTIFIC.fullmatch(text):
        power = int((match["exponent"] or match["power"] or "0").replace(" ", ""))
        return decimal_number(match["digits"]).times(sign * Fraction(10) ** power)
    if match := _FRACTION.fullmatch(text) or _SLASHED.fullmatch(text):
        top, bottom = read_number(match["top"]), read_number(match["bottom"])
        if top and bottom and bottom.value and (not match["whole"] or (match["top"] + match["bottom"]).isdigit()):
            return Number(sign * (_exact(match["whole"]) + top.value / bottom.value))
    if match := _REPEATING.fullmatch(text):
        cycle = _exact(match["cycle"]) / (10 ** len(match["cycle"]) - 1) / 10 ** len(match["fixed"])
        return Number(sign * (_exact(f"0{match['whole']}.{match['fixed']}0") + cycle))
    return None


def decimal_number(digits: str) -> Number:
    """A decimal is exact, unless it has six places and four significant digits: 0.333333 stands for 1/3."""
    value, places = _exact(digits), len(digits.partition(".")[2].rstrip("0"))
    if places < _MIN_PLACES or len(digits.replace(".", "").strip("0")) < _MIN_DIGITS:
        return Number(value)
    # The last digits of a label that has been through floating point are noise, as in 0.30000000000000004.
    noise = min(abs(value) / 10**7, Fraction(1, 2 * 10**_MIN_PLACES))
    return Number(value, max(Fraction(1, 2 * 10**places), noise))


def is_word(text: str) -> bool:
    """Whether letters are more likely a word than a product of variables."""
    return _WORD.fullmatch(text) is not None


def _exact(digits: str | None) -> Fraction:
    return Fraction(Decimal(digits or 0))


def _split_unit(text: str) -> tuple[str, str]:
    value, *rest = latex.split(text, _UNIT_START)
    if value and rest and not value.endswith(tuple("_^+-*/=")):
        unit = _UNIT_POWER.sub("", "".join(rest))
        words = latex.plain_text(unit.replace("\\cdot", " ").replace("\\mu", "micro"))
        if _TEXT_UNIT.fullmatch(unit) and latex.is_unit(words) and not re.search(r"\\(?:sin|cos|tan)", value):
            return value, words
    for bare in _BARE_UNIT.finditer(text):
        first = re.split(r"[ /]", bare[1])[0].replace(".", "")
        known = len(first) > 1 and (first.lower() in _UNITS or first.removesuffix("s") in _UNITS)
        spaced = bare[0].startswith(" ")
        is_unit = (known and (spaced or first in ("cm", "km", "kg"))) or (spaced and is_word(first))
        if bare.end() == len(text) and (is_unit or first in ("st", "nd", "rd", "th")) and latex.is_unit(bare[1]):
            return text[: bare.start()], bare[1]
    return text, ""
