"""The order in which recurrent layers walk a prefix tree. Their state forks wherever the tree does."""

from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from relax_backends.kernels.tables import to_device
from relax_core import Integers


@dataclass(frozen=True)
class Chunks:
    """Runs of consecutive rows with no fork inside, in an order in which each comes after the one that it continues.

    States are numbered with the initial ones first, and then the one after each chunk.
    """

    table: Tensor
    """[chunks, 3]: each chunk's first row, its last-plus-one row, and the state that it starts from."""
    kept: Tensor
    """The states after the kept rows."""
    rows: Tensor
    """[chunks, size]: each chunk's rows, filled up with the number of rows."""
    places: Tensor
    """Each row's index in the flattened `rows`."""


class Chains:
    """Built once for a forward pass and used by every layer.

    Row r continues the earlier row `parents[r]`, or if that is -1 - i, the initial state i. The pass has `rows` rows,
    of which those past `parents` are padding. The states after the rows `kept` are wanted.
    """

    def __init__(
        self, parents: Integers, kept: Integers, rows: int, device: torch.device, initial_count: int = 1
    ) -> None:
        self._initial_count, self._rows, self._device = initial_count, rows, device
        # Padding continues an initial state, and nothing continues it.
        self._parents, self.kept = np.concatenate([parents, [-1], np.arange(len(parents), rows)])[:rows], kept
        self._taps: dict[int, tuple[Tensor, Tensor]] = {}
        self._chunks: dict[int, Chunks] = {}
        own = np.arange(rows)
        self._starts = self._parents != own - 1
        forks = self._parents[self._starts]
        after = np.concatenate([[0], forks[forks >= 0] + 1, kept + 1])
        self._starts[after[after < rows]] = True

    @property
    def mean_length(self) -> float:
        """Rows from one fork to the next."""
        return self._rows / int(self._starts.sum())

    def taps(self, width: int) -> tuple[Tensor, Tensor]:
        """For a convolution: the [rows, width] inputs that each row reads, and the last ones of each kept row.

        Inputs are numbered with the `width - 1` of each initial state first, and then the rows.
        """
        if width not in self._taps:
            history, parents = self._initial_count * (width - 1), self._parents
            before = np.where(parents < 0, -parents * (width - 1) - 1, history + parents)
            before = np.concatenate([np.arange(history) - 1, before])
            columns = [history + np.arange(self._rows)]
            while len(columns) < width:
                columns.insert(0, before[columns[0]])
            taps = np.stack(columns, axis=1)
            self._taps[width] = to_device(taps, self._device), to_device(taps[self.kept, 1:], self._device)
        return self._taps[width]

    def chunks(self, size: int) -> Chunks:
        if size not in self._chunks:
            own = np.arange(self._rows)
            within = (own - np.maximum.accumulate(own * self._starts)) % size
            firsts, chunk_of_row = np.flatnonzero(within == 0), np.cumsum(within == 0) - 1
            parents, state_after = self._parents[firsts], self._initial_count + chunk_of_row
            sources = np.where(parents < 0, -1 - parents, state_after[parents.clip(min=0)])
            table = np.stack([firsts, np.append(firsts[1:], self._rows), sources], axis=1)
            rows, places = np.full(len(firsts) * size, self._rows), chunk_of_row * size + within
            rows[places] = own
            arrays = table, state_after[self.kept], rows.reshape(-1, size), places
            self._chunks[size] = Chunks(*(to_device(array, self._device) for array in arrays))
        return self._chunks[size]
