"""Sequences that go through a model's own forward pass together, with the cache that it returns for them."""

import inspect
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional
from transformers import PreTrainedConfig

from relax_backends.engine.plain_calls import call_of
from relax_backends.kernels.tables import to_device
from relax_backends.model.policy import Policy


class Cohort:
    """Rows end in the same column, so shorter ones are padded on the left.

    A model that `is_recurrent` has a state of one size at any length, so its rows are padded only in the prefill.
    One that `needs_positions` cannot tell them from its cache. Not every model is exact under every operation here:
    `PlainProbe` says which to use.
    """

    def __init__(self, policy: Policy, *, is_recurrent: bool = False, needs_positions: bool = False) -> None:
        self._call, self._device = call_of(policy.module), policy.spec.device
        self._is_recurrent, self._needs_positions = is_recurrent, needs_positions
        self._takes_positions = "position_ids" in inspect.signature(policy.module.forward).parameters
        self._cache: Any = None
        self.lengths: list[int] = []
        self.width = 0

    def prefill(self, sequences: Sequence[Sequence[int]], *, use_cache: bool = True) -> Tensor:
        """[rows, vocabulary]: the logits after each sequence."""
        self.lengths = [len(sequence) for sequence in sequences]
        self.width = max(self.lengths)
        tokens = np.stack([np.pad(sequence, (self.width - len(sequence), 0), "edge") for sequence in sequences])
        self._cache = None
        inputs = self._padding(self.width) or {"attention_mask": np.ones_like(tokens)}
        return self._forward({"input_ids": tokens, **inputs}, use_cache=use_cache)

    def decode(self, tokens: Sequence[int]) -> Tensor:
        """[rows, vocabulary]: the logits after one more token in each row."""
        self.lengths, self.width = [length + 1 for length in self.lengths], self.width + 1
        inputs = {} if self._is_recurrent else self._padding(1)
        return self._forward({"input_ids": np.array(tokens)[:, None], **inputs})

    def select(self, rows: Sequence[int]) -> None:
        """Keep these rows, in this order. A row may be repeated."""
        if list(rows) != list(range(len(self.lengths))):
            index = torch.tensor(rows, device=self._device)
            self._combine([], lambda tensors: tensors[0].index_select(0, index))
            self.lengths = [self.lengths[row] for row in rows]

    def absorb(self, others: Sequence["Cohort"]) -> None:
        """Append the rows of cohorts that are no wider, which cannot be used afterwards."""
        self._combine(others, _concatenate)
        self.lengths += [length for other in others for length in other.lengths]

    def cache_size(self) -> int:
        sizes: list[int] = []

        def count(tensors: list[Tensor]) -> Tensor:
            sizes.append(tensors[0].numel())
            return tensors[0]

        self._combine([], count)
        return sum(sizes)

    def _padding(self, new: int) -> dict[str, Any]:
        """The mask, and the positions of the last `new` columns, unless the model can do without."""
        if min(self.lengths) == self.width and not self._needs_positions:
            return {}
        positions = np.arange(-self.width, 0) + np.array(self.lengths)[:, None]
        mask = {"attention_mask": (positions >= 0).astype(np.int64)}
        return mask | {"position_ids": positions[:, -new:].clip(min=0)} if self._takes_positions else mask

    def _forward(self, inputs: dict[str, Any], *, use_cache: bool = True) -> Tensor:
        tensors = {name: to_device(array, self._device) for name, array in inputs.items()}
        logits, self._cache = self._call(self._cache, **tensors, use_cache=use_cache, logits_to_keep=1)
        return logits[:, -1].contiguous()

    def _combine(self, others: Sequence["Cohort"], combine: Callable[[list[Tensor]], Tensor]) -> None:
        """Replace each tensor of the cache that has our rows by `combine` of it and the others' in the same place.

        Families have their own classes of cache, and none can concatenate, so this goes through their attributes.
        Whatever else a cache holds, such as its length, stays as it is. One tensor at a time is copied.
        """
        cohorts, seen = [self, *others], set()

        def visit(parts: list[Any]) -> Any:
            first = parts[0]
            if isinstance(first, Tensor):
                pairs = zip(parts, cohorts, strict=True)
                return combine(parts) if all(part.shape[:1] == (len(of.lengths),) for part, of in pairs) else first
            if type(first) is tuple:
                return tuple(visit(list(items)) for items in zip(*parts, strict=True))
            if id(first) in seen or isinstance(first, type | nn.Module | PreTrainedConfig):
                return first
            seen.add(id(first))
            holders: list[Any] = [getattr(part, "__dict__", part) for part in parts]
            keys = range(len(first)) if isinstance(first, list) else holders[0] if isinstance(holders[0], dict) else ()
            for key in keys:
                holders[0][key] = visit([holder[key] for holder in holders])
                for holder in holders[1:]:
                    if isinstance(holder[key], Tensor) and holder is not holders[0]:
                        holder[key] = None
            return first

        self._cache = visit([cohort._cache for cohort in cohorts])


def _concatenate(tensors: list[Tensor]) -> Tensor:
    """By rows. Where a tensor is smaller than the first, which is along its tokens, zeros go in front."""

    def padded(tensor: Tensor) -> Tensor:
        missing = [full - size for full, size in zip(tensors[0].shape[:0:-1], tensor.shape[:0:-1], strict=True)]
        return functional.pad(tensor, [side for count in missing for side in (count, 0)]) if any(missing) else tensor

    return torch.cat([padded(tensor) for tensor in tensors])
