"""The settings that pass through to Megatron's own configs."""

from collections.abc import Mapping
from dataclasses import Field, fields
from enum import Enum
from fnmatch import fnmatchcase
from typing import Any, get_type_hints

from pydantic import PydanticUserError, TypeAdapter, ValidationError

from relax_backends.config import TrainerConfig
from relax_backends.library_errors import as_input_error
from relax_backends.megatron.config import MegatronConfig
from relax_backends.megatron.library import DistributedDataParallelConfig, OptimizerConfig, TransformerConfig
from relax_core import InputError, suggest

_CONFIGS = (TransformerConfig, OptimizerConfig, DistributedDataParallelConfig)
_OWN_FLAGS = {*TrainerConfig.model_fields, *MegatronConfig.model_fields}
_RESERVED = {
    "it is part of the architecture, which the checkpoint decides": """
        num_layers hidden_size num_attention_heads num_query_groups kv_channels ffn_hidden_size normalization
        layernorm_* add_bias_linear add_qkv_bias gated_linear_unit activation_func activation_func_*clamp* glu_*
        qk_* softmax_* attn_logit_softcapping attention_output_gate apply_residual_connection_post_layernorm
        apply_query_key_layer_scaling rotary_* no_rope_freq mrope_section window_* multi_latent_attention
        experimental_attention_* is_hybrid_model heterogeneous_block_specs *mtp* *mup* *mhc* dsa_* csa_* gdn_* gdp_*
        *mamba* linear_* wide_residual num_moe_experts moe_ffn_hidden_size moe_layer_freq moe_router_topk*
        moe_router_pre_softmax moe_router_score_function moe_router_num_groups moe_router_group_topk *shared_expert*
        moe_shortcut_* moe_latent_size moe_use_norm_before_up_proj moe_apply_probs_on_input *hash*""",
    "it would make the trainer's log-probs differ from the engine's": """
        hidden_dropout attention_dropout moe_token_drop* *capacity_factor moe_pad_expert_input_to_capacity
        moe_input_jitter_eps moe_router_force_*""",
    "--use-rollout-routing-replay and --use-routing-replay replay the routing": "moe_enable_routing_replay",
    "router losses and load balancing are off": """
        moe_aux_loss_coeff moe_z_loss_coeff moe_router_load_balancing_type moe_router_enable_expert_bias
        moe_router_bias_update_rate moe_router_quantile_* moe_router_qb_*""",
    "--dtype decides it": "fp16 bf16 params_dtype pipeline_dtype fp32_residual_connection *loss_scale* hysteresis",
    "the weights are loaded, not initialised": "*_initialization *init_method* init_model_with_meta_device",
    "the trainer lays out the ranks and the micro-batches": """
        virtual_pipeline_* microbatch_group_size_per_vp_stage overlap_p2p_comm* pipeline_model_parallel_comm_backend
        *context_parallel* attention_cp_layout *gtp_* *_num_*_shards *distributed_optimizer_instances *fsdp*
        *sharding_strategy variable_seq_lengths sequence_packing_scheduler pad_packed_seq_alignment max_seq*
        no_sync_func grad_sync_func param_sync_func *_grads_func *_scale_func tp_comm_* *cuda_graph*
        overlap_moe_expert_parallel_comm delay_wgrad_compute""",
    "the trainer has its own head, loss and schedule": """
        calculate_per_token_loss average_in_collective cross_entropy_* defer_embedding_wgrad_compute fp8_output_proj
        decoupled_* grad_norm_skip_threshold log_num_zeros_in_grad check_for_*_grad* sgd_* *muon* lion_* soap_*
        *layer_wise* embedding_min_norm""",
    "weight sync and checkpoints need plain weights, float32 masters and Adam's state, ready after each step": """
        overlap_param_gather* align_param_gather fp8_param* fp4_param* reuse_grad_buf_* moe_single_grouped_*
        moe_mlp_glu_interleave_size use_transformer_engine_op_fuser main_*_dtype store_param_remainders
        optimizer_*offload* *cpu_optimizer* use_torch_optimizer_* pin_cpu_* grad_buffer_offload""",
}


def check_options(options: Mapping[str, Any]) -> None:
    """Raise `InputError` for a name that Megatron lacks or that the trainer sets, or a value of the wrong type."""
    known = {name for config in _CONFIGS for name in _fields(config)}
    for name in options:
        if name not in known:
            settable = [other for other in known if not _reserved_reason(other)]
            raise InputError(f"megatron_options: Megatron has no setting '{name}'. {_nearest(name, settable)}")
        if reason := _reserved_reason(name):
            raise InputError(f"megatron_options: '{name}' cannot be set, as {reason}.")
    for config in _CONFIGS:
        _values(config, options)


def configured(config: Any, ours: Mapping[str, Any], options: Mapping[str, Any]) -> Any:
    """One of Megatron's configs, from our values and then the checked options that are fields of it."""
    values = {**ours, **_values(config, options)}
    with as_input_error(f"Megatron refuses its {config.__name__}"):
        return config(**values)


def _fields(config: Any) -> dict[str, Field[Any]]:
    return {field.name: field for field in fields(config) if field.init and not field.name.startswith("_")}


def _reserved_reason(name: str) -> str | None:
    if name in _OWN_FLAGS:
        return f"it has its own flag, --{name.replace('_', '-')}"
    matches = (why for why, names in _RESERVED.items() if any(fnmatchcase(name, each) for each in names.split()))
    return next(matches, None)


def _nearest(name: str, settable: list[str]) -> str:
    hint = suggest(name, [*settable, *_OWN_FLAGS])
    # There are too many to list.
    return hint if len(hint) < 200 else f"It takes the fields of {', '.join(each.__name__ for each in _CONFIGS)}."


def _values(config: Any, options: Mapping[str, Any]) -> dict[str, Any]:
    annotations = get_type_hints(config)
    return {name: _parse(name, options[name], annotations[name]) for name in _fields(config) if name in options}


def _parse(name: str, value: Any, annotation: Any) -> Any:
    if isinstance(annotation, type) and issubclass(annotation, Enum):
        if str(value) not in annotation.__members__:
            raise InputError(
                f"megatron_options: {name} cannot be {value!r}. {suggest(str(value), annotation.__members__)}"
            )
        return annotation[value]
    try:
        return TypeAdapter(annotation, config={"arbitrary_types_allowed": True}).validate_python(value)
    except ValidationError as error:
        raise InputError(f"megatron_options: {name} cannot be {value!r}. {error.errors()[0]['msg']}.") from error
    except PydanticUserError as error:
        raise InputError(f"megatron_options: '{name}' takes a Python object, which a config cannot give.") from error
