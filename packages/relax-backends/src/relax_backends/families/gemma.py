"""Gemma 2, 3 and 4."""

from collections.abc import Mapping, Sequence
from typing import Any

from torch import Tensor

from relax_backends.families import encoders
from relax_backends.families.family import Family, Wrapper
from relax_backends.kernels.shapes import Shape
from relax_backends.kernels.tables import KeysAndValues
from relax_backends.layers.attention import Attention
from relax_backends.layers.embedding import ScaledEmbedding
from relax_backends.layers.experts import Experts
from relax_backends.layers.mlp import GatedMlp
from relax_backends.layers.norms import RMSNorm, ZeroCenteredRMSNorm
from relax_backends.layers.part import Part, Saved
from relax_backends.layers.rotary import Angles
from relax_backends.layers.routers import Router


class Gemma2Attention(Attention):
    def softcap(self, config: Any) -> float | None:
        return getattr(config, "attn_logit_softcapping", None)


class Gemma4Attention(Attention):
    """Its values are normalised, and may be projected as its keys are. The last layers may read an earlier one's."""

    is_kv_shared_layer: bool
    layer_type: str
    v_norm: Any

    def prepare(self, config: Any, earlier: Sequence[Part]) -> Sequence[Shape]:
        if not self.is_kv_shared_layer:
            return super().prepare(config, earlier)
        source = [
            part for part in earlier if isinstance(part, Gemma4Attention) and part.layer_type == self.layer_type
        ][-1]
        self._hidden, self._has_norms, self.shape, self.index = config.hidden_size, True, source.shape, source.index
        return [self.shape]

    def saved(self, has_adapters: bool) -> Saved:
        values, floats = super().saved(has_adapters)
        copies = -3 if self.is_kv_shared_layer else 0 if self.v_proj is None else 1
        return Saved(values + copies * self.shape.key_heads * self.shape.size, floats)

    def keys_and_values(self, hidden: Tensor, angles: Angles) -> KeysAndValues | None:
        if self.is_kv_shared_layer:
            return None
        key = self.k_proj(hidden)[0].unflatten(1, (-1, self.head_dim))
        value = key if self.v_proj is None else self.v_proj(hidden).view_as(key)
        return self.embed(key, "k_norm", angles), self.v_norm(value)


class Gemma4Router(Router):
    per_expert_scale: Tensor

    def weigh(self, logits: Tensor, chosen: Tensor) -> Tensor:
        shares = logits.gather(1, chosen)  # It returns probabilities in place of logits.
        return shares / shares.sum(-1, keepdim=True) * self.per_expert_scale[chosen]


class Gemma4Experts(Experts):
    def top_k(self, config: Any) -> int:
        return int(config.top_k_experts)


def _per_layer_embeddings(model: Any, tokens: Tensor, embedded: Tensor) -> Sequence[Mapping[str, Tensor]]:
    if not model.hidden_size_per_layer_input:
        return [{}] * len(model.layers)
    inputs = model.project_per_layer_inputs(embedded, model.get_per_layer_inputs(tokens[None]))
    return [{"per_layer_input": own} for own in inputs.unbind(2)]


def _refusal(config: Any) -> str | None:
    return "its text attends both ways" if getattr(config, "use_bidirectional_attention", 0) in (True, "all") else None


DECLARED = (
    Family(
        "gemma2",
        {
            "Gemma2TextScaledWordEmbedding": ScaledEmbedding,
            "Gemma2Attention": Gemma2Attention,
            "Gemma2MLP": GatedMlp,
            "Gemma2RMSNorm": ZeroCenteredRMSNorm,
        },
        refusal=_refusal,
    ),
    Family(
        "gemma3_text",
        {
            "Gemma3TextScaledWordEmbedding": ScaledEmbedding,
            "Gemma3Attention": Attention,
            "Gemma3MLP": GatedMlp,
            "Gemma3RMSNorm": ZeroCenteredRMSNorm,
        },
        refusal=_refusal,
    ),
    Family(
        "gemma4_text",
        {
            "Gemma4TextScaledWordEmbedding": ScaledEmbedding,
            "Gemma4TextAttention": Gemma4Attention,
            "Gemma4TextMLP": GatedMlp,
            "Gemma4TextRouter": Gemma4Router,
            "Gemma4TextExperts": Gemma4Experts,
            "Gemma4RMSNorm": RMSNorm,
        },
        layer_inputs=_per_layer_embeddings,
        refusal=_refusal,
    ),
    Family(
        "gemma4_unified_text",
        {
            "Gemma4UnifiedTextScaledWordEmbedding": ScaledEmbedding,
            "Gemma4UnifiedTextAttention": Gemma4Attention,
            "Gemma4UnifiedTextMLP": GatedMlp,
            "Gemma4UnifiedRMSNorm": RMSNorm,
        },
        refusal=_refusal,
    ),
    Wrapper(
        "gemma3",
        encoders=("model.vision_tower", "model.multi_modal_projector"),
        inputs={"image": ("pixel_values",)},
        encode=encoders.gemma3,
        is_bidirectional=True,
        caps_logits=False,
    ),
    Wrapper("gemma4"),
    Wrapper("gemma4_unified"),
)
