"""The model families, each as a table from Megatron's parameters to Hugging Face's. Imports without Megatron."""

from __future__ import annotations

from dataclasses import dataclass
from enum import Enum, auto
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from relax_backends.model.spec import ModelSpec


class Split(Enum):
    """How tensor-parallel ranks share a parameter."""

    NONE = auto()
    ROWS = auto()
    """In equal runs, the last of which may end in padding."""
    COLUMNS = auto()
    HEADS = auto()
    """By rows, after the sources are interleaved for each key-value head."""
    GATED = auto()
    """Each rank has its rows of the gate, then its rows of the up projection."""


@dataclass(frozen=True)
class Rule:
    """One parameter: its names under plain and TransformerEngine layers, and the tensors that it is made of."""

    names: tuple[str, ...]
    sources: tuple[str, ...]
    split: Split = Split.NONE


def _in_layer(names: str, sources: str, split: Split = Split.NONE) -> Rule:
    return Rule(
        tuple(f"decoder.layers.{{layer}}.{name}" for name in names.split()),
        tuple(f"model.layers.{{layer}}.{source}" for source in sources.split()),
        split,
    )


EMBEDDING, HEAD = "model.embed_tokens.weight", "lm_head.weight"
FUSED_EXPERTS = {"gate_up_proj": ("gate_proj", "up_proj"), "down_proj": ("down_proj",)}
"""transformers holds all experts of a layer in [experts, rows, columns], whose rows stack these projections."""

_QKV = "self_attn.q_proj.{0} self_attn.k_proj.{0} self_attn.v_proj.{0}"
_DECODER = (
    Rule(("embedding.word_embeddings.weight",), (EMBEDDING,), Split.ROWS),
    Rule(("decoder.final_layernorm.weight",), ("model.norm.weight",)),
    Rule(("output_layer.weight",), (HEAD,), Split.ROWS),
    _in_layer("input_layernorm.weight self_attention.linear_qkv.layer_norm_weight", "input_layernorm.weight"),
    _in_layer("self_attention.linear_qkv.weight", _QKV.format("weight"), Split.HEADS),
    _in_layer("self_attention.linear_qkv.bias", _QKV.format("bias"), Split.HEADS),
    _in_layer("self_attention.linear_proj.weight", "self_attn.o_proj.weight", Split.COLUMNS),
    _in_layer("self_attention.linear_proj.bias", "self_attn.o_proj.bias"),
    _in_layer("pre_mlp_layernorm.weight mlp.linear_fc1.layer_norm_weight", "post_attention_layernorm.weight"),
    _in_layer("mlp.linear_fc1.weight", "mlp.gate_proj.weight mlp.up_proj.weight", Split.GATED),
    _in_layer("mlp.linear_fc2.weight", "mlp.down_proj.weight", Split.COLUMNS),
)
_MLP_BIASES = (
    _in_layer("mlp.linear_fc1.bias", "mlp.gate_proj.bias mlp.up_proj.bias", Split.GATED),
    _in_layer("mlp.linear_fc2.bias", "mlp.down_proj.bias"),
)
_QK_NORMS = (
    _in_layer("self_attention.q_layernorm.weight", "self_attn.q_norm.weight"),
    _in_layer("self_attention.k_layernorm.weight", "self_attn.k_norm.weight"),
)
_EXPERT = "mlp.experts.local_experts.{{expert}}.{0}.weight mlp.experts.{0}.weight{{expert}}"
_EXPERTS = (
    _in_layer("mlp.router.weight", "mlp.gate.weight"),
    _in_layer(_EXPERT.format("linear_fc1"), "mlp.experts.gate_up_proj", Split.GATED),
    _in_layer(_EXPERT.format("linear_fc2"), "mlp.experts.down_proj", Split.COLUMNS),
)

FAMILIES = {
    "llama": _DECODER + _MLP_BIASES,
    "qwen2": _DECODER,
    "qwen3": _DECODER + _QK_NORMS,
    "qwen3_moe": _DECODER + _QK_NORMS + _EXPERTS,
}
# Those whose frequencies do not change with the sequence's length.
_ROPE_TYPES = ("default", "linear", "llama3", "yarn")


def unsupported_reason(spec: ModelSpec) -> str | None:
    """Why Megatron cannot run this model, or None if it can."""
    config: Any = spec.architecture
    if config.model_type not in FAMILIES:
        return f"{config.model_type} is not one of {', '.join(FAMILIES)}"
    if getattr(config, "sliding_window", None) is not None:
        return "it has a sliding window"
    if (rope_type := config.rope_parameters["rope_type"]) not in _ROPE_TYPES:
        return f"its rope_type, {rope_type}, is not one of {', '.join(_ROPE_TYPES)}"
    if config.rope_parameters.get("partial_rotary_factor", 1) != 1:
        return "it has a partial_rotary_factor"
    if config.hidden_act not in ("silu", "swish"):
        return f"its hidden_act is {config.hidden_act}, not silu"
    if getattr(config, "norm_topk_prob", False) and config.num_experts_per_tok == 1:
        return "it has norm_topk_prob with one expert a token, which leaves the router no gradient"
    return None
