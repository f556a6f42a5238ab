"""Decide whether a mathematical answer is equivalent to the label.

Lists, tuples, intervals, assignments, units and plain numbers are compared here, exactly. Only the expressions inside
them go to `algebra`, whose parser drops bases and units, rounds small numbers to 0 and may fail on a percent sign.
"""

import re
from collections.abc import Callable, Sequence
from fractions import Fraction
from typing import NamedTuple

from relax_rollout.rewards import latex
from relax_rollout.rewards.quantities import Quantity, is_word, read_number

Algebra = Callable[[str, str], bool]
"""Whether the expressions or relations (answer, label) are equal."""

_SEPARATOR = r"[,;]|\\cup(?![a-z])|(?<![A-Za-z\\])(?:and|or)(?![A-Za-z])"
_EQUALS = r"(?<![!<>])=|\\in(?![a-z])|\\approx"
_ORDER = r"[<>]|\\[lg]e(?![a-z])"
_SET_ALGEBRA = re.compile(rf"{_ORDER}|\\(?:cup|cap|setminus|backslash|ne)(?![a-z])|!=")
_DIGIT_RUN = re.compile(r"(?<![\d.])\d+(?:,\d+)+")
_THOUSANDS = re.compile(r"[1-9]\d{0,2}(?:,\d{3})+")
_SET_BUILDER = re.compile(r"\\\{ ?[a-z](?: ?\\in ?\\mathbb\{R\})? ?(?:\||:|\\mid) ?(.+)\\\}")
_SUBSCRIPT_OR_ARGUMENT = re.compile(r"_ ?(?:\{[^{}]*\}|\w)|(?<=[A-Za-z])\([^()]*\)")
_VARIABLE = re.compile(r"(?!\\(?:pi|infty)|e$)\\?[A-Za-z]+(?:_\{?\w+\}?)?(?:\([a-z]\))?")
_CHOICE = re.compile(r"(?:\\text\{ ?)?\(([A-E])\) ?\}? ?(.*)")
_LEADING_WORDS = re.compile(r"\\text\{([^{}]*)\} ?(?=-?\d|\\frac)")
_SHORT_UNIT = re.compile(r"(?<=\d) (?:[msghLNJKVW]|m/s|\\Omega|(?!not|abc)[b-w][aeiou][a-z])(?:\^\{?\d\}?)?$")
# Letters whose order counts, as in a polygon or coin tosses. Read as a product, any reordering would be equal.
_ORDERED_LETTERS = re.compile(r"[A-Z]{3,}|(?=.*([A-Za-z]).*\1)[A-Za-z]+")
_CLOCK = re.compile(r"0?(\d{1,2}) ?: ?([0-5]\d)")
_MAX_NESTING = 20
_MAX_EXTRA_LENGTH = 1000


class _Item(NamedTuple):
    """One entry of a list. Of `x = 3`, the subject is `x` and the value is `3`."""

    text: str
    subject: str
    value: str

    @property
    def name(self) -> str:
        """The subject, if it only names the value, as `f(x)` and `|AB|` do and `2x + y` does not."""
        bare = _SUBSCRIPT_OR_ARGUMENT.sub("", self.subject)
        return "" if re.search(r"[\d+^<>-]", bare) else re.sub(r"\\text|[\s{}]", "", self.subject).lower()


def equivalent(answer: str, label: str, algebra: Algebra) -> bool:
    if answer == label:
        return True
    if len(answer) > _MAX_EXTRA_LENGTH + 2 * len(label) or latex.nesting(answer) > _MAX_NESTING:
        return False
    return _Comparison(algebra).answers(latex.normalize(answer), latex.normalize(label))


def plain_number(text: str) -> str | None:
    """The number in a text that is one decimal number with at most a unit."""
    number = re.sub(r"(?: (?!or\b|\w+llion|thousand)[A-Za-z]+)+$", "", latex.unwrap(latex.normalize(text)))
    value = Quantity.of(_join_thousands(number)).value
    return number if read_number(value) and not re.search(r"/|frac", value) else None


class _Comparison:
    def __init__(self, algebra: Algebra) -> None:
        self._algebra = algebra

    def answers(self, answer: str, label: str) -> bool:
        if _compact(answer) == _compact(label):
            return True
        given, wanted = _items(_join_thousands(answer)), _items(_join_thousands(label))
        if self._lists(given, wanted):
            return True
        # 120,240 may be two numbers, if the other side has two as well.
        apart = _items(answer), _items(label)
        if apart != (given, wanted) and len(apart[0]) == len(apart[1]) > 1 and self._lists(*apart):
            return True
        return bool(_SET_ALGEBRA.search(answer) and _SET_ALGEBRA.search(label)) and self._algebra(answer, label)

    def _lists(self, given: list[_Item], wanted: list[_Item]) -> bool:
        # A point may be written without its brackets, or as x = 1, y = 2.
        if len(given) == 1 < len(wanted) and (point := _point(given[0])):
            return self._in_order(point, wanted)
        if len(wanted) == 1 < len(given) and (point := _point(wanted[0])) and self._in_order(given, point):
            return True
        unknowns = {item.name.partition("_")[0] for item in wanted} - {""}
        if len(unknowns) > 1 and not any(item.name for item in given):
            return self._in_order(given, wanted)
        spare = list(given)
        for item in wanted:
            match = next((other for other in spare if self._item(other, item)), None)
            if match is None:
                return False
            spare.remove(match)
        # An entry may be repeated, but nothing may be added.
        return bool(wanted) and all(any(self._item(other, item) for item in wanted) for other in spare)

    def _in_order(self, given: Sequence[_Item], wanted: Sequence[_Item]) -> bool:
        return len(given) == len(wanted) and all(map(self._item, given, wanted))

    def _item(self, given: _Item, wanted: _Item) -> bool:
        if _compact(given.text) == _compact(wanted.text):
            return True
        if wanted.subject and not (wanted.name and _same_name(given, wanted)):
            return bool(given.subject) and self._algebra(given.text, wanted.text)
        return self._value(given.value, wanted.value)

    def _value(self, given: str, wanted: str) -> bool:
        choices = _CHOICE.fullmatch(given), _CHOICE.fullmatch(wanted)
        if choices[0] and choices[1]:
            return choices[0][1] == choices[1][1] and not re.search(r"\([A-E]\)", choices[0][2])
        if choices[0] and not re.search(r"\([A-E]\)|\bor\b", choices[0][2]):
            return any(self._bare_value(part, wanted) for part in choices[0].groups() if part)
        if choices[1]:
            return any(self._bare_value(given, part) for part in choices[1].groups() if part)
        return self._bare_value(given, wanted)

    def _bare_value(self, given: str, wanted: str) -> bool:
        if any(map(_is_words, (given, wanted))) and all(not re.search(r"\d", text) for text in (given, wanted)):
            return _letters(given) == _letters(wanted)
        given, wanted = latex.unwrap(given), latex.unwrap(wanted)
        if _ORDERED_LETTERS.fullmatch(wanted) and given.replace(" ", "").isalpha():
            return _letters(given) == _letters(wanted)
        ours, theirs = _sequence(given), _sequence(wanted)
        if ours and theirs:
            # Only an interval's brackets carry meaning.
            return (ours[0] == theirs[0] or len(ours[1]) > 2) and self._in_order(ours[1], theirs[1])
        if ours or theirs:
            return False
        if read_number(wanted):  # Beside a label that has no variables, the m of "5 m" is a unit.
            given = _SHORT_UNIT.sub("", given)
        return self._quantities(Quantity.of(given), Quantity.of(wanted))

    def _quantities(self, given: Quantity, wanted: Quantity) -> bool:
        if given.conflicts(wanted):
            return False
        if given.base or wanted.base:
            return given.value.lstrip("0") == wanted.value.lstrip("0")
        if given.scale == wanted.scale:
            return self._scalars(given.value, wanted.value)
        # 35% is 0.35, and is also what a question that asks for a percentage means by 35.
        factor = (given.scale or Fraction(1)) / (wanted.scale or 1)
        return self._scalars(given.value, wanted.value, factor) or (
            not (given.scale and wanted.scale) and self._scalars(given.value, wanted.value)
        )

    def _scalars(self, given: str, wanted: str, factor: Fraction = Fraction(1)) -> bool:
        if factor == 1 and _compact(given) == _compact(wanted):
            return True
        if (ours := read_number(given)) and (theirs := read_number(wanted)):
            return ours.times(factor).matches(theirs)
        if (time := _CLOCK.fullmatch(given)) and (other := _CLOCK.fullmatch(wanted)):
            return time.groups() == other.groups()  # As ratios, 4:30 would equal 2:15.
        if factor != 1:
            given = rf"\frac{{{factor.numerator}}}{{{factor.denominator}}} \cdot ({given})"
        return self._algebra(given, wanted)


def _compact(text: str) -> str:
    """Remove the spaces and braces that carry no meaning. Those between digits stay."""
    return re.sub(r"(?<!\d) | (?!\d)", "", re.sub(r"(?<=[_^])\{(\w)\}(?!\d)", r"\1", text))


def _join_thousands(text: str) -> str:
    def join(run: re.Match[str]) -> str:
        before, after = text[: run.start()].rstrip(" -"), text[run.end() :].lstrip()
        enclosed = before.endswith(("(", "[", "\\{", ",")) and after.startswith((")", "]", "\\}"))
        if _THOUSANDS.fullmatch(run[0]) and (not enclosed or ",0" in run[0]):
            return run[0].replace(",", "")
        return run[0].replace(",", ".") if re.fullmatch(r"0,\d{3,}", text) else run[0]

    return _DIGIT_RUN.sub(join, text)


def _items(text: str) -> list[_Item]:
    """The entries of a list, a set or a union, in which order does not count."""
    text = text.strip()
    if condition := _SET_BUILDER.fullmatch(text):
        text = condition[1]
    rows = latex.split(text, ";")[::2]
    if len(rows) > 1 and all(len(latex.split(row, ",")) > 1 and "=" in row for row in rows):
        return [_item(f"({row})") for row in rows]
    parts = [part for part in latex.split(text, _SEPARATOR)[::2] if part]
    items = []
    for item in map(_item, parts):
        inner = latex.unwrap(item.value)
        group = latex.bracketed(inner)
        if group and group[0] in ("\\{", "{"):
            entries = _items(inner if _SET_BUILDER.fullmatch(inner) else group[1])
        elif len(latex.split(inner, _SEPARATOR)) > 1:
            entries = _items(inner)
        elif len(re.findall(r"\\(?:pm|mp)(?![a-z])", inner)) in (1, 2) and "\\{" not in inner:
            entries = [_item(_with_signs(inner, *pair)) for pair in ("+-", "-+")]
        else:
            items.append(item)
            continue
        items += [_item(f"{item.subject} = {entry.value}") if item.subject else entry for entry in entries]
    return items


def _with_signs(text: str, plus_minus: str, minus_plus: str) -> str:
    return re.sub(r"\\(pm|mp)(?![a-z])", lambda sign: plus_minus if sign[1] == "pm" else minus_plus, text)


def _item(text: str) -> _Item:
    if (words := _LEADING_WORDS.match(text)) and latex.is_unit(words[1].replace(":", "")):
        text = text[words.end() :]
    if len(latex.split(latex.unwrap(text), f"{_EQUALS}|{_ORDER}")) > 1:
        text = latex.unwrap(text)
    if len(sides := latex.split(text, _ORDER)) > 1:
        return _Item(text, *(_solved_inequality(sides) or (text, text)))
    sides = latex.split(text, _EQUALS)
    # Of 1/3 ≈ 0.33 the exact side counts, but x ≈ 0.33 has no other.
    starts_with_value = re.search(r"\d|\\pi", _SUBSCRIPT_OR_ARGUMENT.sub("", sides[0]))
    while len(sides) > 1 and sides[-2] == r"\approx" and (len(sides) > 3 or starts_with_value):
        sides = sides[:-2]
    value = r"(-\infty, \infty)" if sides[-1] == r"\mathbb{R}" else sides[-1]
    return _Item(text, sides[0] if len(sides) > 1 else "", value)


def _solved_inequality(sides: list[str]) -> tuple[str, str] | None:
    """The variable and the interval of `1 < x <= 3` or `x > 1`."""
    if all(sign in (">", r"\ge") for sign in sides[1::2]):
        sides = sides[::-1]
    elif any(sign in (">", r"\ge") for sign in sides[1::2]):
        return None
    if len(sides) == 3:
        low, high = (_VARIABLE.fullmatch(side) for side in sides[::2])
        if bool(low) == bool(high):
            return None
        sides = [r"-\infty", "<", *sides] if low else [*sides, "<", r"\infty"]
    if len(sides) != 5 or not _VARIABLE.fullmatch(sides[2]):
        return None
    opening, closing = "(" if sides[1] in "<>" else "[", ")" if sides[3] in "<>" else "]"
    return sides[2], f"{opening}{sides[0]}, {sides[4]}{closing}"


def _same_name(given: _Item, wanted: _Item) -> bool:
    """A name may be left out, and so may a subscript that only numbers the roots."""
    names = given.name, wanted.name
    return not given.subject or names[0] == names[1] or any(a.partition("_")[0] == b for a, b in (names, names[::-1]))


def _sequence(text: str) -> tuple[str, list[_Item]] | None:
    """The brackets and the entries of a tuple or an interval."""
    group = latex.bracketed(text)
    if group is None or group[0] not in "([" or len(entries := latex.split(group[1], "[,;]")[::2]) < 2:
        return None
    return group[0] + group[2], [_item(entry) for entry in entries]


def _point(item: _Item) -> list[_Item] | None:
    sequence = _sequence(item.value)
    is_point = sequence and sequence[0] == "()" and not re.search(rf"{_ORDER}|\\in", item.text)
    return sequence[1] if sequence and is_point else None


def _is_words(text: str) -> bool:
    inner = latex.unwrap(text)
    is_text = inner != text and text.startswith("\\text")
    return re.fullmatch(r"(?:[^\W\d_]|[ .'-])+", inner) is not None and (is_text or any(map(is_word, inner.split())))


def _letters(text: str) -> str:
    return re.sub(r"[\s.'\"]", "", latex.plain_text(text)).casefold()
