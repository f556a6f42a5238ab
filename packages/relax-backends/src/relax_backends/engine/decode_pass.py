"""A decode step's layers. Each row reads and updates its sequence's part of the caches in place."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from relax_backends.kernels.reference import Kernels
from relax_backends.kernels.shapes import ConvolutionShape
from relax_backends.kernels.tables import DecodeTables, KeysAndValues, KvCache, StateCache
from relax_backends.layers.forward_pass import AttentionLayer, ForwardPass, LatentLayer


@dataclass
class DecodePass(ForwardPass):
    kernels: Kernels
    cache: KvCache
    write_slots: Tensor
    tables: DecodeTables
    states: StateCache
    state_rows: Tensor
    chosen: Tensor | None = None
    """If given, it gets each row's experts, [rows, layers, top k]."""

    def route(self, layer: int, chosen: Tensor) -> Tensor:
        if self.chosen is not None:
            self.chosen[: len(chosen), layer].copy_(chosen)
        return chosen

    def attend(self, layer: AttentionLayer, query: Tensor, own: KeysAndValues | None, sinks: Tensor | None) -> Tensor:
        if own is not None:
            self.kernels.store(*own, self.cache, layer.index, self.write_slots)
        return self.kernels.decode_attention(layer.shape.cached, query, self.cache, layer.index, self.tables, sinks)

    def attend_latent(self, layer: LatentLayer, query: Tensor, latent: Tensor) -> Tensor:
        """The cache is not expanded. The keys' matrix is applied to the queries, and the values' to the output."""
        to_keys, to_values = layer.projections()
        query, rotated = query.split([to_keys.shape[1], layer.shape.rotary_size], dim=-1)
        query = torch.cat([(query.transpose(0, 1) @ to_keys).transpose(0, 1), rotated], dim=-1)
        return (self.attend(layer, query, (latent, latent), None).transpose(0, 1) @ to_values.mT).transpose(0, 1)

    def convolve(
        self, index: int, shape: ConvolutionShape, inputs: Tensor, weight: Tensor, bias: Tensor | None
    ) -> Tensor:
        return self.kernels.convolve_step(inputs, weight, bias, shape.has_silu, self.states, index, self.state_rows)

    def delta_rule(self, index: int, inputs: Sequence[Tensor]) -> Tensor:
        return self.kernels.delta_rule_step(inputs, self.states, index, self.state_rows)
