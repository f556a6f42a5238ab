"""Find the answer in a text. These run on the event loop, so each takes time linear in the text's length."""

import re
import string
import unicodedata
from typing import NamedTuple

from relax_rollout.rewards import latex
from relax_rollout.rewards.framing import after_thinking

_BOX_OR_BRACE = re.compile(
    r"(?P<box>\\\\?(?:boxed|fbox)\s*\{)|\\(?:boxed|fbox) +(?P<bare>[-\d\\][^\s$]*|[A-Za-z](?=\$))|\\.|[{}]", re.DOTALL
)
_PLACEHOLDER = re.compile(r"[\s.?_<>\u2026]*|\\[lc]?dots|\W*(?:(?:your|the|final)[ _])*answer(?: here)?\W*", re.I)
_PERCENT_SIGN = re.compile(r"(?:\$|\\\))? ?(?:\\?%|percent\b)")
_TAGGED = re.compile(r"<answer>((?:(?!<answer>).)*?)</answer>", re.DOTALL | re.IGNORECASE)
_CORRECTION = re.compile(
    r"\b(?:wait|no|rather|actually|instead|sorry|oops|mistake|wrong|incorrect|correction|mean)\b|</think>", re.I
)
_CONCLUSION = re.compile(r"\b(?:so|thus|therefore|hence|final|finally)\b", re.IGNORECASE)
_HEDGE = re.compile(r"\b(?:or|alternatively|maybe|perhaps|possibl[ey]|either|could|might)\b", re.IGNORECASE)
_ONLY_JOINS = re.compile(r"(?:[\s,;/&*-]|\band\b)*(?:[A-Za-z](?:_\{?\w\}?)? ?=)?\s*")
_NEGATION = re.compile(r"\bnot[\s$*]*(?:\\\()?\s*\Z")
_ANSWER_HEADING = re.compile(r"answer[ *]{0,4}:", re.IGNORECASE)
_FINAL_ANSWER = re.compile(r"final answer(?: is\b:?|[ *]{0,4}[:\n])", re.IGNORECASE)
_ANSWER_IS = re.compile(r"answer(?: is\b:?|[ *]{0,4}:)", re.IGNORECASE)
_INTEGER = re.compile(r"-?\d+(?:,\d{3})*")
_SENTENCE_END = re.compile(r"(?<=[^\s\\])[.!](?:\*\*)?\s+(?=[A-Z])(?!Or\b|Maybe\b|Perhaps\b|Alternatively\b)")
_LEAD_IN = re.compile(r"[A-Za-z][^=]*\b(?:is|are|be|equals)\b:?|(?:[A-Za-z']{2,},? )+(?=[-$\d\\])")
_LIMITS = re.compile(r"\b(?:or|not|than|at least|at most|over|under|negative|minus|sin|cos|tan|log|ln)\b")
_REMARK = re.compile(r"(?:, | \()[a-z]{2,} [a-z ]+\)?$")
_MATH_SPAN = re.compile(r"\$+([^$]+)\$+|\\\((.+?)\\\)")
_NO_PUNCTUATION = str.maketrans("", "", string.punctuation + "\u2018\u2019\u201c\u201d\u2013\u2014\u2026")
_NUMBER_MARK = re.compile(r"((?<=\d)[./](?=\d)|(?<!\S)-(?=\d))")
_MAX_PARTS = 16
_MAX_STATEMENT_LENGTH = 500
_MAX_HEDGE_GAP, _MAX_PART_GAP = 60, 200
"""In characters, the longest gap between the two sides of a hedge, and between the parts of one answer."""


class Span(NamedTuple):
    start: int
    end: int
    contents: str


def boxes(text: str) -> list[Span]:
    """The outermost non-empty boxes. If one is never closed, the boxes before it do not count."""
    found: list[Span] = []
    opening, depth = None, 0
    for token in _BOX_OR_BRACE.finditer(text):
        if opening is not None:
            depth += bool(token["box"]) + (token[0] == "{") - (token[0] == "}")
            if depth == 0:
                sign = _PERCENT_SIGN.match(text, token.end())
                contents = text[opening.end() : token.start()].strip() + (r"\%" if sign else "")
                found.append(Span(opening.start(), (sign or token).end(), contents))
                opening = None
        elif token["box"]:
            opening, depth = token, 1
        elif token["bare"]:
            found.append(Span(token.start(), token.end(), token["bare"].rstrip(".,")))
    if opening is not None:  # A complete box may still follow the one that was never closed.
        start = text.rfind("\\boxed", opening.end())
        later = boxes(text[start:]) if start >= 0 else []
        return [Span(box.start + start, box.end + start, box.contents) for box in later]
    return [box for box in found if not _is_placeholder(box.contents)]


def final_answers(text: str, spans: list[Span]) -> list[str]:
    r"""The candidate answers that end with the last span, shortest first.

    Spans that only `and`, `or` or punctuation separate are one answer, so `\boxed{5} or \boxed{6}` is never 6.
    After other prose the earlier span may be a part of the answer or a step towards it, so there is a
    candidate for each. A correction, such as "wait", discards all that came before it.
    """
    spans = [span for span in spans[-_MAX_PARTS:] if not _NEGATION.search(text[max(0, span.start - 12) : span.start])]
    if not spans:
        return []
    candidates, bound = [spans[-1].contents], 0
    for earlier, later in zip(spans[-2::-1], spans[::-1], strict=False):
        gap = text[earlier.end : later.start]
        if len(gap) > _MAX_PART_GAP or _CORRECTION.search(gap):
            break
        words = latex.plain_text(gap)
        hedged = len(words) <= _MAX_HEDGE_GAP and _HEDGE.search(words) and not _CONCLUSION.search(words)
        joined = f"{earlier.contents}{' or ' if hedged else ', '}{candidates[-1]}"
        repeats = all(span.contents == earlier.contents for span in spans if span.start > earlier.start)
        if not (hedged or _ONLY_JOINS.fullmatch(words)):
            bound = len(candidates)
        elif not repeats:
            del candidates[bound:]
        candidates.append(joined)
    return candidates


def boxed_answers(text: str) -> list[str]:
    return final_answers(text, boxes(text))


def boxed_or_declared(text: str) -> list[str]:
    """The candidate answers from the last box. With no box, what follows the last `The final answer is`."""
    reply = after_thinking(text)
    *earlier, following = _FINAL_ANSWER.split(reply)
    boxed = boxed_answers(text)
    if boxed and not earlier and not boxes(reply) and _overrules(reply, boxed[0]):
        return []
    if not earlier or boxes(following):
        return boxed
    value = _declared_value(following)
    # The declared answer overrides an earlier box only if both are integers. Otherwise they may be the same value.
    if boxed and not all(_INTEGER.fullmatch(latex.plain_text(each)) for each in (boxed[0], value)):
        return boxed
    return [value] if value else []


def last_boxed(text: str) -> str | None:
    r"""The contents of the last `\boxed{...}`, with those of the boxes that are joined to it."""
    return next(iter(boxed_answers(text)), None)


def tags(text: str) -> list[Span]:
    spans = (Span(*match.span(), match[1].strip()) for match in _TAGGED.finditer(text))
    return [span for span in spans if not _is_placeholder(span.contents)]


def last_tagged(text: str) -> str | None:
    """The contents of the last `<answer>...</answer>`. Only a hedge joins it to the one before."""
    spans = tags(text)[-2:]
    candidates = final_answers(text, spans)
    hedged = len(spans) == 2 and _HEDGE.search(text, spans[0].end, spans[1].start)
    if candidates and hedged:
        return candidates[0]
    return spans[-1].contents if spans else None


def answer_line(text: str, tail: int) -> list[str]:
    """The candidates from the last `Answer:` or box, whichever is later, if it ends in the last `tail` characters."""
    start = max(0, len(text) - tail)
    spans = boxes(text)
    boxed = final_answers(text, spans) if spans and spans[-1].end > start else []
    headings = list(_ANSWER_HEADING.finditer(text, start))
    if not headings or (boxed and spans[-1].end > headings[-1].end()):
        return boxed
    stated = _first_statement(text[headings[-1].end() :])
    if boxed and _restates(stated, boxed[0]):
        return boxed
    value = _value_in(stated)
    return [value] if value else []


def is_revised(text: str) -> bool:
    """Whether the text after an answer continues the solution, which means that the answer was not final."""
    return "=" in text or bool(_CORRECTION.search(text) or _CONCLUSION.search(text))


def content_words(text: str) -> list[str]:
    """Lower-case words without punctuation or articles, as SQuAD's metric counts them.

    Typographic quotes and dashes are punctuation too, and accents are normalized to NFC. A number keeps
    its point, slash and minus, so that 3.5 is not 35.
    """
    pieces = _NUMBER_MARK.split(unicodedata.normalize("NFC", latex.plain_text(text)).lower())
    pieces[::2] = [piece.translate(_NO_PUNCTUATION) for piece in pieces[::2]]
    words = "".join(pieces).split()
    return [word for word in words if word not in ("a", "an", "the")]


def _overrules(reply: str, boxed: str) -> bool:
    """Whether the reply states a different integer from the one that its thinking had boxed."""
    *earlier, following = _ANSWER_IS.split(reply)
    stated = _declared_value(following) if earlier else ""
    numbers = [latex.plain_text(each) for each in (stated, boxed)]
    return all(map(_INTEGER.fullmatch, numbers)) and len({number.replace(",", "") for number in numbers}) == 2


def _is_placeholder(contents: str) -> bool:
    r"""Whether a box is only quoted from the instructions, as in `\boxed{...}` or `\boxed{your answer}`."""
    return len(contents) <= _MAX_HEDGE_GAP and _PLACEHOLDER.fullmatch(latex.plain_text(contents)) is not None


def _declared_value(following: str) -> str:
    return _value_in(_first_statement(following[:_MAX_STATEMENT_LENGTH]))


def _first_statement(text: str) -> str:
    """The first sentence of the first line that holds more than markup, with a next line that hedges it."""
    lines = [line.strip(" \r*") for line in text.partition("</answer>")[0].split("\n")]
    lines = [line for line in lines if latex.plain_text(line)]
    hedged = len(lines) > 1 and _HEDGE.match(lines[1])
    return _SENTENCE_END.split(" ".join(lines[: 2 if hedged else 1]))[0].rstrip(" .!*")


def _restates(sentence: str, boxed: str) -> bool:
    """Whether a sentence after a box only points to it or repeats it."""
    if _HEDGE.search(sentence) or re.search(r"\bnot\b", sentence):
        return False
    is_prose = len(re.findall(r"(?<![\\\w])[A-Za-z]{2,}", sentence)) >= 2
    repeats = re.match(rf"[^\d-]*{re.escape(boxed)}(?![\w/^]|[.,]\d|,? (?:and )?\d)", sentence)
    return not sentence or (is_prose and bool(repeats or not re.search(r"[\d$\\]", sentence)))


def _value_in(sentence: str) -> str:
    """A sentence without its lead-in, as in `The result is 41`. A hedge or a denial stays whole, and so is wrong."""
    sentence = re.sub(r"(?<!\w)\*\*|\*\*(?![\w(])|`", "", sentence)
    lead_in = _LEAD_IN.match(sentence)
    if lead_in and not _LIMITS.search(lead_in[0]):
        sentence = sentence[lead_in.end() :].strip()
    if (remark := _REMARK.search(sentence)) and latex.is_unit(remark[0]):
        sentence = sentence[: remark.start()]
    span = _MATH_SPAN.match(sentence)
    if span and latex.is_unit(sentence[span.end() :]):
        return (span[1] or span[2]).strip()
    return sentence
