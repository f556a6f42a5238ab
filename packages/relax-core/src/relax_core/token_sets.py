"""Sets of tokens for each position of a sample: those that the sampler could draw, and a teacher's likeliest."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple, Self

import numpy as np
from numpy.typing import NDArray

MAX_SAMPLING_MASK = 2048
"""The largest top-k with a sampling mask. SGLang keeps ties at the cut, and returns up to twice as many tokens."""


class TokenSets(NamedTuple):
    """Tokens to score at the positions of some samples' trained tokens, in any order. Both are [entries]."""

    rows: NDArray[np.int64]
    """Which trained token an entry stands in for, counting through each sample in turn."""
    tokens: NDArray[np.int64]


@dataclass(frozen=True, eq=False)
class SamplingMask:
    """The tokens that top-k and top-p left at each position. An empty set stands for the whole vocabulary."""

    sizes: NDArray[np.int32]
    tokens: NDArray[np.int32]
    """The sets, end to end."""
    log_mass: NDArray[np.float32]
    """The log of each set's probability in the engine."""

    @classmethod
    def of(cls, sets: Sequence[Sequence[int] | NDArray[np.int32]], log_mass: Sequence[float]) -> Self:
        tokens = np.concatenate([np.empty(0), *sets]).astype(np.int32)
        return cls(np.array([len(each) for each in sets], np.int32), tokens, np.array(log_mass, np.float32))

    @classmethod
    def empty(cls, positions: int) -> Self:
        return cls(np.zeros(positions, np.int32), np.empty(0, np.int32), np.zeros(positions, np.float32))

    def __len__(self) -> int:
        return len(self.sizes)

    def __add__(self, later: "SamplingMask") -> "SamplingMask":
        return SamplingMask(
            np.concatenate([self.sizes, later.sizes]),
            np.concatenate([self.tokens, later.tokens]),
            np.concatenate([self.log_mass, later.log_mass]),
        )

    def at(self, positions: NDArray[np.bool_]) -> "SamplingMask":
        return SamplingMask(self.sizes[positions], self.tokens[positions.repeat(self.sizes)], self.log_mass[positions])


@dataclass(frozen=True, eq=False)
class TopLogProbs:
    """A model's k likeliest tokens at the `scored` positions of a sample. The other two are [scored positions, k]."""

    scored: NDArray[np.bool_]
    tokens: NDArray[np.int32]
    log_probs: NDArray[np.float32]

    @classmethod
    def empty(cls, positions: int, k: int) -> Self:
        return cls(np.zeros(positions, np.bool_), np.empty((0, k), np.int32), np.empty((0, k), np.float32))

    def __len__(self) -> int:
        return len(self.scored)

    def at(self, positions: NDArray[np.bool_]) -> "TopLogProbs":
        kept = positions[self.scored]
        return TopLogProbs(self.scored[positions], self.tokens[kept], self.log_probs[kept])
