"""How much memory the plain path takes, computed from the model's config.

Layers are counted as transformers runs them in plain torch. Optional kernels for recurrent layers take less.
"""

from dataclasses import dataclass
from typing import Any, Self

from transformers.models.auto import MODEL_FOR_CAUSAL_LM_MAPPING

from relax_backends.config import EngineConfig
from relax_backends.hardware import total_memory
from relax_backends.model.plain import largest_setting, short_rope_length
from relax_backends.model.spec import ModelSpec
from relax_backends.trainer.head import KEPT_CHUNKS, chunk_rows

MOST_PADDED, FREE_PADDING = 2, 16
"""In the engine, rows are padded to at most `MOST_PADDED` times their mean length, and `FREE_PADDING` tokens more."""
_STATE_SHARE = 0.15
_FLOAT32 = 4


@dataclass(frozen=True)
class _Recurrence:
    """A model's recurrent layers. Each has `width` channels with `state` numbers, and scans `chunk` tokens at once."""

    layers: int
    width: int
    state: int
    chunk: int

    @classmethod
    def of(cls, config: Any) -> Self:
        layers = sum(map(_is_recurrent, getattr(config, "layer_types", None) or ()))
        width = largest_setting(config, "mamba_d_ssm") or config.hidden_size * (
            largest_setting(config, "mamba_expand", "expand") or 2
        )
        state = largest_setting(config, "mamba_d_state", "ssm_state_size", "state_size")
        # A layer that is not Mamba's is taken for a gated delta rule of the usual size.
        chunk = largest_setting(config, "mamba_chunk_size", "chunk_size") or (1 if state else 64)
        return cls(
            layers, int(width), state or largest_setting(config, "linear_key_head_dim") or 128, chunk if layers else 1
        )

    @property
    def state_bytes(self) -> int:
        """Of one sequence, with its convolutions' last inputs."""
        return self.layers * self.width * (self.state + 8) * _FLOAT32

    @property
    def scan_bytes(self) -> int:
        """What one layer keeps of one token for the backward pass."""
        if self.chunk == 1:
            return self.width * (4 * self.state + 12) * _FLOAT32
        return self.width * ((3 * self.chunk + 6 * self.state) // 64 + 16) * _FLOAT32


def scanned_length(spec: ModelSpec, length: int) -> int:
    """Recurrent layers pad a row to whole chunks."""
    chunk = _Recurrence.of(spec.text_config).chunk
    return -(-length // chunk) * chunk


def row_tokens(spec: ModelSpec, length: int) -> int:
    """What a row of this length takes of a micro-batch's budget. Past longrope's short length it has two passes."""
    short = short_rope_length(spec)
    return scanned_length(spec, length) + (short if short < min(length, spec.context_length) else 0)


def most_running(spec: ModelSpec, config: EngineConfig) -> int:
    """How many requests may run at once. Unless that was chosen, their recurrent states get a share of the memory."""
    state = _Recurrence.of(spec.text_config).state_bytes
    if not state or "max_running_requests" in config.model_fields_set:
        return config.max_running_requests
    return min(config.max_running_requests, max(1, int(_STATE_SHARE * total_memory(spec.device)) // state))


def generating_bytes(spec: ModelSpec, config: EngineConfig, cache_tokens: int) -> int:
    """What the engine takes besides the weights and `cache_tokens` of keys and values."""
    text, running = spec.text_config, most_running(spec, config)
    padded = MOST_PADDED * cache_tokens + FREE_PADDING * running
    # A layer's keys and values are copied as they grow, and again for each query head.
    copies = 4 * padded * text.hidden_size * spec.dtype.itemsize
    states = running * _Recurrence.of(text).state_bytes
    prefill = config.max_prefill_tokens * max(_layer_bytes(spec, config.max_prefill_tokens))
    sampling = 48 * running * text.vocab_size
    return int((padded - cache_tokens) * spec.cache_bytes_per_token + states + max(copies, prefill) + sampling)


def training_bytes(spec: ModelSpec, tokens: int, longest: int, *, checkpointing: bool) -> int:
    """The peak of a forward and backward pass over `tokens`, padding included, in rows of up to `longest`."""
    config, layers = spec.text_config, _layer_bytes(spec, longest)
    kept = len(layers) * config.hidden_size * spec.dtype.itemsize + max(layers) if checkpointing else sum(layers)
    # The peak comes either in the head, or while a layer's gradients are computed.
    rows = chunk_rows(config.vocab_size, spec.kernels if spec.kernels == "cpu" else "reference", spec.device.type)
    logits = (min(tokens, KEPT_CHUNKS * rows) + 3 * min(tokens, rows)) * _FLOAT32
    head = logits * config.vocab_size
    in_a_layer = tokens * max(layers) // 2
    if not spec.lora:  # The gradient of the head, or of a layer's experts, is computed whole before it is added.
        head += config.vocab_size * config.hidden_size * (spec.dtype.itemsize + _FLOAT32)
        experts = largest_setting(config, "num_local_experts", "num_experts", "n_routed_experts")
        in_a_layer += experts * 3 * _expert_width(config) * config.hidden_size * spec.dtype.itemsize
    return int(tokens * kept + max(head, in_a_layer))


def _layer_bytes(spec: ModelSpec, longest: int) -> list[int]:
    """What each layer keeps of one token for the backward pass."""
    config, itemsize = spec.text_config, spec.dtype.itemsize
    hidden, scan = config.hidden_size, _Recurrence.of(config).scan_bytes
    # An activation that is written out in torch, as GPT-2's is, keeps five tensors of the feed-forward width.
    dense = 5 * _dense_width(config) * itemsize
    sparse = 5 * largest_setting(config, "num_experts_per_tok") * (_expert_width(config) + hidden) * itemsize
    model_class: Any = MODEL_FOR_CAUSAL_LM_MAPPING.get(type(config), None)
    # On a CPU, latent attention's unequal head sizes rule out the fused kernel too.
    keeps_scores = (model_class and not model_class._supports_sdpa) or largest_setting(config, "kv_lora_rank")
    scores = largest_setting(config, "num_attention_heads") * longest * (_FLOAT32 + itemsize) if keeps_scores else 0
    kinds = getattr(config, "layer_types", None) or ["attention"] * config.num_hidden_layers
    # In some hybrids the feed-forward blocks are layers of their own.
    alone = {"mlp": dense, "moe": sparse}
    feed_forward = 0 if alone.keys() & set(kinds) else max(dense, sparse)
    return [
        14 * hidden * itemsize + alone.get(kind, feed_forward + (scan if _is_recurrent(kind) else scores))
        for kind in kinds
    ]


def _is_recurrent(layer_type: str) -> bool:
    return any(word in layer_type for word in ("linear", "mamba", "hybrid"))


def _dense_width(config: Any) -> int:
    return largest_setting(config, "intermediate_size", "ffn_dim", "n_inner", "decoder_ffn_dim") or 4 * int(
        config.hidden_size
    )


def _expert_width(config: Any) -> int:
    return largest_setting(config, "moe_intermediate_size") or _dense_width(config)
