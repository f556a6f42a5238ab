"""Finds out, by trying each on a few random sequences, which ways of batching leave a model's logits as they are."""

import logging
from collections.abc import Callable, Sequence
from contextlib import nullcontext
from functools import cached_property, partial
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_map

from relax_backends.engine.cohort import Cohort
from relax_backends.model.plain import short_rope_length
from relax_backends.model.policy import Policy
from relax_core import RunError

logger = logging.getLogger(__name__)

_STEPS = 2
_FIRST_WIDTH = 64
_ROUNDING = 3e-4
"""The mean change in log-probs, over their standard deviation, that float32 arithmetic explains."""
_OTHER_ALGORITHM = 3e-3
"""The same between a cached pass and an uncached one, which in recurrent layers share no code."""

Sequences = Sequence[Sequence[int]]


class PlainProbe:
    """Each question is tried once, when it is first asked."""

    def __init__(self, policy: Policy) -> None:
        self._policy = policy
        self._longest = short_rope_length(policy.spec)
        self._verdicts: dict[tuple[str, int], bool] = {}

    @property
    def caches(self) -> bool:
        """Whether its cache is right, with rows of one length repeated, dropped and joined."""
        return self._settings is not None

    @property
    def is_recurrent(self) -> bool:
        return bool(self._settings and self._settings["is_recurrent"])

    def cohort(self) -> Cohort:
        """An empty one, which calls the model as it needs to be called."""
        return Cohort(self._policy, **self._settings or {})

    def joins(self, width: int) -> bool:
        """Whether rows of different lengths can be decoded together, in this many columns."""
        return self._holds(self._joined, width, "Only sequences of one length are decoded together")

    def pads(self, width: int) -> bool:
        """Whether they can be prefilled together too."""
        return self._holds(self._padded, width, "Only prompts of one length are prefilled together")

    @cached_property
    def _settings(self) -> dict[str, bool] | None:
        """The settings of a `Cohort` under which the cache is right, if there are any."""
        policy, length = self._policy, min(12, self._longest)
        first, second = self._sequences(length, length)
        sequences = [first, second, first]

        def uncached() -> Tensor:
            passes = [[sequence[:end] for sequence in sequences] for end in range(length - _STEPS, length + 1)]
            return torch.stack([Cohort(policy).prefill(rows, use_cache=False) for rows in passes])

        def cached(settings: dict[str, bool]) -> Tensor:
            one, other = Cohort(policy, **settings), Cohort(policy, **settings)
            logits = torch.cat([one.prefill([second[:-_STEPS]]), other.prefill([first[:-_STEPS]])])[[1, 0, 1]]
            one.absorb([other])
            one.select([1, 0, 1])
            decoded = _continued(one, logits, sequences)
            other.prefill([sequence[:1] for sequence in sequences])
            settings["is_recurrent"] = other.cache_size() == one.cache_size()
            return decoded

        for settings in ({"needs_positions": False}, {"needs_positions": True}):
            if not (fault := self._fault(partial(cached, settings), uncached, _OTHER_ALGORITHM)):
                return settings
        logger.warning("Each token recomputes its whole sequence, as with a cache %s %s.", policy.spec.name, fault)
        return None

    def _holds(self, batched: Callable[[Sequences], Tensor], width: int, or_else: str) -> bool:
        # Some models count columns and not positions only in long rows, so try again whenever the width doubles.
        width = _FIRST_WIDTH if self.is_recurrent else max(_FIRST_WIDTH, 1 << (width - 1).bit_length())
        width = min(width, self._longest)
        if (key := (or_else, width)) not in self._verdicts:
            sequences = self._sequences(width, max(width * 5 // 8 - 1, _STEPS + 1), _STEPS + 2)

            def alone() -> Tensor:
                return torch.cat([self._padded([sequence]) for sequence in sequences], dim=1)

            if fault := self._fault(partial(batched, sequences), alone, _ROUNDING):
                logger.info("%s, as when padded to %d tokens %s %s.", or_else, width, self._policy.spec.name, fault)
            self._verdicts[key] = not fault
        return self._verdicts[key]

    def _padded(self, sequences: Sequences) -> Tensor:
        cohort = self.cohort()
        if not self.caches:
            return cohort.prefill(sequences, use_cache=False)[None]
        return _continued(cohort, cohort.prefill([sequence[:-_STEPS] for sequence in sequences]), sequences)

    def _joined(self, sequences: Sequences) -> Tensor:
        cohorts = [self.cohort() for _ in sequences]
        logits = [cohort.prefill([sequence[:-_STEPS]]) for cohort, sequence in zip(cohorts, sequences, strict=True)]
        cohorts[0].absorb(cohorts[1:])
        return _continued(cohorts[0], torch.cat(logits), sequences)

    def _sequences(self, *lengths: int) -> list[list[int]]:
        # Special tokens, such as an image's placeholder, lie at either end of a vocabulary.
        random, size = np.random.default_rng(0), self._policy.spec.text_config.vocab_size
        return [random.integers(size // 8, size // 2 + 1, length).tolist() for length in lengths]

    def _fault(self, trial: Callable[[], Tensor], reference: Callable[[], Tensor], tolerance: float) -> str | None:
        """What the model does wrong in the trial, if anything."""
        try:
            with nullcontext() if self._policy.spec.dtype is torch.float32 else _InFloat32():
                # Some models rule tokens out with a huge negative logit.
                found, expected = (run().log_softmax(-1).clamp(min=-100) for run in (trial, reference))
        except Exception as error:
            return f"fails with {error!r}"
        if expected.isnan().any():  # This says nothing of the model once it has other weights.
            raise RunError("The model's logits are not finite. Resume with a lower --lr.")
        return (
            None if ((found - expected).abs().mean(-1) <= tolerance * expected.std(-1)).all() else "gives other logits"
        )


def _continued(cohort: Cohort, logits: Tensor, sequences: Sequences) -> Tensor:
    """[steps + 1, rows, vocabulary]: `logits`, and those after each of the sequences' last tokens."""
    return torch.stack([logits, *(cohort.decode([row[step] for row in sequences]) for step in range(-_STEPS, 0))])


class _InFloat32(TorchFunctionMode):
    """Widens each weight as it is used, because bfloat16's rounding is as large as the errors that are looked for."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        def widened(value: Any) -> Any:
            if isinstance(value, Tensor) and value.dtype is torch.bfloat16:
                return value.float()
            return torch.float32 if value is torch.bfloat16 else value

        return func(*tree_map(widened, args), **tree_map(widened, kwargs or {}))
