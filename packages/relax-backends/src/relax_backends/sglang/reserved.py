"""The flags of SGLang's server that a user may not pass through."""

import re

_REASONS = {
    "The run sets it from --hf-checkpoint, --device and --dtype.": (
        "model_path tokenizer_path revision load_format json_model_override_args is_embedding device dtype"
    ),
    "The run places the servers: see --rollout-num-gpus-per-engine and --sglang-engine-kinds.": (
        "tp_size tensor_parallel_size pp_size pipeline_parallel_size dp_size data_parallel_size nnodes node_rank "
        "base_gpu_id gpu_id_step use_ray disaggregation_mode encoder_only language_only"
    ),
    "The run chooses where and how the servers listen.": (
        "host port nccl_port dist_init_addr nccl_init_addr disaggregation_bootstrap_port fastapi_root_path api_key "
        "admin_api_key ssl_* grpc_* smg_grpc_mode"
    ),
    "The run sets it when the engines share their GPUs with the trainer.": (
        "enable_memory_saver enable_weights_cpu_backup"
    ),
    "The log-probs would no longer be those of the trainer's model.": (
        "speculative_* quantization* quantize_and_serve modelopt_* rl_quant_profile kv_cache_dtype "
        "prefill_kv_cache_dequant_dtype enable_quant_communications enable_lora lora_paths dllm_* enable_watermark "
        "preferred_sampling_params allow_auto_truncate"
    ),
    "Weights or cached prefixes would outlive a weight update.": (
        "weight_cache_mode hicache_storage_backend enable_lmcache enable_flexkv"
    ),
    "Stop strings need the server's tokenizer.": "skip_tokenizer_init",
    "Give that file's settings as options instead.": "config",
}


def publishes(name: str) -> bool:
    """Whether an option opens a ZeroMQ port of its own, which --host does not govern."""
    return any(flag.startswith(name) for flag in ("kv_events_config", "load_publish_endpoint"))


def refusal(name: str) -> str | None:
    """Why an option is refused, if it is."""
    if not re.fullmatch(r"[a-z][a-z0-9_]*", name):
        return "Write a flag's name with underscores and no dashes, such as mem_fraction_static."
    for reason, names in _REASONS.items():
        for reserved in names.split():
            # SGLang's parser takes the beginning of a flag for the flag.
            if reserved.startswith(name) or (reserved.endswith("*") and name.startswith(reserved[:-1])):
                return reason
    return None
