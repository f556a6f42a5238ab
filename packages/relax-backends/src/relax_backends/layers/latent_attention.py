"""Multi-head latent attention (DeepSeek-AI, 2024). The cache holds one short vector for each token."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from relax_backends.kernels.shapes import AttentionShape, Shape
from relax_backends.kernels.tables import KeysAndValues
from relax_backends.layers.forward_pass import current_pass
from relax_backends.layers.part import Part, Saved
from relax_backends.layers.rotary import Angles, rotate


class LatentAttention(Part):
    scaling: float
    q_proj: Any
    q_a_proj: Any
    q_a_layernorm: Any
    q_b_proj: Any
    kv_a_proj_with_mqa: Any
    kv_a_layernorm: Any
    kv_b_proj: Any
    o_proj: Any

    def prepare(self, config: Any, earlier: Sequence[Part]) -> Sequence[Shape]:
        self._hidden, self._query_rank = config.hidden_size, config.q_lora_rank or 0
        self._unrotated, self._is_interleaved = config.qk_nope_head_dim, config.rope_interleave
        self.shape = AttentionShape(
            heads=config.num_attention_heads,
            key_heads=config.num_attention_heads,
            size=config.qk_nope_head_dim + config.qk_rope_head_dim,
            value_size=config.v_head_dim,
            scale=self.scaling,
            latent_size=config.kv_lora_rank,
            rotary_size=config.qk_rope_head_dim,
        )
        return [self.shape]

    def saved(self, has_adapters: bool) -> Saved:
        shape = self.shape
        narrow = 2 * (self._query_rank + shape.latent_size)
        return Saved(self._hidden + narrow + 2 * shape.heads * (shape.size + shape.value_size), shape.heads + 2)

    def forward(self, hidden_states: Tensor, position_embeddings: Angles, **_: Any) -> tuple[Tensor, None]:
        hidden, shape = hidden_states[0], self.shape
        query = self.q_b_proj(self.q_a_layernorm(self.q_a_proj(hidden))) if self._query_rank else self.q_proj(hidden)
        query, query_end = query.unflatten(1, (shape.heads, -1)).split([self._unrotated, shape.rotary_size], dim=-1)
        latent, key_end = self.kv_a_proj_with_mqa(hidden)[:, None].split(
            [shape.latent_size, shape.rotary_size], dim=-1
        )
        query = torch.cat([query, self._rotated(query_end, position_embeddings)], dim=-1)
        latent = torch.cat([self.kv_a_layernorm(latent), self._rotated(key_end, position_embeddings)], dim=-1)
        return self.o_proj(current_pass().attend_latent(self, query, latent).flatten(1)[None]), None

    def expand(self, latent: Tensor) -> KeysAndValues:
        shape = self.shape
        latent, key_end = latent.split([shape.latent_size, shape.rotary_size], dim=-1)
        both = self.kv_b_proj(latent[:, 0].contiguous()).unflatten(1, (shape.heads, -1))
        key, value = both.split([self._unrotated, shape.value_size], dim=-1)
        return torch.cat([key, key_end.expand(-1, shape.heads, -1)], dim=-1), value.contiguous()

    def projections(self) -> tuple[Tensor, Tensor]:
        layer = self.kv_b_proj
        weight = layer.merged_weight() if hasattr(layer, "merged_weight") else layer.weight
        by_head = weight.unflatten(0, (self.shape.heads, -1))
        return by_head[:, : self._unrotated], by_head[:, self._unrotated :]

    def _rotated(self, states: Tensor, angles: Angles) -> Tensor:
        if self._is_interleaved:
            states = states.unflatten(2, (-1, 2)).mT.flatten(2)
        return rotate(self.kernels, states, angles)
