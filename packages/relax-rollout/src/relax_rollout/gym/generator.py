"""Run a reasoning-gym generator. Only worker processes call this, so that its global state is theirs alone."""

import contextlib
import dataclasses
import hashlib
import io
import json
import pickle
import random
import warnings
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple, get_type_hints

import numpy as np

from relax_core import InputError, suggest

ENTRY_KEY = "reasoning_gym"
"""Where a prompt's metadata has its `Entry`."""
BLOCK = 25
"""The entries that are tried with one seed."""

_DATASET_SIZE = 100
_HELD_OUT_ONE_IN = 5
_REFUSED = {
    "composite": "it only mixes other generators. List them as sources in prompt_data instead",
    "codeio": "it makes its questions by running programs that a model wrote, with no sandbox",
}


class Generator(NamedTuple):
    name: str
    options: tuple[tuple[str, str], ...]
    """Names and values, as they were written."""

    def dataset(self, seed: int) -> Any:
        with warnings.catch_warnings(action="ignore", category=SyntaxWarning):  # From one of its dependencies.
            from reasoning_gym.factory import DATASETS, create_dataset

        if self.name in _REFUSED:
            raise InputError(f"this generator cannot be used, as {_REFUSED[self.name]}.")
        if self.name not in DATASETS:
            raise InputError(f"there is no such generator. {suggest(self.name, DATASETS.keys() - _REFUSED.keys())}")
        options = {name: _option(DATASETS[self.name][1], name, text) for name, text in self.options}
        try:
            return create_dataset(self.name, size=_DATASET_SIZE, seed=seed, **options)
        except (AssertionError, TypeError, ValueError) as error:
            raise InputError(f"the generator refuses its options: {error}") from None


@dataclasses.dataclass(frozen=True)
class Entry:
    """A question, with what its grader needs. No data file can hold one, so `pickled` is always our own."""

    generator: Generator
    question: str
    answer: str | None
    # Left out of the repr, which a prompt's id covers, because it differs between draws of the same question.
    pickled: bytes = dataclasses.field(repr=False)


class Request(NamedTuple):
    generator: Generator
    seed: int
    held_out: bool
    most: int


def is_held_out(question: str) -> bool:
    """The text alone decides, so no seed or option can put a held-out question into training."""
    return int.from_bytes(hashlib.blake2b(question.encode(), digest_size=8).digest()) % _HELD_OUT_ONE_IN == 0


def load_in_worker() -> Callable[[Request], list[Entry] | InputError]:
    def generate(request: Request) -> list[Entry] | InputError:
        try:
            with contextlib.redirect_stdout(io.StringIO()):
                return [entry for _, entry in zip(range(request.most), _entries(request), strict=False)]
        except InputError as error:
            return error

    return generate


def _entries(request: Request) -> Iterator[Entry]:
    """A new dataset, read from its start, since some carry state from one entry to the next."""
    # Some draw from the global generators, and one hands its seed to NumPy, which takes 32 bits.
    seed = request.seed % 2**31
    random.seed(seed)
    np.random.seed(seed)
    dataset, errors = request.generator.dataset(seed), []
    for index in range(BLOCK):
        try:
            entry = dataset[index]
        except Exception as error:  # A few give up on some seeds, and do so every time.
            errors.append(f"{type(error).__name__}: {error}")
            continue
        if "Integral(" in str(entry["answer"]):  # SymPy could not solve it, so the label only repeats the question.
            continue
        if is_held_out(entry["question"]) == request.held_out:
            yield Entry(request.generator, entry["question"], entry["answer"], pickle.dumps(entry))
    if len(errors) == BLOCK:
        raise InputError(f"the generator failed {BLOCK} times in a row, so check its options. {errors[0]}")


def _option(config: type, name: str, text: str) -> Any:
    """The value as JSON, or else as text, converted to the option's type."""
    from pydantic import TypeAdapter, ValidationError

    names = {field.name for field in dataclasses.fields(config)} - {"seed", "size"}
    if name in ("seed", "size"):
        raise InputError(f"'{name}' is the run's to choose. Set --seed, --num-rollout or --eval-max-prompts.")
    if name not in names:
        raise InputError(f"there is no option '{name}'. {suggest(name, names) if names else 'It has none.'}")
    kind = TypeAdapter(get_type_hints(config)[name])
    with contextlib.suppress(ValueError):
        value, default = json.loads(text), getattr(config(), name)
        if type(value) is type(default) or (isinstance(value, list) and isinstance(default, tuple)):
            return type(default)(value)  # Some options' annotations do not fit even their defaults.
        return kind.validate_python(value)
    try:
        return kind.validate_python(text)
    except ValidationError as error:
        raise InputError(f"the option {name} cannot be '{text}'. {error.errors()[0]['msg']}.") from None
