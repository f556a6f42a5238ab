"""Calling conventions for a user's reward: ours, verl's or TRL's. Its parameter names decide which applies."""

import inspect
import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from types import SimpleNamespace
from typing import TYPE_CHECKING, Any, NamedTuple, Self

from relax_core import InputError, Prompt, Sample, import_function, suggest
from relax_rollout.data.row import COLUMNS_KEY
from relax_rollout.rewards.outcome import SKIPPED, Failure, Outcome, read_result, read_results, with_extras
from relax_rollout.rewards.signature import describe, takes_args
from relax_rollout.rewards.worker import awaited

if TYPE_CHECKING:  # Workers import this module, and need no pydantic.
    from relax_rollout.rewards.config import RewardConfig

_VERL_NAMES = ("data_source", "solution_str", "ground_truth", "extra_info")
_TRL_NAMES = ("prompts", "completions", "completion_ids", "trainer_state", "log_extra", "log_metric")
_NOT_COLUMNS_TO_TRL = ("prompt", "completion")
_NOT_EXTRA_INFO = ("row", COLUMNS_KEY, "rm_type", "custom_rm_path")

Logged = list[dict[str, Any]]
"""For each sample of a call, what the function logs about it. It starts empty."""


@dataclass(frozen=True, kw_only=True)
class Convention:
    """How to call a function and read its result. Workers do both, so only plain values come back."""

    name: str
    grouped: bool
    key: str | None

    def check(self, prompt: Prompt) -> None:
        """Raise InputError for a row that lacks what the function is known to need."""

    def call(self, function: Callable[..., Any], samples: Sequence[Sample], logged: Logged) -> Any:
        raise NotImplementedError

    def read(self, result: Any, logged: Logged) -> list[Outcome]:
        if self.grouped:
            return read_results(result, len(logged), self.name, self.key)
        return [read_result(result, self.name, self.key)]

    def load_in_worker(self, source: str | Callable[..., Any]) -> Callable[[list[Sample]], list[Outcome]]:
        function = import_function(source) if isinstance(source, str) else source

        def score(samples: list[Sample]) -> list[Outcome]:
            logged: Logged = [{} for _ in samples]
            return self.read(awaited(self.call(function, samples, logged)), logged)

        return score


def convention_of(function: Callable[..., Any], config: "RewardConfig", args: object) -> Convention:
    name, key, keywords = describe(function), config.reward_key, _Keywords.of(function)
    if not keywords.named.isdisjoint(("solution_str", "solution_strs")):
        grouped = "solution_strs" in keywords.named
        offered = [f"{each}s" if grouped else each for each in _VERL_NAMES]
        if missing := sorted(keywords.required.difference(offered)):
            raise InputError(
                f"{name} needs '{missing[0]}', but a reward written for verl is given only {', '.join(offered)}. "
                "Give it a default."
            )
        return _Verl(name=name, grouped=grouped, key=key, keywords=keywords)
    if not keywords.named.isdisjoint(_TRL_NAMES[:3]):
        return _Trl(name=name, grouped=True, key=key, keywords=keywords, steps=getattr(args, "num_rollout", None))
    others = ", or have the parameter solution_str as in verl, or completions as in TRL"
    leading = (args,) if takes_args(function, "samples" if config.group_rm else "sample", others) else ()
    return _WithSamples(name=name, grouped=config.group_rm, key=key, leading=leading)


class _Keywords(NamedTuple):
    """The keyword arguments that a function takes."""

    named: frozenset[str]
    required: frozenset[str]
    takes_any: bool

    @classmethod
    def of(cls, function: Callable[..., Any]) -> Self:
        try:
            parameters = list(inspect.signature(function).parameters.values())
        except (TypeError, ValueError):
            parameters = []
        named = [each for each in parameters if each.kind in (each.POSITIONAL_OR_KEYWORD, each.KEYWORD_ONLY)]
        return cls(
            frozenset(each.name for each in named),
            frozenset(each.name for each in named if each.default is each.empty),
            any(each.kind is each.VAR_KEYWORD for each in parameters),
        )

    def pick(self, offered: Mapping[str, Any]) -> dict[str, Any]:
        return {name: value for name, value in offered.items() if self.takes_any or name in self.named}


@dataclass(frozen=True, kw_only=True)
class _WithSamples(Convention):
    leading: tuple[object, ...]

    def call(self, function: Callable[..., Any], samples: Sequence[Sample], logged: Logged) -> Any:
        return function(*self.leading, list(samples) if self.grouped else samples[0])


@dataclass(frozen=True, kw_only=True)
class _Verl(Convention):
    """Calls a function as verl's naive reward manager does, or as its batch manager, whose names are plural."""

    keywords: _Keywords

    def call(self, function: Callable[..., Any], samples: Sequence[Sample], logged: Logged) -> Any:
        rows = [dict(zip(_VERL_NAMES, _verl_values(sample), strict=True)) for sample in samples]
        offered = {f"{name}s": [row[name] for row in rows] for name in _VERL_NAMES} if self.grouped else rows[0]
        return function(**self.keywords.pick(offered))


def _verl_values(sample: Sample) -> tuple[Any, ...]:
    columns = _columns(sample)
    extra_info = {name: value for name, value in sample.metadata.items() if name not in _NOT_EXTRA_INFO}
    if isinstance(columns.get("extra_info"), dict):
        extra_info |= columns["extra_info"]
    # verl counts the prompt as a turn.
    extra_info |= {"num_turns": 1 + max(1, len(sample.turns)), "rollout_reward_scores": {}}
    return columns.get("data_source") or sample.source, sample.response, sample.label, extra_info


@dataclass(frozen=True, kw_only=True)
class _Trl(Convention):
    """Calls a function as TRL's GRPOTrainer does, but with one group at a time."""

    keywords: _Keywords
    steps: int | None

    def check(self, prompt: Prompt) -> None:
        columns = _trl_columns(prompt)
        if missing := sorted(self.keywords.required.difference(_TRL_NAMES, columns)):
            hint = suggest(missing[0], columns) if columns else "The row has no others."
            raise InputError(f"{self.name} takes the column '{missing[0]}', which the data lacks. {hint}")

    def call(self, function: Callable[..., Any], samples: Sequence[Sample], logged: Logged) -> Any:
        def log_extra(column: str, values: Sequence[Any]) -> None:
            for extras, value in zip(logged, values, strict=False):
                extras[column] = value

        columns = {name: [_columns(sample).get(name) for sample in samples] for name in _trl_columns(samples[0])}
        step = max(int(sample.versions.max(initial=0)) for sample in samples)
        own = {
            "prompts": [list(sample.messages) or sample.prompt for sample in samples],
            "completions": [_completion(sample) for sample in samples],
            "completion_ids": [sample.tokens[sample.loss_mask.cumsum() > 0].tolist() for sample in samples],
            "trainer_state": SimpleNamespace(global_step=step, max_steps=self.steps),
            "log_extra": log_extra,
            "log_metric": lambda name, value: log_extra(name, [value] * len(logged)),
        }
        return function(**self.keywords.pick(columns | own))

    def read(self, result: Any, logged: Logged) -> list[Outcome]:
        outcomes = [
            outcome if isinstance(outcome, Failure) else with_extras(outcome, extras)
            for outcome, extras in zip(super().read(result, logged), logged, strict=True)
        ]
        if not isinstance(result, list | tuple) or len(result) != len(logged):
            return outcomes
        skipped = Failure(SKIPPED, f"{self.name} returned None, and no other reward applies")
        return [skipped if _is_missing(entry) else outcome for entry, outcome in zip(result, outcomes, strict=True)]


def _columns(row: Prompt | Sample) -> Mapping[str, Any]:
    columns: Mapping[str, Any] = row.metadata.get(COLUMNS_KEY) or {"label": row.label}
    return columns


def _trl_columns(row: Prompt | Sample) -> list[str]:
    return [name for name in _columns(row) if name not in _NOT_COLUMNS_TO_TRL]


def _completion(sample: Sample) -> Any:
    if not sample.messages:
        return sample.response
    return [dict(turn) for turn in sample.turns] or [{"role": "assistant", "content": sample.response}]


def _is_missing(entry: Any) -> bool:
    return entry is None or (isinstance(entry, float) and math.isnan(entry))
