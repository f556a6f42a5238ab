"""Flags of Relax and slime that the schema lacks: each is translated, ignored with a warning, or refused."""

import logging
import re
from dataclasses import replace
from pathlib import Path
from typing import Any

from relax_app.config import TrainConfig
from relax_backends import MegatronConfig, SglangConfig
from relax_core import InputError
from runkit import Layer, flag_name

logger = logging.getLogger(__name__)

_PLACEMENT = ("actor_num_nodes", "actor_num_gpus_per_node", "rollout_num_gpus")
_RENAMED = {"rollout_seed": "seed", "offload": "offload_train"}
_TRANSLATED = {*_PLACEMENT, *_RENAMED, "num_steps_per_rollout", "use_dynamic_batch_size"}
# slime needs these to turn sampling off.
_IMPLIED_BY_SFT = ("rollout_function_path", "disable_compute_advantages_and_returns", "debug_train_only")
_VARIANCE_FILTER = re.compile(r"(slime|relax)\..*\.check_reward_nonzero_std")
_MASKED_TIS = re.compile(r"(slime|relax)\..*\.icepop_function")

# Patterns of whole names. None of these changes what is learned.
_IGNORED = {
    "the model's shape comes from its config.json": (
        "num_layers|hidden_size|ffn_hidden_size|num_attention_heads|num_query_groups|group_query_attention|kv_channels"
        "|(padded_)?vocab_size|make_vocab_size_divisible_by|max_position_embeddings|seq_length|normalization"
        "|norm_epsilon|swiglu|disable_bias_linear|add_qkv_bias|qk_layernorm|untie_embeddings_and_output_weights"
        "|rotary_.*|position_embedding_type|no_position_embedding|use_rotary_position_embeddings|use_rope_scaling"
        "|num_experts|moe_(ffn_hidden_size|layer_freq|shared_expert_.*)|model_name|spec|use_gated_attention"
        "|moe_router_(topk.*|score_function|pre_softmax|enable_expert_bias|num_groups|group_topk)|mscale.*"
        "|multi_latent_attention|(q|kv)_lora_rank|(qk|qk_pos_emb|v)_head_dim|apply_layernorm_1p|attention_output_gate"
        "|post_(mlp|self_attn)_layernorm|mtp_num_layers|megatron_to_hf_mode"
    ),
    "Megatron's kernels and memory options are given as --megatron-NAME": (
        "attention_backend|attention_softmax_in_fp32|accumulate_allreduce_grads_in_fp32|no_rope_fusion"
        "|moe_(grouped_gemm|permute_fusion|token_dispatcher_type|enable_deepep|router_dtype|router_load_balancing_type)"
        "|moe_token_drop_policy|overlap_.*|transformer_impl"
        "|decoder_(first|last)_pipeline_num_layers|enable_experimental|allgather_cp"
        "|no_(masked_softmax|gradient_accumulation)_fusion|deterministic_mode"
    ),
    "that is always done, or never needed": (
        "balance_data|balance_by_flops|use_health_check|use_fault_tolerance|rollout_health_check_.*"
        "|(no_)?offload_rollout"
        "|use_metrics_service|use_tensorboard|log_passrate|log_multi_turn|log_probs_(chunk_size|max_tokens_per_gpu)"
        "|num_gpus_per_node|num_data_storage_units|num_iters_per_train_update|data_pad_size_multiplier|opd_type|bf16"
        "|loss_mask_type|warm_hf_checkpoint_page_cache|no_check_for_nan_in_loss_and_grad|async_save|distributed_(backend|timeout.*)"
    ),
    "metrics go to the run folder, and to W&B under --use-wandb": (
        "use_clearml|tb_(project|experiment)_name|timeline_dump_dir|dump_details|log_correct_samples"
        "|disable_wandb_random_suffix|wandb_(dir|always_use_train_step)"
    ),
}
# These are ignored at the one value that they have here, and refused at any other.
_FIXED: dict[str, object] = {
    "attention_dropout": 0,
    "hidden_dropout": 0,
    "moe_aux_loss_coeff": 0,
    "moe_router_bias_update_rate": 0,
    "opd_jsd_alpha": 0.5,
    "opd_norm_mode": "tail",
    "update_weights_interval": 1,
    "sft_oversize_strategy": "skip",
}
_REFUSED = {
    "give the warm-up in optimizer steps, as --lr-warmup-iters": "lr_warmup_fraction",
    "set WANDB_API_KEY, WANDB_BASE_URL or WANDB_ENTITY in the environment": "wandb_(key|host|team)",
    "register an algorithm with --plugins": "custom_(loss|advantage)_function_path",
    "use --tis-level and --tis-mode, or register an algorithm with --plugins": "custom_tis_function_path",
    "use --loss-aggregation, or register an algorithm with --plugins": "custom_pg_loss_reducer_function_path",
    "use --custom-generate-function-path for episodes, and --fully-async for the schedule": "rollout_function_path",
    "name evaluation sets with --eval-prompt-data": "eval_(config|size)",
    "messages may have 'role' and 'content', or 'from' and 'value'": "conversation_key_map",
    "it is the sampled token, or the teacher's --opd-log-prob-top-k": "opd_(token_selection|top_k_strategy)",
    "--opd-kl-coef weighs the term, which is in the loss with --opd-log-prob-top-k": "opd_loss_coef",
    "use --config": "custom_config_path",
    "use --max-restarts": "max_global_restart",
    "use --sglang-urls": "rollout_external_engine_addrs",
    "use --eval-only or --dry-run to try a part of a job": "debug_(rollout|train)_only|(load|save)_debug_.*",
    "compute types are float32 and bfloat16, by --dtype": "fp16|fp8_.*",
    "that feature does not exist here": (
        "mask_offpolicy_in_partial_rollout|partial_rollout_max_aborted_count"
        "|enable_mtp_training|mtp_loss_scaling_factor|disable_rewards_normalization"
        "|disable_compute_advantages_and_returns|custom_reward_post_process_path|(only_train|freeze)_params_name_list"
        "|prefill_num_servers"
    ),
}


def is_foreign(name: str) -> bool:
    return name not in TrainConfig.model_fields and bool(
        name in _TRANSLATED or name in _FIXED or _reason(_IGNORED, name) or _reason(_REFUSED, name)
    )


def translated(layer: Layer, stated: dict[str, Any]) -> Layer:
    """`stated` holds every layer's settings, merged."""
    foreign = {name: value for name, value in layer.values.items() if is_foreign(name)}
    values = {name: value for name, value in layer.values.items() if name not in foreign}
    if _VARIANCE_FILTER.fullmatch(str(values.get("dynamic_sampling_filter_path"))):
        values |= {"dynamic_sampling_filter_path": None, "dynamic_sampling": True}
    if values.get("loss_type") == "sft_loss":
        values["loss_type"] = "sft"
        foreign = {name: value for name, value in foreign.items() if name not in _IMPLIED_BY_SFT}
    if _MASKED_TIS.fullmatch(str(foreign.get("custom_tis_function_path"))):
        del foreign["custom_tis_function_path"]
        values = {"tis_mode": "mask"} | values
    if not foreign:
        return replace(layer, values=values)
    if problems := _refusals(foreign, values):
        raise InputError("\n".join(f"{layer.origin}: {problem}" for problem in problems))
    for reason, pattern in _IGNORED.items():
        if ignored := [flag_name(name) for name in foreign if re.fullmatch(pattern, name)]:
            logger.warning("No meaning here, as %s: %s", reason, " ".join(ignored))

    implied = {ours: foreign[theirs] for theirs, ours in _RENAMED.items() if theirs in foreign}
    if foreign.keys() & set(_PLACEMENT):
        implied |= _placement(foreign, stated)
    if "num_steps_per_rollout" in foreign:
        implied["global_batch_size"] = _samples_per_update(foreign, stated)
    # Relax and slime run only on Megatron and SGLang, so their commands never name a backend.
    if values.keys() & MegatronConfig.model_fields.keys() and "train_backend" not in stated:
        implied["train_backend"] = "megatron"
    if any(name.startswith("sglang_") or name in SglangConfig.model_fields for name in values):
        implied |= {} if "rollout_backend" in stated else {"rollout_backend": "sglang"}
    if foreign.get("use_dynamic_batch_size"):  # In Relax it overrides --micro-batch-size.
        values.pop("micro_batch_size", None)
    for name in implied.keys() & values.keys():
        if implied[name] != values[name]:
            raise InputError(f"{layer.origin}: {name} is {values[name]}, but other flags make it {implied[name]}")
    return replace(layer, values=implied | values)


def _reason(table: dict[str, str], name: str) -> str | None:
    return next((reason for reason, pattern in table.items() if re.fullmatch(pattern, name)), None)


def _refusals(foreign: dict[str, Any], values: dict[str, Any]) -> list[str]:
    problems = []
    for name, value in foreign.items():
        if reason := _reason(_REFUSED, name):
            problems.append(f"{flag_name(name)} has no meaning here: {reason}")
        elif _FIXED.get(name, value) != value:
            problems.append(f"{flag_name(name)} can only be {_FIXED[name]} here")
        elif name in (*_PLACEMENT, "num_steps_per_rollout") and not (type(value) is int and value > 0):
            problems.append(f"{flag_name(name)} should be a whole number above 0")
    for name in ("ref_load", "load", "critic_load", "opd_teacher_load"):
        if values.get(name) and Path(str(values[name]), "latest_checkpointed_iteration.txt").exists():
            problems.append(
                f"{flag_name(name)} names a Megatron checkpoint. Models are read in the Hugging Face format: leave "
                "the flag out if it is a conversion of --hf-checkpoint, or else convert it back"
            )
    return problems


def _placement(foreign: dict[str, Any], stated: dict[str, Any]) -> dict[str, Any]:
    nodes, each = foreign.get("actor_num_nodes", 1), foreign.get("actor_num_gpus_per_node", 8)
    if stated.get("colocate"):
        return {"resource": {"actor": [nodes, each], "rollout": [nodes, each]}}
    if "rollout_num_gpus" not in foreign:
        raise InputError("--actor-num-gpus-per-node needs --colocate or --rollout-num-gpus")
    resource = {"actor": [nodes, each], "rollout": [1, foreign["rollout_num_gpus"]]}
    return {"resource": resource} | ({} if stated.get("fully_async") else {"hybrid": True})


def _samples_per_update(foreign: dict[str, Any], stated: dict[str, Any]) -> int:
    names, updates = ("rollout_batch_size", "n_samples_per_prompt"), foreign["num_steps_per_rollout"]
    prompts, samples = (stated.get(name, TrainConfig.model_fields[name].default) for name in names)
    if not (type(prompts) is int and type(samples) is int) or prompts * samples % updates:
        raise InputError(f"--num-steps-per-rollout {updates} does not divide {prompts} x {samples} samples")
    return prompts * samples // int(updates)
