"""Settings that make a tiny mixture of experts of each family, for `tiny_model(family, **EXPERTS[family])`."""

_ROUTED = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 24}
_HYBRID = {
    **_ROUTED,
    "shared_expert_intermediate_size": 8,
    "layer_types": ["linear_attention", "full_attention"],
    "linear_key_head_dim": 8,
    "linear_value_head_dim": 8,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 2,
    "head_dim": 32,
}
_GROUPED = {
    "n_routed_experts": 4,
    "num_experts_per_tok": 2,
    "moe_intermediate_size": 24,
    "n_group": 1,
    "topk_group": 1,
    "first_k_dense_replace": 1,
}
_LATENT = {"q_lora_rank": 16, "kv_lora_rank": 16, "qk_rope_head_dim": 8, "qk_nope_head_dim": 8, "v_head_dim": 8}
EXPERTS = {
    # Here gate_up_proj is square, as down_proj is in gpt-oss, so a missed transpose changes no shape.
    "qwen3_moe": {},
    "qwen3_5_moe_text": {
        **_HYBRID,
        "rope_parameters": {"rope_type": "default", "rope_theta": 100.0, "mrope_section": [2, 1, 1]},
    },
    "qwen3_next": _HYBRID,
    "glm4_moe": _GROUPED,
    "deepseek_v3": {**_GROUPED, **_LATENT, "num_key_value_heads": 4},
    "gemma4_text": {
        "enable_moe_block": True,
        "num_experts": 4,
        "top_k_experts": 2,
        "moe_intermediate_size": 24,
        "layer_types": ["sliding_attention", "full_attention"],
        "global_head_dim": 16,
        "hidden_size_per_layer_input": 0,
    },
    "lfm2_moe": {**_ROUTED, "layer_types": ["conv", "full_attention"], "num_dense_layers": 1},
    "gpt_oss": {"num_local_experts": 4, "num_experts_per_tok": 2, "intermediate_size": 32},
}
