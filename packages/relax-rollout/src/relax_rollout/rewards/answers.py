"""Find the answer in a text. These run on the event loop, so each takes time linear in the text's length."""

import re
import string
import unicodedata
from decimal import Decimal

_BRACE_OR_ESCAPE = re.compile(r"\\.|[{}]", re.DOTALL)
_BOX_OPENING = re.compile(r"\\(?:boxed|fbox)(?:\s*\{|\s+(?P<bare>[^\s$]+))")
_ANSWER_LINE = re.compile(r"answer[ *]{0,4}:[\s*]*(.*)", re.IGNORECASE)
_DIGITS = r"(?:\d{1,3}(?:,\d{3})+(?!\d)|\d+)(?:\.\d+)?|(?<![\w.])\.\d+"
_EXPONENT = r"(?:[eE][+-]?\d{1,3}(?!\w))?"
# A dash that follows an operand subtracts or joins, as in 12-5 and COVID-19.
_NUMBER = re.compile(rf"(?P<minus>(?<![\w)\]}}%-])(?<!\d )-)?(?P<digits>(?:{_DIGITS}){_EXPONENT})", re.ASCII)
_NUMBER_NOTATION = {"\N{MINUS SIGN}": "-", "{,}": ",", ",\\!": ",", "\\$": "", "$": ""}
_UNIT = re.compile(r"%?(?: [A-Za-z]+)*\.?")
_NO_PUNCTUATION = str.maketrans("", "", string.punctuation + "\u2018\u2019\u201c\u201d\u2013\u2014\u2026")


def last_boxed(text: str) -> str | None:
    r"""The contents of the last `\boxed{...}`. None if there is no box, or the last is empty or left open."""
    opening = _BOX_OPENING.match(text, max(text.rfind("\\boxed"), text.rfind("\\fbox"), 0))
    if opening is None:
        return None
    if opening["bare"]:
        return opening["bare"].rstrip(".")
    depth = 1
    for token in _BRACE_OR_ESCAPE.finditer(text, opening.end()):
        depth += (token[0] == "{") - (token[0] == "}")
        if depth == 0:
            return text[opening.end() : token.start()].strip() or None
    return None


def last_tagged(text: str) -> str | None:
    """The contents of the last `<answer>...</answer>`."""
    _, opened, contents = text.rpartition("</answer>")[0].rpartition("<answer>")
    return (contents.strip() or None) if opened else None


def last_answer_line(text: str) -> str | None:
    """What follows the last `Answer:` on its line, or else the last box."""
    lines = _ANSWER_LINE.findall(text)
    if not lines:
        return last_boxed(text)
    return last_boxed(lines[-1]) or lines[-1].rstrip(" \r.*").strip("$ ") or None


def last_number(text: str) -> Decimal | None:
    """The last number in prose."""
    matches = list(_NUMBER.finditer(_plain_notation(text)))
    return _value(matches[-1]) if matches else None


def only_number(text: str, *, allow_unit: bool = False) -> Decimal | None:
    """The value of a text that is one number and nothing more."""
    text = _plain_notation(text).strip()
    match = _NUMBER.match(text)
    if match is None:
        return None
    rest = text[match.end() :]
    return _value(match) if not rest or (allow_unit and _UNIT.fullmatch(rest)) else None


def content_words(text: str) -> list[str]:
    """Lower-case words without punctuation or articles, as SQuAD's metric counts them.

    A word processor's quotes and dashes are punctuation too, and the two ways to store an accent are one.
    """
    words = unicodedata.normalize("NFC", text).lower().translate(_NO_PUNCTUATION).split()
    return [word for word in words if word not in ("a", "an", "the")]


def _plain_notation(text: str) -> str:
    for written, plain in _NUMBER_NOTATION.items():
        text = text.replace(written, plain)
    return text


def _value(match: re.Match[str]) -> Decimal:
    return Decimal((match["minus"] or "") + match["digits"].replace(",", ""))
