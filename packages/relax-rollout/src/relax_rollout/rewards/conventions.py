"""Calling conventions for a user's reward: ours, verl's or TRL's. Its parameter names decide which applies."""

import inspect
import math
import reprlib
from collections.abc import Callable, Mapping, Sequence
from types import SimpleNamespace
from typing import TYPE_CHECKING, Any

from relax_core import InputError, Prompt, Sample, import_function, suggest
from relax_rollout.data.row import COLUMNS_KEY
from relax_rollout.rewards.outcome import SKIPPED, Failure, Outcome, read_result, with_extras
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


class Convention:
    """How to call a function and read its result. Workers do both, so only plain values come back."""

    grouped = True
    independent = True

    def __init__(self, function: Callable[..., Any], config: "RewardConfig", args: object) -> None:
        self.name, self._key = describe(function), config.reward_key
        self._max_steps = getattr(args, "num_rollout", None)
        self._keywords = _keywords(function)
        self._required = {name for name, is_required in self._keywords.items() if is_required}

    def check(self, prompt: Prompt) -> None:
        """Raise InputError for a row that lacks what the function is known to need."""

    def call(self, function: Callable[..., Any], samples: Sequence[Sample], logged: Logged) -> Any:
        raise NotImplementedError

    def read(self, result: Any, logged: Logged) -> list[Outcome] | Failure:
        """An outcome for each sample. One bad entry of a group's result fails only its own sample."""
        results, count = result if self.grouped else [result], len(logged)
        if not isinstance(results, list | tuple) and getattr(results, "ndim", None) != 1:
            return Failure("invalid", f"{self.name} returned {reprlib.repr(results)}, not a list")
        if len(results) != count:
            return Failure("invalid", f"{self.name} returned {len(results)} rewards for {count} samples")
        return [read_result(each, self.name, self._key) for each in results]

    def load_in_worker(self, source: str | Callable[..., Any]) -> Callable[[list[Sample]], list[Outcome] | Failure]:
        function = import_function(source) if isinstance(source, str) else source

        def score(samples: list[Sample]) -> list[Outcome] | Failure:
            logged: Logged = [{} for _ in samples]
            return self.read(awaited(self.call(function, samples, logged)), logged)

        return score

    def _accepted(self, offered: Mapping[str, Any]) -> dict[str, Any]:
        return {name: value for name, value in offered.items() if name in self._keywords or "**" in self._keywords}


def convention_of(function: Callable[..., Any], config: "RewardConfig", args: object) -> Convention:
    names = _keywords(function).keys()
    if names & {"solution_str", "solution_strs"}:
        return _Verl(function, config, args)
    return (_Trl if names & _TRL_NAMES[:3] else _WithSamples)(function, config, args)


def _keywords(function: Callable[..., Any]) -> dict[str, bool]:
    """Whether each parameter that can be passed by name is required. `**kwargs` is under the key "**"."""
    try:
        parameters = inspect.signature(function).parameters.values()
    except (TypeError, ValueError):
        return {}
    named = {p.name: p.default is p.empty for p in parameters if p.kind in (p.POSITIONAL_OR_KEYWORD, p.KEYWORD_ONLY)}
    return named | {"**": False} if any(p.kind is p.VAR_KEYWORD for p in parameters) else named


class _WithSamples(Convention):
    def __init__(self, function: Callable[..., Any], config: "RewardConfig", args: object) -> None:
        super().__init__(function, config, args)
        self.grouped, self.independent = config.group_rm, not config.group_rm
        others = ", or have the parameter solution_str as in verl, or completions as in TRL"
        self._leading = (args,) if takes_args(function, "samples" if self.grouped else "sample", others) else ()

    def call(self, function: Callable[..., Any], samples: Sequence[Sample], logged: Logged) -> Any:
        return function(*self._leading, list(samples) if self.grouped else samples[0])


class _Verl(Convention):
    """Calls a function as verl's naive reward manager does, or as its batch manager, whose names are plural."""

    def __init__(self, function: Callable[..., Any], config: "RewardConfig", args: object) -> None:
        super().__init__(function, config, args)
        self.grouped = "solution_strs" in self._keywords
        self._names = [f"{name}s" if self.grouped else name for name in _VERL_NAMES]
        if missing := self._required.difference(self._names):
            raise InputError(
                f"{self.name} needs '{min(missing)}', but a reward written for verl is given only "
                f"{', '.join(self._names)}. Give it a default."
            )

    def call(self, function: Callable[..., Any], samples: Sequence[Sample], logged: Logged) -> Any:
        rows = list(map(_verl_values, samples))
        values = map(list, zip(*rows, strict=True)) if self.grouped else rows[0]
        return function(**self._accepted(dict(zip(self._names, values, strict=True))))


def _verl_values(sample: Sample) -> tuple[Any, ...]:
    columns = _columns(sample)
    extra_info = {name: value for name, value in sample.metadata.items() if name not in _NOT_EXTRA_INFO}
    if isinstance(columns.get("extra_info"), dict):
        extra_info |= columns["extra_info"]
    # verl counts the prompt as a turn.
    extra_info |= {"num_turns": 1 + max(1, len(sample.turns)), "rollout_reward_scores": {}}
    return columns.get("data_source") or sample.source, sample.response, sample.label, extra_info


class _Trl(Convention):
    """Calls a function as TRL's GRPOTrainer does, but with one group at a time."""

    def check(self, prompt: Prompt) -> None:
        columns = _trl_columns(prompt)
        if missing := sorted(self._required.difference(_TRL_NAMES, columns)):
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
            "trainer_state": SimpleNamespace(global_step=step, max_steps=self._max_steps),
            "log_extra": log_extra,
            "log_metric": lambda name, value: log_extra(name, [value] * len(logged)),
        }
        return function(**self._accepted(columns | own))

    def read(self, result: Any, logged: Logged) -> list[Outcome] | Failure:
        if isinstance(plain := super().read(result, logged), Failure):
            return plain
        outcomes = [
            outcome if isinstance(outcome, Failure) else with_extras(outcome, extras)
            for outcome, extras in zip(plain, logged, strict=True)
        ]
        if not isinstance(result, list | tuple):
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
