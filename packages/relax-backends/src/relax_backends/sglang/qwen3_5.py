"""What SGLang must be told about a Qwen3.5 model, and which of them it cannot serve."""

from typing import TYPE_CHECKING, Any

from pydantic import JsonValue

if TYPE_CHECKING:
    from relax_backends.model.spec import ModelSpec

# A running request has a state, and up to four more for the prefix cache and for overlap scheduling.
_STATES_PER_REQUEST = 5


def unsupported_reason(config: Any, gpus: int) -> str | None:
    if _attention_interval(config) is None:
        return "its layer_types do not have full attention at a fixed interval"
    if config.attention_bias:
        return "it has an attention_bias"
    if (heads := config.linear_num_key_heads) % gpus:
        return f"--rollout-num-gpus-per-engine {gpus} does not divide its {heads} Gated DeltaNet key heads"
    return None


def config_overrides(spec: "ModelSpec") -> JsonValue:
    """What transformers reads from other keys of config.json than SGLang does, or takes for granted."""
    config = spec.text_config
    overrides: dict[str, JsonValue] = {
        "full_attention_interval": _attention_interval(config),
        "partial_rotary_factor": config.rope_parameters.get("partial_rotary_factor", 1.0),
        "rope_parameters": {"mrope_section": [11, 11, 10], **config.rope_parameters, "mrope_interleaved": True},
    }
    if config is spec.architecture:
        return overrides
    return {"text_config": overrides, "vision_config": {"deepstack_visual_indexes": []}}


def state_slots(config: Any, requests: int, budget: int) -> int:
    """How many recurrent states to keep for so many requests, within `budget` bytes if that holds one request's."""
    state = config.linear_num_value_heads * config.linear_value_head_dim * config.linear_key_head_dim
    slot_bytes: int = 4 * state * config.layer_types.count("linear_attention")
    return max(min(_STATES_PER_REQUEST * requests, budget // slot_bytes), _STATES_PER_REQUEST)


def _attention_interval(config: Any) -> int | None:
    is_full = [kind == "full_attention" for kind in config.layer_types]
    for interval in range(2, len(is_full) + 1):
        if is_full == [number % interval == 0 for number in range(1, len(is_full) + 1)]:
            return interval
    return None
