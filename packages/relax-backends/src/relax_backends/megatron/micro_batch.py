"""Sequence packing for Megatron, and the part of a pack that one context-parallel rank computes."""

import math
from dataclasses import dataclass
from typing import Any

import numpy as np
from torch import Tensor

from relax_backends.kernels.tables import to_device
from relax_backends.megatron.library import PackedSeqParams
from relax_backends.megatron.shards import GroupRank
from relax_backends.model.media_tokens import Placement, placements, rotary_positions
from relax_backends.model.spec import ModelSpec
from relax_backends.trainer.packing import input_keys, model_input, predicting
from relax_core import Floats, Integers, Sample


@dataclass(frozen=True, kw_only=True)
class MicroBatch:
    samples: list[Sample]
    tokens: Tensor
    """This rank's tokens."""
    media: list[Placement]
    """The media items among `tokens`."""
    positions: Tensor
    """Rotary positions, [axes, tokens]: those of the whole pack if it has media, or else of its longest sequence."""
    packing: Any
    """Where the sequences start, for Megatron."""
    rows: Tensor
    """Which of `tokens` predict a trained token."""
    targets: Tensor
    """The token that each of `rows` predicts."""
    target_indices: Tensor
    """The index of each of `targets` among all the samples' trained tokens."""
    host_target_indices: Integers
    trained: int
    routed: Integers
    """Where in the pack the tokens are that this rank's routers see."""


@dataclass(frozen=True, kw_only=True)
class Packer:
    """Padding goes at the end of a sequence, where causal attention hides it from every real token."""

    context: GroupRank
    sequence_shards: int
    """Ranks among which sequence parallelism splits this rank's tokens."""
    sequence_rank: int = 0
    spec: ModelSpec

    def length(self, sample: Sample) -> int:
        return math.ceil(len(model_input(sample)) / self._chunks) * self._chunks

    def pack(self, samples: list[Sample]) -> MicroBatch:
        """With no samples, the pack is a few padding tokens, which keep this rank in step with the others."""
        lengths = [self.length(sample) for sample in samples] or [self._chunks]
        multiple = math.lcm(self._chunks, self.context.count * self.sequence_shards)
        lengths[-1] += -sum(lengths) % multiple
        bounds = np.cumsum([0, *lengths])
        tokens, targets = np.zeros(bounds[-1], dtype=np.int64), np.full(bounds[-1], -1)
        for sample, start in zip(samples, bounds, strict=False):
            inputs = input_keys(sample)
            tokens[start : start + len(inputs)] = inputs
            targets[start + predicting(sample)] = sample.tokens[sample.loss_mask]
        is_trained = targets >= 0
        spans = zip(bounds, lengths, strict=False)
        mine = np.concatenate([start + self._positions(length) for start, length in spans])
        rows = np.flatnonzero(is_trained[mine])
        target_indices = is_trained.cumsum()[mine[rows]] - 1
        return MicroBatch(
            samples=samples,
            tokens=self._tensor(tokens[mine].clip(min=0)),
            media=list(placements(tokens[mine], (item for sample in samples for item in sample.media))),
            positions=self._tensor(self._rotary_positions(samples, lengths)),
            packing=self._packing(lengths, bounds),
            rows=self._tensor(rows),
            targets=self._tensor(targets[mine[rows]]),
            target_indices=self._tensor(target_indices),
            host_target_indices=target_indices,
            trained=int(is_trained.sum()),
            routed=np.split(mine, self.sequence_shards)[self.sequence_rank],
        )

    @property
    def _chunks(self) -> int:
        return 2 * self.context.count if self.context.count > 1 else 1

    def _positions(self, length: int) -> Integers:
        """An early and a late chunk of a sequence, so that all ranks attend to equally many keys."""
        chunks = np.arange(length).reshape(self._chunks, -1)
        return chunks[sorted({self.context.rank, self._chunks - 1 - self.context.rank})].ravel()

    def _rotary_positions(self, samples: list[Sample], lengths: list[int]) -> Floats:
        """For the longest sequence, or with media for the whole pack. Megatron tells the two apart by length."""
        if not any(sample.media for sample in samples):
            return rotary_positions(self.spec, range(max(lengths)), ())
        positions = [
            rotary_positions(self.spec, range(max(length, len(sample.tokens))), sample.media)[:, :length]
            for sample, length in zip(samples, lengths, strict=True)
        ]
        return np.hstack(positions)

    def _packing(self, lengths: list[int], bounds: Integers) -> Any:
        starts = self._tensor(bounds).int()
        packing = PackedSeqParams(
            qkv_format="thd",
            cu_seqlens_q=starts,
            cu_seqlens_kv=starts,
            cu_seqlens_q_padded=starts,
            cu_seqlens_kv_padded=starts,
            pad_between_seqs=False,
            max_seqlen_q=max(lengths),
            max_seqlen_kv=max(lengths),
        )
        # For `PackedAttention`, which would otherwise wait for the device in every layer.
        packing.host_lengths = lengths
        return packing

    def _tensor(self, array: Integers | Floats) -> Tensor:
        return to_device(array, self.spec.device)
