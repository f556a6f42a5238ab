"""The built-in rewards that compare a response with a label."""

import math
import reprlib
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass
from decimal import Decimal
from numbers import Real

from relax_core.errors import InputError
from relax_rollout.data.row import WrittenNumber
from relax_rollout.rewards import answers

_DAPO_TAIL = 300


@dataclass(frozen=True, kw_only=True)
class Rule:
    """How to read a label, find a response's answer and compare the two."""

    needs: str
    """The kind of label it can match, for error messages."""
    read_label: Callable[[str], str | None]
    scope: Callable[[str], str] = str
    """The part of the response that may hold the answer."""
    find: Callable[[str], str | None] = str
    compare: Callable[[str, str], float | None]
    """Credit from 0 to 1 for (answer, expected), or None when it takes algebra to tell."""
    by_value: bool = False
    """Otherwise a number's spelling counts: 1.50 is not 1.5."""
    signed: bool = False
    """Wrong answers score -1, as in DAPO, unless the reward key is `acc`."""

    def expected(self, label: object) -> str:
        """The answer that a label asks for. A label that nothing can match is an error, not a run of zeros."""
        if label is None:
            raise InputError("there is no label. Name its column with --label-key")
        text = _label_text(label, self.by_value)
        expected = self.read_label(text) if text else None
        if not expected:
            raise InputError(f"the label {reprlib.repr(label)} can never match. It must be {self.needs}")
        return expected


def _label_text(label: object, by_value: bool) -> str | None:
    if isinstance(label, str | int) or (isinstance(label, WrittenNumber | Decimal) and not by_value):
        return str(label).strip()
    if isinstance(label, Real | Decimal) and math.isfinite(label):
        # Positional notation, since "1e-05" reads as a product with Euler's number; and 2.0 is the label 2.
        exact = label if isinstance(label, WrittenNumber | Decimal) else float(label)
        return format(Decimal(str(exact)).normalize(), "f")
    return None


def _after_hashes(label: str) -> str:
    return label.rpartition("####")[2].strip()


def _math_label(label: str) -> str | None:
    if "\\boxed" in label or "\\fbox" in label:
        return answers.last_boxed(label)
    # Boxing it rejects a label whose braces could never be written inside a box.
    bare = _after_hashes(label)
    if bare.startswith("$") and bare.endswith("$") and "$" not in bare.strip("$"):
        bare = bare.strip("$ ")
    return bare if answers.last_boxed(f"\\boxed{{{bare} }}") == bare else None


def _number_label(label: str) -> str | None:
    number = answers.only_number(_after_hashes(label), allow_unit=True)
    return None if number is None else str(number)


def _choice_label(label: str) -> str | None:
    return answers.last_tagged(label) if "answer>" in label else label


def _compare_math(answer: str, expected: str) -> float | None:
    """Settle the common cases here, which spares them a trip to a worker."""
    if answer == expected:
        return 1.0
    if all(text.isascii() and text.removeprefix("-").isdigit() for text in (answer, expected)):
        return float(Decimal(answer) == Decimal(expected))
    # To math-verify, the e of 1e3 is Euler's number.
    if (number := answers.only_number(answer)) is not None and number == answers.only_number(expected):
        return 1.0
    return None


def _word_f1(answer: str, expected: str) -> float:
    given, wanted = Counter(answers.content_words(answer)), Counter(answers.content_words(expected))
    return 2 * (given & wanted).total() / (given.total() + wanted.total())


def _math_rule(scope: Callable[[str], str], find: Callable[[str], str | None], *, signed: bool = False) -> Rule:
    return Rule(
        needs="a number or a LaTeX expression",
        read_label=_math_label,
        scope=scope,
        find=find,
        compare=_compare_math,
        by_value=True,
        signed=signed,
    )


RULES = {
    "math": _math_rule(str, answers.last_boxed),
    "deepscaler": _math_rule(
        lambda text: text.rpartition("</think>")[2] if "</think>" in text else "", answers.last_boxed
    ),
    "dapo": _math_rule(lambda text: text[-_DAPO_TAIL:], answers.last_answer_line, signed=True),
    "gsm8k": Rule(
        needs="a number, alone or after ####",
        read_label=_number_label,
        compare=lambda answer, expected: float(answers.last_number(answer) == Decimal(expected)),
        by_value=True,
    ),
    "multiple_choice": Rule(
        needs="a choice, such as B or <answer>B</answer>",
        read_label=_choice_label,
        find=answers.last_tagged,
        compare=lambda answer, expected: float(answer == expected),
    ),
    "f1": Rule(
        needs="text with a word other than an article",
        read_label=lambda label: " ".join(answers.content_words(label)),
        compare=_word_f1,
    ),
}
