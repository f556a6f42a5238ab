"""From a Hugging Face architecture to Megatron's config and layers."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from importlib.util import find_spec
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.attention.bias import causal_lower_right
from torch.nn.functional import rms_norm, scaled_dot_product_attention

from relax_backends.config import TrainerConfig
from relax_backends.megatron.config import MegatronConfig
from relax_backends.megatron.families import is_qwen3_5, normalises_experts
from relax_backends.megatron.library import (
    HAVE_TE,
    GatedDeltaNet,
    GatedDeltaNetSubmodules,
    ModuleSpec,
    TransformerConfig,
    get_gpt_decoder_block_spec,
    get_transformer_layer_offset,
    tensor_parallel,
)
from relax_backends.megatron.options import configured
from relax_backends.megatron.pretrained import Pretrained
from relax_backends.megatron.process_groups import parallel_sizes
from relax_backends.megatron.shards import Shapes
from relax_backends.megatron.without_fla import choose_delta_net_kernels
from relax_backends.model.spec import ModelSpec
from relax_core import InputError

_TE = "transformer_engine"


def transformer_config(spec: ModelSpec, source: Pretrained, config: TrainerConfig, megatron: MegatronConfig) -> Any:
    architecture, shapes = spec.text_config, _of_language_model(spec, source)
    layers, key_value_heads, head_size = spec.cache_shape
    window = getattr(architecture, "sliding_window", None)
    experts = _experts(architecture, shapes)
    is_broken = spec.device.type == "cuda" and not HAVE_TE and find_spec(_TE)
    if is_broken and megatron.megatron_options.get("transformer_impl") != "local":
        raise InputError(
            "train_backend: TransformerEngine is installed, but Megatron cannot import it. `train-llm doctor` shows "
            "why. To train without it, set --megatron-transformer-impl local."
        )
    available = [*([_TE] if HAVE_TE and spec.device.type == "cuda" else []), "local"]
    if (implementation := megatron.megatron_options.get("transformer_impl", available[0])) not in available:
        raise InputError(f"megatron_options: transformer_impl can only be {' or '.join(available)} here.")
    ours = {
        "num_layers": layers,
        "hidden_size": architecture.hidden_size,
        "ffn_hidden_size": getattr(architecture, "intermediate_size", None),
        "num_attention_heads": architecture.num_attention_heads,
        "num_query_groups": key_value_heads,
        "kv_channels": head_size,
        # YaRN scales both queries and keys as it rotates them.
        "softmax_scale": source.rotary_scale**2 * head_size**-0.5,
        # Megatron counts the keys before a query, and transformers the query's own too.
        "window_size": None if window is None else (window - 1, 0),
        "normalization": "RMSNorm",
        "layernorm_epsilon": architecture.rms_norm_eps,
        "qk_layernorm": _has(shapes, "q_norm.weight"),
        "add_qkv_bias": _has(shapes, "q_proj.bias"),
        "add_bias_linear": _has(shapes, "down_proj.bias"),
        "gated_linear_unit": True,
        "activation_func": nn.functional.silu,
        "hidden_dropout": 0.0,
        "attention_dropout": 0.0,
        **experts,
        **(_qwen3_5(architecture) if is_qwen3_5(architecture) else {}),
        **parallel_sizes(megatron),
        "sequence_parallel": megatron.tensor_model_parallel_size > 1 and (megatron.sequence_parallel or bool(experts)),
        **_recomputation(config, megatron),
        "bf16": spec.dtype is torch.bfloat16,
        "params_dtype": spec.dtype,
        "pipeline_dtype": spec.dtype,
        "perform_initialization": False,
        "use_cpu_initialization": spec.device.type == "cpu",
        "variable_seq_lengths": True,
        # With this, Megatron sums gradients over micro-batches and ranks. The loss is already normalised.
        "calculate_per_token_loss": True,
        "transformer_impl": implementation,
        "apply_rope_fusion": implementation == _TE,
        "bias_activation_fusion": implementation == _TE,
        # Otherwise even TransformerEngine's layers loop over the experts in Python.
        "moe_grouped_gemm": bool(experts) and implementation == _TE,
    }
    return configured(TransformerConfig, ours, megatron.megatron_options)


def block_spec(config: Any, spec: ModelSpec, source: Pretrained) -> Any:
    """This pipeline stage's layers."""
    uses_te, shapes = config.transformer_impl == _TE, _of_language_model(spec, source)
    block = get_gpt_decoder_block_spec(config, use_transformer_engine=uses_te)
    norm = partial(_RMSNorm, zero_centered=config.layernorm_zero_centered_gamma)
    attention, norms = {}, {}
    # TransformerEngine's kernels for packed sequences take only 16-bit types.
    if not (uses_te and config.bf16):
        attention["core_attention"] = PackedAttention
    if not uses_te:
        block.layer_norm = norm
        norms = {"input_layernorm": norm, "pre_mlp_layernorm": norm}
    if is_qwen3_5(spec.text_config):
        choose_delta_net_kernels(spec.device, spec.dtype)

    def self_attention(usual: Any, index: int) -> Any:
        parts = usual.submodules
        if f"layers.{index}.linear_attn.A_log" in shapes:
            # Under TransformerEngine, linear_qkv includes the layer's first norm. out_norm is never zero-centred.
            linear = GatedDeltaNetSubmodules(in_proj=parts.linear_qkv, out_norm=_RMSNorm, out_proj=parts.linear_proj)
            return ModuleSpec(module=GatedDeltaNet, submodules=linear)
        changes: dict[str, Any] = {
            **attention,
            "linear_qkv": _with_bias(parts.linear_qkv, config.add_qkv_bias),
            "linear_proj": _with_bias(parts.linear_proj, _has(shapes, "o_proj.bias")),
        }
        if config.qk_layernorm and not uses_te:
            changes |= {"q_layernorm": norm, "k_layernorm": norm}
        return replace(usual, submodules=replace(parts, **changes))

    def adapted(layer: Any, index: int) -> Any:
        changes = {"self_attention": self_attention(layer.submodules.self_attention, index), **norms}
        return replace(layer, submodules=replace(layer.submodules, **changes))

    first = get_transformer_layer_offset(config)
    block.layer_specs = [adapted(layer, index) for index, layer in enumerate(block.layer_specs, first)]
    return block


def _of_language_model(spec: ModelSpec, source: Pretrained) -> Shapes:
    """The language model's shapes, without its prefix. Encoders have similar names, so they are left out."""
    prefix = f"{spec.language_model}."
    return {name.removeprefix(prefix): shape for name, shape in source.shapes.items() if name.startswith(prefix)}


def _has(shapes: Shapes, suffix: str) -> bool:
    return any(name.endswith(suffix) for name in shapes)


def _experts(architecture: Any, shapes: Shapes) -> dict[str, Any]:
    layers = range(architecture.num_hidden_layers)
    sparse = [int(f"layers.{layer}.mlp.gate.weight" in shapes) for layer in layers]
    if not any(sparse):
        return {}
    shared = _has(shapes, "shared_expert_gate.weight")
    return {
        "num_moe_experts": architecture.num_experts,
        "moe_layer_freq": sparse,
        "moe_ffn_hidden_size": architecture.moe_intermediate_size,
        "moe_router_topk": architecture.num_experts_per_tok,
        # A softmax over only the chosen experts is the same as normalising their probabilities.
        "moe_router_pre_softmax": not normalises_experts(architecture),
        "moe_shared_expert_intermediate_size": architecture.shared_expert_intermediate_size if shared else None,
        "moe_shared_expert_gate": shared,
        "moe_router_dtype": "fp32",
        "moe_router_load_balancing_type": "none",
        "moe_token_dispatcher_type": "alltoall",
    }


def _qwen3_5(architecture: Any) -> dict[str, Any]:
    sizes = ("conv_kernel_dim", "key_head_dim", "value_head_dim", "num_key_heads", "num_value_heads")
    linear = {f"linear_{size}": getattr(architecture, f"linear_{size}") for size in sizes}
    return {**linear, "attention_output_gate": True, "layernorm_zero_centered_gamma": True}


def _recomputation(config: TrainerConfig, megatron: MegatronConfig) -> dict[str, Any]:
    if not config.gradient_checkpointing and megatron.recompute_granularity != "full":
        return {"recompute_granularity": megatron.recompute_granularity}
    return {
        "recompute_granularity": "full",
        "recompute_method": megatron.recompute_method,
        "recompute_num_layers": megatron.recompute_num_layers,
    }


class _RMSNorm(nn.RMSNorm):
    """Megatron's wrapper of the same class refuses zero-centred weights and sequence parallelism."""

    returns_residual = False

    def __init__(self, *, config: Any, hidden_size: int, eps: float, zero_centered: bool = False) -> None:
        super().__init__(hidden_size, eps, dtype=config.params_dtype)
        self._zero_centered = zero_centered
        weight: Any = self.weight
        weight.sequence_parallel, weight.is_rmsnorm_weight = config.sequence_parallel, True

    def forward(self, x: Tensor) -> Tensor:
        if not self._zero_centered:
            return super().forward(x)
        # In bfloat16, adding 1 would round most of the weight away.
        return rms_norm(x.float(), self.normalized_shape, 1 + self.weight.float(), self.eps).to(x.dtype)


def _with_bias(linear: Callable[..., nn.Module], bias: bool) -> Callable[..., nn.Module]:
    """Override a layer's bias, since Megatron has a single switch for the biases of attention and of the MLP."""
    return lambda *args, **options: linear(*args, **options | {"bias": bias})


class PackedAttention(nn.Module):
    """Causal attention over packed sequences in plain torch, since Megatron's own needs TransformerEngine for that.

    It makes one kernel call for each sequence, so the cost follows the sequences' lengths and not the pack's.
    """

    def __init__(self, *, config: Any, softmax_scale: float | None, pg_collection: Any, **_: Any) -> None:
        super().__init__()
        self._scale = softmax_scale
        self._reach: int | None = config.window_size and config.window_size[0]
        """How many earlier keys a query sees, under a sliding window."""
        self._context = pg_collection.cp

    def forward(
        self, query: Tensor, key: Tensor, value: Tensor, _mask: None, *, packed_seq_params: Any, **_: Any
    ) -> Tensor:
        """Each of the three is [tokens, heads, head size], as is the result."""
        lengths: list[int] = packed_seq_params.host_lengths
        rank, count = self._context.rank(), self._context.size()
        if count == 1:
            sequences = zip(query.split(lengths), key.split(lengths), value.split(lengths), strict=True)
            return torch.cat([self._attend(*sequence) for sequence in sequences])
        pairs = tensor_parallel.gather_from_sequence_parallel_region(torch.stack([key, value], 1), group=self._context)
        local_lengths = [length // count for length in lengths]
        outputs = []
        by_sequence = pairs.unflatten(0, (count, -1)).split(local_lengths, dim=1)
        for queries, gathered in zip(query.split(local_lengths), by_sequence, strict=True):
            # Rank r has chunks r and 2 * count - 1 - r of each sequence.
            early, late = gathered.chunk(2, dim=1)
            ordered = torch.cat([early, late.flip(0)]).flatten(0, 1)
            for chunk, index in zip(queries.chunk(2), (rank, 2 * count - 1 - rank), strict=True):
                outputs.append(self._attend(chunk, *ordered[: (index + 1) * len(chunk)].unbind(1)))
        return torch.cat(outputs)

    def _attend(self, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        """The queries belong to the last tokens of the keys' sequence."""
        earlier = len(key) - len(query)
        mask: Tensor | None = causal_lower_right(len(query), len(key)) if earlier else None
        if self._reach is not None and len(key) > self._reach + 1:
            mask = query.new_ones(len(query), len(key), dtype=torch.bool).tril(earlier).triu(earlier - self._reach)
        # enable_gqa would rule out CUDA's memory-efficient kernel, the only fused one for float32.
        key, value = (tensor.repeat_interleave(query.shape[1] // key.shape[1], dim=1) for tensor in (key, value))
        query, key, value = (tensor.transpose(0, 1)[None] for tensor in (query, key, value))
        output = scaled_dot_product_attention(query, key, value, mask, is_causal=mask is None, scale=self._scale)
        return output[0].transpose(0, 1)
