"""Grouped-query attention, with the options that families add to Llama's."""

from collections.abc import Sequence
from typing import Any, Literal

from torch import Tensor

from relax_backends.kernels.shapes import AttentionShape, Shape
from relax_backends.kernels.tables import KeysAndValues
from relax_backends.layers.forward_pass import current_pass
from relax_backends.layers.part import Part, Saved
from relax_backends.layers.rotary import Angles, rotate


class Attention(Part):
    """It reads `head_dim`, `scaling` and the projections, and `sliding_window`, `sinks` and the norms if they exist.

    A family's variant is a subclass that sets the attributes below, or overrides a method.
    """

    output_name = "o_proj"
    norm_names = ("q_norm", "k_norm")
    norm_span: Literal["head", "all heads"] = "head"
    has_output_gate = False
    """Whether `q_proj` also gives a gate for each head, whose sigmoid multiplies the head's output."""
    use_rope = True

    head_dim: int
    scaling: float
    rotary_size: int
    q_proj: Any
    k_proj: Any
    v_proj: Any

    def prepare(self, config: Any, earlier: Sequence[Part]) -> Sequence[Shape]:
        self._hidden, self._has_norms = config.hidden_size, hasattr(self, self.norm_names[0])
        self.shape = AttentionShape(
            heads=getattr(self, self.output_name).in_features // self.head_dim,
            key_heads=self.k_proj.out_features // self.head_dim,
            size=self.head_dim,
            value_size=self.head_dim,
            scale=self.scaling,
            window=self.window(config) or 0,
            softcap=self.softcap(config) or 0,
            has_sinks=hasattr(self, "sinks"),
            rotary_size=self.rotary_size,
        )
        return [self.shape]

    def window(self, config: Any) -> int | None:
        return getattr(self, "sliding_window", None)

    def softcap(self, config: Any) -> float | None:
        return None

    def saved(self, has_adapters: bool) -> Saved:
        heads, key_heads, size = self.shape.heads, self.shape.key_heads, self.shape.size
        normed = (heads + key_heads) * self._has_norms
        per_channel = 2 * (heads + key_heads) + normed + 2 * heads * self.has_output_gate
        return Saved(self._hidden + per_channel * size, heads + normed)

    def forward(
        self, hidden_states: Tensor, position_embeddings: Angles, position_ids: Tensor, **_: Any
    ) -> tuple[Tensor, None]:
        """`hidden_states` is [1, rows, hidden]."""
        query = self.q_proj(hidden_states)[0].unflatten(1, (self.shape.heads, -1))
        query, gate = query.chunk(2, dim=-1) if self.has_output_gate else (query, None)
        query = self.scale_query(self.embed(query, self.norm_names[0], position_embeddings), position_ids)
        own = self.keys_and_values(hidden_states, position_embeddings)
        output = current_pass().attend(self, query, own, getattr(self, "sinks", None))
        output = output if gate is None else output * gate.sigmoid()
        return getattr(self, self.output_name)(output.flatten(1)[None]), None

    def keys_and_values(self, hidden: Tensor, angles: Angles) -> KeysAndValues | None:
        key, value = (project(hidden)[0].unflatten(1, (-1, self.head_dim)) for project in (self.k_proj, self.v_proj))
        return self.embed(key, self.norm_names[1], angles), value

    def embed(self, states: Tensor, norm_name: str, angles: Angles) -> Tensor:
        """Normalise and rotate [rows, heads, size]."""
        if self._has_norms:
            norm = getattr(self, norm_name)
            states = norm(states) if self.norm_span == "head" else norm(states.flatten(1)).view_as(states)
        return rotate(self.kernels, states, angles) if self.use_rope else states.contiguous()

    def scale_query(self, query: Tensor, position_ids: Tensor) -> Tensor:
        return query
