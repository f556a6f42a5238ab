"""Reads other logits than the target's out of a chunk: those of given token sets, or the largest."""

import math

import numpy as np
import torch
from torch import Tensor

from relax_backends.kernels.tables import to_device
from relax_core import TokenSets


class Cells:
    """The distinct (row, token) pairs of some token sets, for logits that come `chunk_rows` at a time."""

    def __init__(self, sets: TokenSets, rows: int, vocabulary: int, chunk_rows: int, device: torch.device) -> None:
        is_known = (sets.tokens >= 0) & (sets.tokens < vocabulary)
        cells, cell_of_known = np.unique((sets.rows * vocabulary + sets.tokens)[is_known], return_inverse=True)
        cell_of_entry = np.full(len(is_known), len(cells))
        cell_of_entry[is_known] = cell_of_known
        cell_rows, tokens = np.divmod(cells, vocabulary)
        self.sizes: list[int] = np.bincount(cell_rows // chunk_rows, minlength=-(-rows // chunk_rows) or 1).tolist()
        by_chunk = (to_device(part, device).split(self.sizes) for part in (cell_rows % chunk_rows, tokens))
        self.chunks: list[tuple[Tensor, Tensor]] = list(zip(*by_chunk, strict=True))
        """The index of each chunk's cells in its logits."""
        self.rows, self._cell_of_entry = to_device(cell_rows, device), to_device(cell_of_entry, device)

    def entries(self, log_probs: Tensor) -> Tensor:
        """From [cells] to the sets' [entries]. A token outside the vocabulary has no probability."""
        return torch.cat([log_probs, log_probs.new_full([1], -math.inf)]).index_select(0, self._cell_of_entry)


def likeliest(log_probs: Tensor, tokens: Tensor) -> Tensor:
    """[rows, 2, k]: the log-probs, falling, and then their tokens, which float32 holds exactly."""
    return torch.stack([log_probs, tokens.float()], dim=1)
