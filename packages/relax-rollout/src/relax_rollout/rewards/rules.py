"""The built-in rewards that compare a response with a label."""

import ast
import math
import re
import reprlib
from collections import Counter
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from decimal import Decimal
from itertools import product
from numbers import Real
from typing import Self

import numpy as np

from relax_core import InputError, Prompt, Sample
from relax_rollout.data.row import WrittenNumber
from relax_rollout.rewards import answers, framing
from relax_rollout.rewards.algebra import checked_algebra, load_in_worker
from relax_rollout.rewards.choices import read_choice, same_choice
from relax_rollout.rewards.equivalence import Algebra, equivalent, plain_number
from relax_rollout.rewards.final_number import final_number, marked_number
from relax_rollout.rewards.outcome import Failure, Outcome, Score
from relax_rollout.rewards.pool import WorkerPool, WorkerTask
from relax_rollout.rewards.reward import Reward

_BOX = r"\boxed{...}"

_DAPO_TAIL = 300
_MAX_INLINE_CHARACTERS = _MAX_STORED_ANSWER = 200
_QUOTED_LIST = re.compile(r"""\[\s*(["']).*["']\s*\]""", re.DOTALL)


@dataclass(frozen=True, kw_only=True)
class Rule:
    """How to read a label, find a response's answer and compare the two."""

    needs: str
    """The kind of label it can match, for error messages."""
    read_label: Callable[[str], str | None]
    looks_for: str
    """The form of answer that `find` reads, for the warning that it finds none."""
    scope: Callable[[str, str], str] = lambda _prompt, text: text
    """From (prompt, response), the part of the response that may hold the answer."""
    find: Callable[[str], list[str]]
    """The candidate answers, of which the best counts. Empty if the response has no answer."""
    compare: Callable[[str, str, Algebra], float]
    """Credit from 0 to 1 for (answer, expected)."""
    uses_algebra: bool = False
    by_value: bool = False
    """Whether numeric labels compare by value. Otherwise they compare as written, so 1.50 is not 1.5."""
    signed: bool = False
    """Wrong answers score -1, as in DAPO, unless the reward key is `acc`."""

    def boxed(self) -> Self:
        """The same rule, for an answer that must be in a box."""
        find = answers.boxed_answers if self.uses_algebra else lambda text: answers.boxed_answers(text)[:1]
        return replace(self, find=find, looks_for=f"{_BOX} after </think>" if "</think>" in self.looks_for else _BOX)

    def expected(self, label: object) -> list[str]:
        """The answers that a label accepts. A label that nothing can match is an error, not a run of zeros."""
        if label is None:
            raise InputError("there is no label. Name its column with --label-key")
        texts = [_label_text(entry, self.by_value) for entry in _entries(label)]
        # A list of aliases often holds one that is all punctuation.
        expected = [answer for text in texts if text and (answer := self.read_label(text))]
        if not expected or None in texts:
            raise InputError(
                f"the label {reprlib.repr(label)} can never match. It must be {self.needs}, or a list of them"
            )
        return expected

    def read(self, prompt: str, response: str) -> list[str]:
        return self.find(self.scope(prompt, framing.with_prefill(prompt, response)))

    def credit(self, candidates: list[str], expected: list[str], algebra: Algebra = lambda *_: False) -> float:
        best = 0.0
        for answer, label in product(candidates, expected):
            if (best := max(best, float(self.compare(answer, label, algebra)))) == 1:
                break
        return best


def _entries(label: object) -> list[object]:
    if isinstance(label, str) and _QUOTED_LIST.fullmatch(label.strip()):  # A CSV cell holds a list as text.
        with suppress(ValueError, SyntaxError):
            label = ast.literal_eval(label.strip())
    return list(label) if isinstance(label, list | tuple | np.ndarray) else [label]


def _label_text(label: object, by_value: bool) -> str | None:
    if isinstance(label, str | int) or (isinstance(label, WrittenNumber | Decimal) and not by_value):
        return str(label).strip()
    if isinstance(label, Real | Decimal) and math.isfinite(label):
        # Write it without an exponent or trailing zeros, so that 2.0 is the label 2.
        digits = format(Decimal(str(label if isinstance(label, WrittenNumber | Decimal) else float(label))), "f")
        return digits.rstrip("0").rstrip(".") if "." in digits else digits
    return None


def _math_label(label: str) -> str | None:
    if "\\boxed" in label or "\\fbox" in label:
        return answers.last_boxed(label)
    if declared := answers.boxed_or_declared(label):
        return declared[0]
    if "####" in label:
        label = label.rpartition("####")[2].strip().partition("\n")[0]
    bare = answers.last_tagged(label) or label
    # Boxing it rejects a label whose braces could never be written inside a box.
    return bare if bare.strip("$ ") and answers.last_boxed(f"\\boxed{{{bare} }}") == bare else None


def _choice_label(label: str) -> str | None:
    choice = answers.last_tagged(label) if "answer>" in label else answers.last_boxed(label) or label
    return choice if choice and read_choice(choice) else None


def _tagged(text: str) -> list[str]:
    tagged = answers.last_tagged(text)
    return [answers.last_boxed(tagged) or tagged] if tagged else []


def _words(text: str) -> list[str]:
    words = answers.last_tagged(text) or re.sub(r"(?i)^[\s*]*answer\**:", "", text).strip()
    return [words] if words else []


def _word_f1(answer: str, expected: str, _: Algebra) -> float:
    given, wanted = Counter(answers.content_words(answer)), Counter(expected.split())
    return 2 * (given & wanted).total() / (given.total() + wanted.total())


_MATH = Rule(
    needs="a number or a LaTeX expression",
    read_label=_math_label,
    looks_for=f"{_BOX} or 'The final answer is ...'",
    find=answers.boxed_or_declared,
    compare=equivalent,
    uses_algebra=True,
    by_value=True,
)
RULES = {
    "math": _MATH,
    "deepscaler": replace(
        _MATH,
        looks_for=f"{_MATH.looks_for} after </think>",
        scope=framing.after_required_thinking,
    ),
    "dapo": replace(
        _MATH,
        looks_for=f"'Answer: ...' or {_BOX} in the last {_DAPO_TAIL} characters",
        find=lambda text: answers.answer_line(text, _DAPO_TAIL),
        signed=True,
    ),
    "gsm8k": Rule(
        needs="a number, alone, after #### or in a box",
        read_label=lambda label: plain_number(marked_number(label) or label),
        looks_for="a number",
        find=final_number,
        compare=equivalent,
        by_value=True,
    ),
    "multiple_choice": Rule(
        needs="a choice, such as B or <answer>B</answer>",
        read_label=_choice_label,
        looks_for="<answer>...</answer>",
        find=_tagged,
        compare=lambda answer, expected, _: same_choice(answer, expected),
    ),
    "f1": Rule(
        needs="text with a word other than an article",
        read_label=lambda label: " ".join(answers.content_words(answers.last_tagged(label) or label)),
        looks_for="any text outside the thinking",
        scope=framing.outside_thinking,
        find=_words,
        compare=_word_f1,
    ),
}


class _NeedsAlgebraError(Exception):
    """The comparison has to be made again in a worker."""


class BuiltinReward(Reward):
    """Grades on the event loop, or in a worker when the comparison needs symbolic math."""

    def __init__(self, name: str, *, boxed: bool, key: str | None, pool: WorkerPool, stops: Sequence[str]) -> None:
        self._name = name
        self._rule = RULES[name].boxed() if boxed else RULES[name]
        if self._rule.signed and key not in (None, "score", "acc"):
            raise InputError(f"The reward {name} has the keys 'score' and 'acc', but --reward-key is '{key}'.")
        self.settings = ("reward_key",) * self._rule.signed + ("reward_timeout_score",) * self._rule.uses_algebra
        self._signed = self._rule.signed and key != "acc"
        self._pool = pool
        self._stops = stops
        self._algebra = WorkerTask("math-verify", load_in_worker)

    def self_test(self) -> None:
        if self._rule.uses_algebra:
            checked_algebra()

    def check(self, prompt: Prompt) -> None:
        try:
            self._rule.expected(prompt.label)
        except InputError as error:
            raise InputError(f"For the reward {self._name}, {error}.") from None

    async def __call__(self, samples: Sequence[Sample]) -> list[Outcome] | Failure:
        (sample,) = samples
        expected = self._rule.expected(sample.label)
        candidates = self._rule.read(sample.prompt, framing.without_stop(sample.response, self._stops))
        credit = await self._credit(candidates, expected)
        if isinstance(credit, Failure):
            return credit
        score = Score(2 * credit - 1 if self._signed else credit)
        score.answer = candidates[0][:_MAX_STORED_ANSWER] if candidates else None
        score.answer_format = self._rule.looks_for
        return [score]

    async def _credit(self, candidates: list[str], expected: list[str]) -> Outcome:
        if not self._rule.uses_algebra:
            return self._rule.credit(candidates, expected)
        if sum(map(len, candidates)) <= _MAX_INLINE_CHARACTERS:
            with suppress(_NeedsAlgebraError):
                return self._rule.credit(candidates, expected, _defer)
        outcome: Outcome = await self._pool.run(self._algebra, (candidates, expected))
        return outcome


def _defer(_answer: str, _label: str) -> bool:
    raise _NeedsAlgebraError
