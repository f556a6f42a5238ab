"""The endless, repeatable order in which training prompts are drawn."""

import hashlib
import json
from collections.abc import Sequence
from dataclasses import replace
from fractions import Fraction
from functools import cached_property

import numpy as np
from numpy.typing import NDArray

from relax_core import Prompt
from relax_rollout.data.endless_table import EndlessTable
from relax_rollout.data.locations import is_empty_task
from relax_rollout.data.table import PromptTable

# A resumed run may draw from two epochs at once: prompts that it reissues, and new ones.
_CACHED_EPOCHS = 2


class PromptStream:
    """A `PromptSource`. It has no cursor: the seed and an index decide a prompt, so a resume needs no state."""

    def __init__(self, tables: Sequence[PromptTable], *, seed: int, shuffle: bool) -> None:
        self.tables = list(tables)
        self._seed = seed
        self._shuffle = shuffle
        weights = [Fraction(str(table.source.weight)) for table in tables]
        # Each source's share of the draws that the sources before it leave. The last one's is 1.
        self._shares = [weight / sum(weights[position:]) for position, weight in enumerate(weights)]
        self._orders: list[dict[int, NDArray[np.intp]]] = [{} for _ in tables]

    def __len__(self) -> int:
        """How many rows were kept, over all sources."""
        return sum(map(len, self.tables))

    @property
    def longest(self) -> int:
        """The most tokens in any prompt."""
        return max(table.longest for table in self.tables)

    @cached_property
    def fingerprint(self) -> str:
        """Equal for streams that draw the same tokens, media and labels in the same order, whatever their paths."""
        digests = [table.digest() for table in self.tables]
        facts = [digests, [str(share) for share in self._shares], self._shuffle, self._seed]
        return hashlib.sha256(json.dumps(facts).encode()).hexdigest()

    def peek(self, index: int) -> Prompt:
        """The prompt without its media, which are slow to decode."""
        return self.draw(index, with_media=False)

    def draw(self, index: int, *, with_media: bool = True) -> Prompt:
        if index < 0:
            raise IndexError(f"prompt index {index} is negative")
        position, earlier_draws = self._source_of(int(index))
        table = self.tables[position]
        if isinstance(table, EndlessTable):
            return table.fresh(earlier_draws)
        epoch, row = divmod(earlier_draws, len(table))
        row = int(self._order(position, epoch)[row]) if self._shuffle else row
        prompt = table[row] if with_media else table.row_without_media(row)
        if is_empty_task(table.source.path):  # An environment can make up a new task for every draw.
            seed = prompt.metadata["seed"] + epoch * len(table)
            return replace(prompt, id=f"{seed:016x}", metadata={**prompt.metadata, "seed": seed})
        return prompt

    def _source_of(self, index: int) -> tuple[int, int]:
        """Which source gives draw `index`, and how many it gave before.

        Of n draws a source takes round(n * share), and passes the rest on. Unlike a random choice, this keeps
        every batch close to the weights and needs no count of the past.
        """
        for position, share in enumerate(self._shares[:-1]):
            before, after = (int(draws * share + Fraction(1, 2)) for draws in (index, index + 1))
            if after > before:
                return position, before
            index -= before
        return len(self._shares) - 1, index

    def _order(self, position: int, epoch: int) -> NDArray[np.intp]:
        orders = self._orders[position]
        if epoch not in orders:
            if len(orders) == _CACHED_EPOCHS:
                del orders[next(iter(orders))]
            # NumPy keeps a bit generator's raw output the same across versions, but not `permutation`'s.
            bits = np.random.PCG64(np.random.SeedSequence(self._seed % 2**64, spawn_key=(position, epoch)))
            orders[epoch] = np.argsort(bits.random_raw(len(self.tables[position])), kind="stable")
        return orders[epoch]
