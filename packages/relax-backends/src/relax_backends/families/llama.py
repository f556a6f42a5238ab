"""Families with Llama's layout: Llama, Mistral, OLMo 3 and SmolLM3."""

from typing import Any

from torch import Tensor

from relax_backends.families import encoders
from relax_backends.families.family import Family, Wrapper
from relax_backends.layers.attention import Attention
from relax_backends.layers.experts import Experts
from relax_backends.layers.mlp import GatedMlp
from relax_backends.layers.norms import RMSNorm
from relax_backends.layers.routers import Router


class MistralAttention(Attention):
    def window(self, config: Any) -> int | None:
        return getattr(config, "sliding_window", None)


class Ministral3Attention(MistralAttention):
    config: Any

    def scale_query(self, query: Tensor, position_ids: Tensor) -> Tensor:
        rope = self.config.rope_parameters
        periods: Tensor = position_ids.view(-1, 1, 1) // rope["original_max_position_embeddings"]
        return query * (1 + float(rope["llama_4_scaling_beta"]) * periods.log1p()).to(query.dtype)


class Olmo3Attention(Attention):
    norm_span = "all heads"


_SMOLVLM: dict[str, Any] = {
    "language_model": "model.text_model",
    "encoders": ("model.vision_model", "model.connector"),
    "inputs": {"image": ("pixel_values",)},
    "encode": encoders.smolvlm,
}

DECLARED = (
    Family("llama", {"LlamaAttention": Attention, "LlamaMLP": GatedMlp, "LlamaRMSNorm": RMSNorm}),
    Family("mistral", {"MistralAttention": MistralAttention, "MistralMLP": GatedMlp, "MistralRMSNorm": RMSNorm}),
    Family("ministral", {"MinistralAttention": Attention, "MinistralMLP": GatedMlp, "MinistralRMSNorm": RMSNorm}),
    Family(
        "ministral3",
        {"Ministral3Attention": Ministral3Attention, "Ministral3MLP": GatedMlp, "Ministral3RMSNorm": RMSNorm},
    ),
    Family(
        "mixtral",
        {
            "MixtralAttention": MistralAttention,
            "MixtralTopKRouter": Router,
            "MixtralExperts": Experts,
            "MixtralRMSNorm": RMSNorm,
        },
    ),
    Family("olmo3", {"Olmo3Attention": Olmo3Attention, "Olmo3MLP": GatedMlp, "Olmo3RMSNorm": RMSNorm}),
    Family("smollm3", {"SmolLM3Attention": Attention, "SmolLM3MLP": GatedMlp, "SmolLM3RMSNorm": RMSNorm}),
    Wrapper("idefics3", **_SMOLVLM),
    Wrapper("smolvlm", **_SMOLVLM),
    Wrapper(
        "mistral3",
        encoders=("model.vision_tower", "model.multi_modal_projector"),
        inputs={"image": ("pixel_values", "image_sizes")},
        encode=encoders.mistral3,
    ),
)
