"""Predict a prompt's group from the latest groups of prompts like it, so that a first epoch has something to go by."""

from functools import cached_property
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from relax_core.curriculum.memory import SamplerMemory
from relax_core.episode import seed_of
from relax_core.sample import Prompt

Array = NDArray[np.float64]

# Both are in groups.
_WINDOW, _HALF_LIFE = 1024, 256
_BUCKET_BITS = 8
_SOURCE_RIDGE, _TOKEN_RIDGES = 0.5, (0.5, 4.0, 32.0, 1e6)
_OPTIMISM = 0.5
# The noise in a group's worth starts out as if this many groups had shown this variance.
_PRIOR_GROUPS, _PRIOR_VARIANCE = 2, 0.1
_GOOD_QUANTILE = 0.75


class Prediction(NamedTuple):
    worth: float
    """What its group should teach, from 0 to 1. It is raised where few of the latest prompts were like this one."""
    pass_rate: float
    good_worth: float
    """What is predicted for the better of the latest prompts."""


class Predictor:
    """A ridge regression on a prompt's source and hashed token counts. Its rows are a ring in `memory`."""

    def __init__(self, memory: SamplerMemory) -> None:
        self._memory = memory

    def add(self, prompt: Prompt, worth: float, pass_rate: float) -> None:
        count = self._count()
        self._memory[f"recent/{count % _WINDOW}"] = worth, pass_rate, _source_code(prompt), *_token_counts(prompt)
        self._memory["groups"] = [count + 1]
        vars(self).pop("_fit", None)

    def predict(self, prompt: Prompt) -> Prediction | None:
        """None while none of the latest groups has had any worth."""
        return self._fit.predict(prompt) if self._fit else None

    @cached_property
    def _fit(self) -> "_Fit | None":
        count = self._count()
        rows = np.array([self._memory[f"recent/{n % _WINDOW}"] for n in range(max(0, count - _WINDOW), count)])
        return _Fit(rows) if count and rows[:, 0].any() else None

    def _count(self) -> int:
        return int(self._memory.get("groups", (0,))[0])


class _Fit:
    def __init__(self, rows: Array) -> None:
        """`rows` are [groups, worth + pass rate + source + buckets], the oldest first."""
        targets, sources, counts = rows[:, :2], rows[:, 2], rows[:, 3:]
        weights = 0.5 ** (np.arange(len(rows))[::-1] / _HALF_LIFE)
        self._sources = np.unique(sources)
        self._usual_counts = np.average(np.log1p(counts), axis=0, weights=weights)
        self._means = np.average(targets, axis=0, weights=weights)
        features = self._features(sources, counts)
        weighted = features.T * weights
        gram, moments = weighted @ features, weighted @ (targets - self._means)
        squares = weights @ (targets[:, 0] - self._means[0]) ** 2

        def misfit(ridge: Array) -> float:
            """Twice the negative log marginal likelihood of the worths, with the noise at its best value."""
            left = squares - moments[:, 0] @ np.linalg.solve(gram + np.diag(ridge), moments[:, 0])
            complexity = np.linalg.slogdet(gram + np.diag(ridge)).logabsdet - np.log(ridge).sum()
            return float(weights.sum() * np.log(left + 1e-9) + complexity)

        # Where the tokens say nothing, the strongest ridge wins, so that prompts are not skipped on noise.
        sizes = [counts.shape[1], len(self._sources)]
        ridge = min((np.repeat([each, _SOURCE_RIDGE], sizes) for each in _TOKEN_RIDGES), key=misfit)
        self._covariance = np.linalg.inv(gram + np.diag(ridge))
        self._coefficients = self._covariance @ moments
        left = squares - moments[:, 0] @ self._coefficients[:, 0]
        self._noise = (left + _PRIOR_GROUPS * _PRIOR_VARIANCE) / (weights.sum() + _PRIOR_GROUPS)
        fitted = self._means[0] + features @ self._coefficients[:, 0]
        self._good_worth = float(max(self._means[0], np.quantile(fitted[-_HALF_LIFE:], _GOOD_QUANTILE)))

    def predict(self, prompt: Prompt) -> Prediction:
        (features,) = self._features(np.array([_source_code(prompt)]), _token_counts(prompt)[None])
        worth, pass_rate = self._means + features @ self._coefficients
        doubt = np.sqrt(self._noise * features @ self._covariance @ features)
        return Prediction(max(0.0, worth) + _OPTIMISM * doubt, pass_rate, self._good_worth)

    def _features(self, sources: Array, counts: Array) -> Array:
        # Centring takes out what all prompts share, such as the chat template.
        centred = np.log1p(counts) - self._usual_counts
        centred /= np.maximum(np.linalg.norm(centred, axis=1, keepdims=True), 1.0)
        return np.hstack([centred, sources[:, None] == self._sources])


def _source_code(prompt: Prompt) -> float:
    return float(seed_of(prompt.source) >> 8)  # A float holds 53 bits.


def _token_counts(prompt: Prompt) -> Array:
    """Knuth's multiplicative hash deals the tokens into buckets."""
    buckets = np.array(prompt.tokens, dtype=np.uint32) * np.uint32(2654435761) >> (32 - _BUCKET_BITS)
    return np.bincount(buckets, minlength=2**_BUCKET_BITS).astype(np.float64)
