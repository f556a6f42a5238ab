"""Causal attention over packed sequences in plain torch, since Megatron's own needs TransformerEngine for that."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.attention.bias import causal_lower_right
from torch.nn.functional import scaled_dot_product_attention

from relax_backends.megatron.library import tensor_parallel


class PackedAttention(nn.Module):
    """One kernel call a sequence, so the cost follows the sequences' lengths and not the pack's."""

    def __init__(self, *, softmax_scale: float | None, pg_collection: Any, **_: Any) -> None:
        super().__init__()
        self._scale = softmax_scale
        self._context = pg_collection.cp

    def forward(
        self, query: Tensor, key: Tensor, value: Tensor, _mask: None, *, packed_seq_params: Any, **_: Any
    ) -> Tensor:
        """Each of the three is [tokens, heads, head size], as is the result."""
        lengths: list[int] = packed_seq_params.host_lengths
        rank, count = self._context.rank(), self._context.size()
        if count == 1:
            sequences = zip(query.split(lengths), key.split(lengths), value.split(lengths), strict=True)
            return torch.cat([self._attend(*sequence) for sequence in sequences])
        pairs = tensor_parallel.gather_from_sequence_parallel_region(torch.stack([key, value], 1), group=self._context)
        local_lengths = [length // count for length in lengths]
        outputs = []
        by_sequence = pairs.unflatten(0, (count, -1)).split(local_lengths, dim=1)
        for queries, gathered in zip(query.split(local_lengths), by_sequence, strict=True):
            # Rank r has chunks r and 2 * count - 1 - r of each sequence.
            early, late = gathered.chunk(2, dim=1)
            ordered = torch.cat([early, late.flip(0)]).flatten(0, 1)
            for chunk, index in zip(queries.chunk(2), (rank, 2 * count - 1 - rank), strict=True):
                outputs.append(self._attend(chunk, *ordered[: (index + 1) * len(chunk)].unbind(1)))
        return torch.cat(outputs)

    def _attend(self, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        """The queries belong to the last tokens of the keys' sequence."""
        mask = None if len(query) == len(key) else causal_lower_right(len(query), len(key))
        # enable_gqa would rule out CUDA's memory-efficient kernel, the only fused one for float32.
        key, value = (tensor.repeat_interleave(query.shape[1] // key.shape[1], dim=1) for tensor in (key, value))
        query, key, value = (tensor.transpose(0, 1)[None] for tensor in (query, key, value))
        output = scaled_dot_product_attention(query, key, value, mask, is_causal=mask is None, scale=self._scale)
        return output[0].transpose(0, 1)
