"""The outcome of a reward call: a finite number, or the reason there is none."""

import json
import math
import reprlib
import sysconfig
import traceback
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

SKIPPED = "skipped"
"""The kind of failure that only leaves a part out of a sum."""
FAULT = "sample_fault"
"""The kind of a failure that a reward blames on the sample, and the key with which a dict does so."""

_MAX_DETAIL_LENGTH = 300
_DEFAULT_KEYS = ("score", "reward")
_OWN_FOLDER = str(Path(__file__).parent)
_LIBRARY_FOLDERS = ("<frozen", *(sysconfig.get_path(name) for name in ("stdlib", "purelib", "platlib")))


class SampleFaultError(Exception):
    """A reward or an environment blames the sample, as for a query that runs too long. It is scored `reward`."""

    def __init__(self, reason: str, reward: float = 0.0) -> None:
        super().__init__(reason)
        self.reward = reward


@dataclass(frozen=True)
class Failure:
    """`kind` is stable, so that failures can be counted by it."""

    kind: str
    detail: str
    score: float | None = None
    """Set if the sample is at fault, and not the reward. The sample then gets this score, and is trained on."""
    ran_too_long: bool = False
    """Whether time ran out in the work on the sample itself, and not in loading or connecting."""

    def __str__(self) -> str:
        return f"{self.kind}: {self.detail}"

    @classmethod
    def timeout(cls, name: str, seconds: float, *, ran_too_long: bool = True) -> Self:
        return cls("timeout", f"{name} took more than {seconds:g} s", ran_too_long=ran_too_long)

    @classmethod
    def fault(cls, reason: object, reward: object) -> Self:
        if not math.isfinite(score := _to_float(reward)):
            return cls("invalid", f"a sample's fault has the reward {reprlib.repr(reward)}, not a finite number")
        return cls(FAULT, " ".join(str(reason).split())[:_MAX_DETAIL_LENGTH] or "no reason given", score)

    @classmethod
    def from_exception(cls, error: BaseException) -> Self:
        """Point at the user's deepest line, since the line that raised is often inside a library."""
        if isinstance(error, SampleFaultError):
            return cls.fault(error, error.reward)
        frames = [f for f in traceback.extract_tb(error.__traceback__) if not f.filename.startswith(_OWN_FOLDER)]
        users = [frame for frame in frames if not frame.filename.startswith(_LIBRARY_FOLDERS)] or frames[:1]
        place = f" ({users[-1].filename}:{users[-1].lineno})" if users else ""
        message = " ".join(str(error).split())[:_MAX_DETAIL_LENGTH] or "no message"
        return cls(type(error).__name__, message + place)


class Score(float):
    """A reward, with the details that its grader reported. The fields mean what they do in `Sample`."""

    extras: Mapping[str, Any] = {}
    answer: str | None = None
    answer_format: str | None = None


Outcome = float | Failure


def read_result(result: Any, name: str, key: str | None) -> Outcome:
    """The number in what the reward `name` returned for one sample. A dict's other keys go along with it."""
    if isinstance(result, Exception):  # A group's list may hold one in a sample's place.
        return Failure.from_exception(result)
    extras = result.extras if isinstance(result, Score) else {}
    if isinstance(result, Mapping):
        wanted = _DEFAULT_KEYS if key is None else (key,)
        found = next((entry for entry in wanted if entry in result), None)
        if result.get(FAULT):
            return Failure.fault(result[FAULT], 0.0 if found is None else result[found])
        if found is None:
            missing = " or ".join(map(repr, wanted))
            return Failure("invalid", f"{name} returned the keys {list(result)}, not {missing}. Set --reward-key.")
        result, extras = result[found], {name: value for name, value in result.items() if name != found}
    number = _to_float(result)
    if not math.isfinite(number):
        return Failure("invalid", f"{name} returned {reprlib.repr(result)}, not a finite number")
    return with_extras(number, extras)


def with_extras(reward: float, extras: Mapping[Any, Any]) -> float:
    if not extras:
        return reward
    score = Score(reward)
    score.extras = {**getattr(reward, "extras", {}), **_flatten(extras)}
    return score


def _flatten(extras: Mapping[Any, Any], prefix: str = "") -> dict[str, Any]:
    """Flatten to JSON values, which any process can unpickle and a run can store. Nested keys become `outer/inner`."""
    flat: dict[str, Any] = {}
    for key, value in extras.items():
        if isinstance(value, Mapping):
            flat |= _flatten(value, f"{prefix}{key}/")
            continue
        try:
            text = json.dumps(value, default=lambda other: other.tolist() if hasattr(other, "tolist") else str(other))
        except (TypeError, ValueError):
            text = json.dumps(reprlib.repr(value))
        flat[f"{prefix}{key}"] = json.loads(text, parse_constant=lambda _: None)
    return flat


def _to_float(value: Any) -> float:
    # float() would also take "1", and an array that happens to hold one element.
    if isinstance(value, str | bytes | complex) or getattr(value, "ndim", 0) != 0:
        return math.nan
    try:
        return float(value)
    except (TypeError, ValueError, OverflowError):
        return math.nan
