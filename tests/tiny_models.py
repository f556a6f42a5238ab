"""Tiny models with random weights and a character tokenizer, made on the spot, and plain references for them."""

import string
from collections.abc import Sequence
from copy import deepcopy
from functools import cache
from pathlib import Path
from typing import Any

FAMILIES = ("llama", "qwen2", "qwen3", "qwen3_moe", "gpt2", "mistral")
WITH_EXPERTS = (
    "qwen3_moe",
    "qwen3_5_moe_text",
    "qwen3_next",
    "glm4_moe",
    "deepseek_v3",
    "gemma4_text",
    "lfm2_moe",
    "gpt_oss",
)
EOS, BOS = "<|end|>", "<|start|>"
EOS_ID, BOS_ID = 0, 1
CHARACTERS = string.digits + string.ascii_letters + string.punctuation + " \n"
VOCAB_SIZE = 2 + len(CHARACTERS)
CONTEXT = 1024
CHAT_TEMPLATE = (
    "{% for message in messages %}<|start|>{{ message.role }}\n{{ message.content }}<|end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|start|>assistant\n{% endif %}"
)

# Dropout is on in every config, so code that leaves a model in training mode gives wrong numbers.
_DECODER = {
    "hidden_size": 32,
    "intermediate_size": 64,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 8,
    "max_position_embeddings": CONTEXT,
    "attention_dropout": 0.3,
}
_WINDOWED = {**_DECODER, "sliding_window": 4, "layer_types": ["sliding_attention", "full_attention"]}
_TOP_2 = {"num_experts_per_tok": 2, "moe_intermediate_size": 16}
_HYBRID = {
    **_DECODER,
    "num_hidden_layers": 3,
    "layer_types": ["linear_attention", "full_attention", "linear_attention"],
    "head_dim": 16,
    "linear_key_head_dim": 8,
    "linear_value_head_dim": 12,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
}
_SHARED_EXPERT = {**_TOP_2, "num_experts": 4, "shared_expert_intermediate_size": 16}
_GROUPED = {**_DECODER, **_TOP_2, "n_routed_experts": 8, "n_group": 2, "topk_group": 1, "first_k_dense_replace": 1}
_GEMMA4 = {
    **_WINDOWED,
    "num_hidden_layers": 4,
    "layer_types": _WINDOWED["layer_types"] * 2,
    "global_head_dim": 16,
    "num_global_key_value_heads": 1,
    "attention_k_eq_v": True,
    "num_kv_shared_layers": 2,
    "use_double_wide_mlp": True,
    "final_logit_softcapping": 4.0,
}
_CONVOLVED = {**_DECODER, "num_hidden_layers": 3, "layer_types": ["conv", "full_attention", "conv"]}
_YARN = {"rope_type": "yarn", "rope_theta": 100.0, "factor": 128.0, "original_max_position_embeddings": 8}
LONGROPE = {
    "original_max_position_embeddings": 12,
    "rope_parameters": {"rope_type": "longrope", "short_factor": [1.0] * 4, "long_factor": [1.0, 3.0, 5.0, 9.0]},
}
"""Settings under which Phi-3's rotary frequencies change past 12 tokens."""
_SHAPES: dict[str, dict[str, Any]] = {
    "qwen3_moe": {**_DECODER, "num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 16},
    "mistral": {**_DECODER, "sliding_window": 4},
    "gemma2": {**_DECODER, "sliding_window": 4, "query_pre_attn_scalar": 8, "final_logit_softcapping": 2.0},
    "gemma3_text": {**_WINDOWED, "query_pre_attn_scalar": 12, "final_logit_softcapping": 4.0},
    "gemma4_text": {
        **_GEMMA4,
        "hidden_size_per_layer_input": 4,
        "vocab_size_per_layer_input": VOCAB_SIZE,
        "enable_moe_block": True,
        "num_experts": 4,
        "top_k_experts": 2,
        "moe_intermediate_size": 16,
    },
    "gemma4_unified_text": _GEMMA4,
    "gpt_oss": {
        **_WINDOWED,
        "num_local_experts": 4,
        "num_experts_per_tok": 2,
        "intermediate_size": 32,
        "swiglu_limit": 2.0,
    },
    "ministral": _WINDOWED,
    "ministral3": {**_DECODER, "rope_parameters": {**_YARN, "llama_4_scaling_beta": 0.3}},
    "mixtral": {**_DECODER, "num_local_experts": 4, "num_experts_per_tok": 2},
    "olmo3": _WINDOWED,
    "smollm3": {**_DECODER, "no_rope_layers": [1, 0]},
    "qwen3_5_text": _HYBRID,
    "qwen3_5_moe_text": _HYBRID | _SHARED_EXPERT,
    "qwen3_next": _HYBRID | _SHARED_EXPERT | {"norm_topk_prob": False},
    "glm4_moe": {**_GROUPED, "use_qk_norm": True, "attention_bias": True},
    "deepseek_v3": {
        **_GROUPED,
        "head_dim": 4,
        "num_key_value_heads": 4,
        "q_lora_rank": 12,
        "kv_lora_rank": 16,
        "qk_nope_head_dim": 8,
        "qk_rope_head_dim": 4,
        "v_head_dim": 6,
        "rope_parameters": {**_YARN, "mscale": 1.0, "mscale_all_dim": 1.0},
    },
    "lfm2": {**_CONVOLVED, "conv_bias": True, "block_multiple_of": 8},
    "lfm2_moe": {**_CONVOLVED, **_TOP_2, "num_experts": 4, "num_dense_layers": 1},
    "gpt2": {"n_embd": 32, "n_layer": 2, "n_head": 4, "n_positions": CONTEXT, "resid_pdrop": 0.3},
    "mamba": {"hidden_size": 32, "num_hidden_layers": 2, "state_size": 4},
}
FAST_FAMILIES = ("llama", "qwen2", "qwen3", *(name for name in _SHAPES if name not in ("gpt2", "mamba")))


def save_tiny_model(folder: Path, family: str = "llama", *, seed: int = 0, **config_overrides: Any) -> Path:
    """Save a model of the transformers type `family`, and its tokenizer, whose pad token is its EOS token."""
    import torch
    from transformers import AutoConfig, AutoModelForCausalLM

    settings = {
        "vocab_size": VOCAB_SIZE,
        "bos_token_id": BOS_ID,
        "eos_token_id": EOS_ID,
        "pad_token_id": EOS_ID,
        **deepcopy(_SHAPES.get(family, _DECODER)),
        **config_overrides,
    }
    with torch.random.fork_rng(devices=[]), torch.no_grad():
        torch.manual_seed(seed)
        model = AutoModelForCausalLM.from_config(AutoConfig.for_model(family, **settings))
        # The usual initialisation gives nearly uniform outputs, which hide a wrong mask or position.
        for parameter in model.parameters():
            if parameter.ndim > 1:
                parameter.normal_(std=0.25)
            else:
                parameter.add_(0.1 * torch.randn_like(parameter))
        for name, tensor in model.state_dict().items():
            if name.endswith("linear_attn.A_log"):  # Most heads would forget their state at once, which hides a leak.
                tensor.copy_(torch.linspace(-4, 1, len(tensor)))
            elif name.endswith(("e_score_correction_bias", "expert_bias", "layer_scalar")):
                tensor.add_(torch.linspace(-0.1, 0.1, len(tensor)))  # Not trained, so the same for every seed.
    model.save_pretrained(folder)
    _tokenizer().save_pretrained(folder)
    return folder


def load_reference(folder: Path) -> Any:
    """The model as transformers alone runs it, with its simplest attention."""
    from transformers import AutoModelForCausalLM

    return AutoModelForCausalLM.from_pretrained(folder, attn_implementation="eager").eval()


shared_reference = cache(load_reference)
"""For tests that leave the weights alone."""


def reference_log_probs(model: Any, tokens: Sequence[int], temperature: float = 1.0) -> tuple[Any, Any]:
    """For one sequence, the log-prob of each token after the first, and the distribution that it came from."""
    import torch

    ids = torch.tensor([list(tokens)])
    logits = model(input_ids=ids, attention_mask=torch.ones_like(ids), use_cache=False).logits[0, :-1]
    distributions = (logits / temperature).log_softmax(-1)
    return distributions.gather(1, ids[0, 1:, None])[:, 0], distributions


def _tokenizer() -> Any:
    """Byte-level with no merges, so that it reads the same when transformers rebuilds it as a family's own class."""
    from tokenizers import Tokenizer, decoders, models, pre_tokenizers
    from transformers import PreTrainedTokenizerFast

    bytes_as_text = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    [(symbols, _)] = bytes_as_text.pre_tokenize_str(CHARACTERS)
    tokenizer = Tokenizer(models.BPE({symbol: index for index, symbol in enumerate([EOS, BOS, *symbols])}, []))
    tokenizer.pre_tokenizer = bytes_as_text
    tokenizer.decoder = decoders.ByteLevel()
    return PreTrainedTokenizerFast(
        tokenizer_object=tokenizer,
        bos_token=BOS,
        eos_token=EOS,
        pad_token=EOS,
        unk_token=EOS,
        chat_template=CHAT_TEMPLATE,
    )
