"""Find the number that a worked solution ends on, for `gsm8k`. This takes time linear in the text's length."""

import re

from relax_rollout.rewards import answers, latex
from relax_rollout.rewards.framing import after_thinking

_DECIMAL = r"(?:\d{1,3}(?:,\d{3})+(?!\d)|\d+)(?:\.\d+)?|(?<![\w.])\.\d+"
_EXPONENT = r"[eE][+-]?\d{1,3}(?!\w)| ?(?:\\times|\\cdot|[x*\u00d7]) ?10\^(?:\{[+-]?\d{1,3}\}|[+-]?\d{1,3})"
_FRACTION = r"(?:\d{1,9} ?)?\\[dt]?frac\{\d+\}\{\d+\}|(?:\d{1,9} )?\d{1,9}/\d+(?!\.?\d)"
_NUMBER = re.compile(
    r"\^\{?-?\d+\}?|(?P<number>"  # Skip the 2 of m^2.
    r"(?:(?<![\w)\]}%-])(?<!\d )-)?"  # A dash that follows an operand subtracts or joins, as in 12-5 and COVID-19.
    rf"(?:{_FRACTION}|(?:{_DECIMAL})(?:{_EXPONENT})?)"
    r"(?: ?\\?%| (?:percent|thousand|million|billion)\b)?)",
    re.ASCII,
)
_THIN_SPACE = re.compile(r"(?<=\d)(?:\\[,; ]|[\u00a0\u2009\u202f])(?=\d{3}(?!\d))")
_NOTATION = {"\N{MINUS SIGN}": "-", "{,}": ",", ",\\!": ",", "\\$": "", "$": ""}
_HASHES = re.compile(r"(?<!#)####(?!#)")
_HEADING = re.compile(r" *\**\d+[.):]\** +\S[^\n]*\n\s*\S")
_ANSWER_IS = re.compile(r"answer(?:[ *]{0,4}:| is\b:?)|final answer[ *]{0,4}\n", re.IGNORECASE)
_MARKUP = re.compile(r"(?:[\s*`:<\u20ac\u00a3]|\\[(\[]|about|approximately)*")
_SPACED_GROUPS = re.compile(r"-?\d{1,3}(?: \d{3})+(?![\w-])(?:\.\d+)?")
_OPERATOR = re.compile(r" *(?:[-+*/x^\u00d7\u00f7]|\\times|\\cdot|\\div|to|and|,) *\(?\d")
_OR = re.compile(r"(?P<unit>[a-z ]*?)[\s*,.(]*(?:\b(?:or|maybe|perhaps|possibly)\b[\s*,]*)+(?:it is |it's )?", re.I)
_SENTENCE_END = re.compile(r"[.!] |\n")
_QUALIFIES = re.compile(r"(?:\b(?:for|in|per|on|over|after|each|every|or)(?: the| all)? |\()\Z")
_MAX_STATEMENT_LENGTH = 300
_MAX_HEADINGS = 32


def final_number(text: str) -> list[str]:
    """The marked answer, or else the last number. The text after the thinking is searched first."""
    for scope in dict.fromkeys([after_thinking(text), text]):
        if found := marked_number(scope) or _last_number(_plain_notation(scope)):
            return [found]
    return []


def marked_number(text: str) -> str | None:
    """The latest of `#### 18`, a box and an `<answer>` tag. Failing those, `The answer is 18` if it is final."""
    text = _plain_notation(text)
    marked = []
    if (boxes := answers.boxes(text)) and (boxed := answers.boxed_or_declared(text)):
        marked.append((boxes[-1].end, _number_in_words(boxed[0])))
    if tags := answers.tags(text):
        inside = answers.last_tagged(text) or ""
        marked.append((tags[-1].start, marked_number(inside) or _stated(inside) or _last_number(inside) or inside))
    for hashes in reversed(list(_HASHES.finditer(text))[-_MAX_HEADINGS:]):
        following = text[hashes.end() : hashes.end() + _MAX_STATEMENT_LENGTH]
        if not _HEADING.match(following) and (stated := _stated(following)):
            marked.append((hashes.end(), stated))
            break
    if marked:
        return max(marked)[1]
    *earlier, following = _ANSWER_IS.split(text)
    return _stated(following) if earlier and not _starts_solution(following) else None


def _starts_solution(text: str) -> bool:
    """Whether `Answer:` begins a solution, as in "2 bags of 3 hold 6", and not a result, as in "6 pears in 2 bags"."""
    sentence, *later = _SENTENCE_END.split(text.lstrip(" \n*"), maxsplit=1)
    others = _numbers(sentence)[1:]
    if others and not _QUALIFIES.search(sentence[: others[-1].start()][-30:]):
        return True
    return answers.is_revised(text) or bool(later and len(sentence.split()) > 3 and not others and _numbers(later[0]))


def _plain_notation(text: str) -> str:
    text = _THIN_SPACE.sub(",", text)
    for written, plain in _NOTATION.items():
        text = text.replace(written, plain)
    return text


def _numbers(text: str) -> list[re.Match[str]]:
    return [match for match in _NUMBER.finditer(text) if match["number"]]


def _stated(text: str) -> str | None:
    """The number that a text begins with, or the result of the sum that it begins with."""
    text = text[:_MAX_STATEMENT_LENGTH]
    markup = _MARKUP.match(text)
    text = text[markup.end() if markup else 0 :]
    numbers = _numbers(text)
    if not numbers or numbers[0].start():
        return None
    if grouped := _SPACED_GROUPS.match(text):
        return grouped[0]
    first, line = numbers[0], text.partition("\n")[0]
    if _OPERATOR.match(text, first.end()):
        return (_stated(line.rpartition("=")[2]) if "=" in line else None) or line
    return _hedged_pair(text, *numbers[:2]) or first[0]


def _last_number(text: str) -> str | None:
    numbers = _numbers(text)
    if not numbers:
        return None
    # In "She needs **24** eggs for 3 cakes" the model has marked its answer.
    line_start = text.rfind("\n", 0, numbers[-1].start())
    bold = [n for n in numbers if n.start() > line_start and text.endswith(" **", 0, n.start())]
    is_marked = len(bold) == 1 and not answers.is_revised(text[bold[0].end() :])
    return _hedged_pair(text, *numbers[-2:]) or (bold[0] if is_marked else numbers[-1])[0]


def _hedged_pair(text: str, first: re.Match[str], second: re.Match[str] | None = None) -> str | None:
    """Both numbers, if they hedge. "2 hours or 120 minutes" does not, as the units differ."""
    if second is None or second.start() - first.end() > 40:
        return None
    hedge = _OR.fullmatch(text, first.end(), second.start())
    if hedge and text[second.end() : second.end() + 50].lstrip("* ").startswith(hedge["unit"].strip()):
        return f"{first[0]} or {second[0]}"
    return None


def _number_in_words(boxed: str) -> str:
    """A box may hold a whole sentence. Its number counts if it has only one."""
    words = latex.plain_text(boxed[:_MAX_STATEMENT_LENGTH])
    numbers = _numbers(words)
    if len(numbers) == 1 and "\\text" in boxed and latex.is_unit(words.replace(numbers[0][0], "")):
        return numbers[0][0]
    return boxed
