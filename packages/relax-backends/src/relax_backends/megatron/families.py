"""The model families, each as a table from Megatron's parameters to Hugging Face's. Imports without Megatron."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from enum import Enum, auto
from typing import TYPE_CHECKING, Any

from relax_core import InputError

if TYPE_CHECKING:
    from relax_backends.model.spec import ModelSpec


class Split(Enum):
    """How tensor-parallel ranks share a parameter."""

    NONE = auto()
    ROWS = auto()
    """Into equal blocks of rows, the last of which may end in padding."""
    COLUMNS = auto()
    HEADS = auto()
    """By rows, after the sources are interleaved for each key-value head."""
    HEADS_WITH_GATES = auto()
    """The same, where the first source has an output gate after each query. A group's queries precede its gates."""
    GATED = auto()
    """Each rank has its rows of the gate, then its rows of the up projection."""
    LINEAR_HEADS = auto()
    """Each rank has its heads of the queries, keys and values that the first source stacks, then of other sources."""


@dataclass(frozen=True)
class Rule:
    """One parameter: its names under plain and TransformerEngine layers, and the tensors that it is made of."""

    names: tuple[str, ...]
    sources: tuple[str, ...]
    split: Split = Split.NONE


def _in_layer(names: str, sources: str, split: Split = Split.NONE) -> Rule:
    return Rule(
        tuple(f"decoder.layers.{{layer}}.{name}" for name in names.split()),
        tuple(f"{{body}}.layers.{{layer}}.{source}" for source in sources.split()),
        split,
    )


EMBEDDING, HEAD = "{body}.embed_tokens.weight", "lm_head.weight"
"""Here and in the rules, `body` is the name of the language model within the whole."""
FUSED_EXPERTS = {"gate_up_proj": ("gate_proj", "up_proj"), "down_proj": ("down_proj",)}
"""transformers holds all experts of a layer in [experts, rows, columns], whose rows stack these projections."""

_QKV = "self_attn.q_proj.{0} self_attn.k_proj.{0} self_attn.v_proj.{0}"


def _qkv(split: Split) -> tuple[Rule, ...]:
    return tuple(_in_layer(f"self_attention.linear_qkv.{end}", _QKV.format(end), split) for end in ("weight", "bias"))


_WITHOUT_QKV = (
    Rule(("embedding.word_embeddings.weight",), (EMBEDDING,), Split.ROWS),
    Rule(("decoder.final_layernorm.weight",), ("{body}.norm.weight",)),
    Rule(("output_layer.weight",), (HEAD,), Split.ROWS),
    _in_layer("input_layernorm.weight self_attention.linear_qkv.layer_norm_weight", "input_layernorm.weight"),
    _in_layer("self_attention.linear_proj.weight", "self_attn.o_proj.weight", Split.COLUMNS),
    _in_layer("self_attention.linear_proj.bias", "self_attn.o_proj.bias"),
    _in_layer("pre_mlp_layernorm.weight mlp.linear_fc1.layer_norm_weight", "post_attention_layernorm.weight"),
    _in_layer("mlp.linear_fc1.weight", "mlp.gate_proj.weight mlp.up_proj.weight", Split.GATED),
    _in_layer("mlp.linear_fc2.weight", "mlp.down_proj.weight", Split.COLUMNS),
)
_DECODER = _WITHOUT_QKV + _qkv(Split.HEADS)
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
_SHARED = "mlp.shared_expert.{}_proj.weight"
_SHARED_EXPERT = (
    _in_layer("mlp.shared_experts.linear_fc1.weight", f"{_SHARED.format('gate')} {_SHARED.format('up')}", Split.GATED),
    _in_layer("mlp.shared_experts.linear_fc2.weight", _SHARED.format("down"), Split.COLUMNS),
    _in_layer("mlp.shared_experts.gate_weight", "mlp.shared_expert_gate.weight"),
)
_IN_PROJ = " ".join(f"linear_attn.in_proj_{part}.weight" for part in ("qkv", "z", "b", "a"))
_GATED_DELTA_NET = (
    _in_layer("self_attention.in_proj.layer_norm_weight", "input_layernorm.weight"),
    _in_layer("self_attention.in_proj.weight", _IN_PROJ, Split.LINEAR_HEADS),
    _in_layer("self_attention.conv1d.weight", "linear_attn.conv1d.weight", Split.LINEAR_HEADS),
    _in_layer("self_attention.dt_bias", "linear_attn.dt_bias", Split.ROWS),
    _in_layer("self_attention.A_log", "linear_attn.A_log", Split.ROWS),
    _in_layer("self_attention.out_norm.weight", "linear_attn.norm.weight"),
    _in_layer("self_attention.out_proj.weight", "linear_attn.out_proj.weight", Split.COLUMNS),
)
_QWEN3_5 = _WITHOUT_QKV + _qkv(Split.HEADS_WITH_GATES) + _QK_NORMS + _GATED_DELTA_NET

FAMILIES = {
    "llama": _DECODER + _MLP_BIASES,
    "mistral": _DECODER,
    "qwen2": _DECODER,
    "qwen3": _DECODER + _QK_NORMS,
    "qwen3_moe": _DECODER + _QK_NORMS + _EXPERTS,
    "qwen3_vl_text": _DECODER + _QK_NORMS,
    "qwen3_vl_moe_text": _DECODER + _QK_NORMS + _EXPERTS,
    "qwen3_omni_moe_text": _DECODER + _QK_NORMS + _EXPERTS,
    "qwen3_5_text": _QWEN3_5,
    "qwen3_5_moe_text": _QWEN3_5 + _EXPERTS + _SHARED_EXPERT,
}
"""By the language model's `model_type`."""
# The rotary types whose frequencies do not change with the sequence's length.
_ROPE_TYPES = ("default", "linear", "llama3", "yarn")


def is_qwen3_5(config: Any) -> bool:
    """It has Gated DeltaNet layers, gated attention, zero-centred norms and a partial rotary embedding."""
    return config.model_type in ("qwen3_5_text", "qwen3_5_moe_text")


def deepstack_depth(architecture: Any) -> int:
    """How many of the first layers have an image's features added to their output."""
    depth = len(getattr(getattr(architecture, "vision_config", None), "deepstack_visual_indexes", ()))
    return min(depth, int(architecture.get_text_config().num_hidden_layers))


def thinker_name(name: str) -> str:
    """A parameter's name in Qwen3-Omni's files, without their `thinker.` prefix."""
    if name.startswith("model.language_model."):
        return name.replace("language_model.", "", 1)
    return name.removeprefix("model.")


def require_supported(spec: ModelSpec, options: Mapping[str, Any] | None) -> None:
    if reason := unsupported_reason(spec, options):
        raise InputError(f"Megatron cannot run {spec.name}: {reason}. Use --train-backend torch.")


def unsupported_reason(spec: ModelSpec, options: Mapping[str, Any] | None = None) -> str | None:
    """Why Megatron cannot run this model, or None if it can. `options` are those of a trainer."""
    config: Any = spec.text_config if spec.media_family else spec.architecture
    if spec.adapter:
        return f"{spec.adapter.files.name} is an adapter on it"
    if config.model_type not in FAMILIES:
        return f"{config.model_type} is not one of {', '.join(FAMILIES)}"
    if getattr(config, "sliding_window", None) is not None and config.model_type != "mistral":
        return "it has a sliding window"
    if (rope_type := config.rope_parameters["rope_type"]) not in _ROPE_TYPES:
        return f"its rope_type, {rope_type}, is not one of {', '.join(_ROPE_TYPES)}"
    if config.rope_parameters.get("partial_rotary_factor", 1) != 1:
        if not is_qwen3_5(config):
            return "it has a partial_rotary_factor"
        if rope_type == "yarn":
            return "with its partial_rotary_factor, yarn scales only a part of each head"
    if is_qwen3_5(config) and (options or {}).get("deterministic_mode"):
        return "under deterministic_mode, Megatron's Gated DeltaNet takes no packed sequences"
    if config.hidden_act not in ("silu", "swish"):
        return f"its hidden_act is {config.hidden_act}, not silu"
    if getattr(config, "num_experts_per_tok", None) == 1 and normalises_experts(config):
        return "it has norm_topk_prob with one expert a token, which leaves the router no gradient"
    if spec.media_family and not (spec.freeze_encoders or spec.lora) and (options or {}).get("overlap_grad_reduce"):
        return (
            "overlap_grad_reduce would wait for the gradients of encoders that a micro-batch does not use, "
            "so it needs --freeze-encoders"
        )
    return None


def normalises_experts(config: Any) -> bool:
    """Whether the chosen experts' weights sum to 1. Qwen3-VL and Qwen3.5 have no switch for it."""
    always = config.model_type in ("qwen3_vl_moe_text", "qwen3_5_moe_text")
    return bool(always or getattr(config, "norm_topk_prob", False))
