"""Tiny random models whose language model is trained on text alone, inside a class that also sees."""

from copy import deepcopy
from pathlib import Path

from tiny_models import _DECODER, _SHAPES, BOS_ID, EOS_ID, VOCAB_SIZE, _tokenizer

WRAPPERS = ("qwen3_5", "qwen3_5_moe", "gemma3", "mistral3", "gemma4")

_TEXT = {**_DECODER, "vocab_size": VOCAB_SIZE, "bos_token_id": BOS_ID, "eos_token_id": EOS_ID, "pad_token_id": EOS_ID}
_VISION = {"hidden_size": 16, "intermediate_size": 16, "patch_size": 8}
_TOWER = {**_VISION, "num_hidden_layers": 1, "num_attention_heads": 2, "image_size": 16}
_QWEN = {
    "text_config": {
        **_TEXT,
        "layer_types": ["linear_attention", "full_attention"],
        "linear_key_head_dim": 8,
        "linear_value_head_dim": 8,
        "linear_num_key_heads": 2,
        "linear_num_value_heads": 2,
        "head_dim": 32,
        "rope_parameters": {"rope_type": "default", "rope_theta": 100.0, "mrope_section": [2, 1, 1]},
    },
    "vision_config": {**_VISION, "depth": 1, "num_heads": 2, "out_hidden_size": 32, "num_position_embeddings": 4},
}
_EXPERTS = {
    "num_experts": 4,
    "num_experts_per_tok": 2,
    "moe_intermediate_size": 8,
    "shared_expert_intermediate_size": 8,
}
_CONFIGS = {
    "qwen3_5": _QWEN,
    "qwen3_5_moe": {**_QWEN, "text_config": _QWEN["text_config"] | _EXPERTS},
    "gemma3": {"text_config": {**_TEXT, "sliding_window": 4}, "vision_config": _TOWER, "mm_tokens_per_image": 4},
    "mistral3": {"text_config": {**_TEXT, "model_type": "mistral"}, "vision_config": _TOWER},
    "gemma4": {
        "text_config": {**_TEXT, **_SHAPES["gemma4_text"]},
        "vision_config": {**_TOWER, "num_key_value_heads": 2, "head_dim": 8, "position_embedding_size": 4},
    },
}


def save_tiny_wrapper(folder: Path, family: str) -> Path:
    import torch
    from transformers import AutoConfig, AutoModelForImageTextToText

    with torch.random.fork_rng(devices=[]), torch.no_grad():
        torch.manual_seed(0)
        model = AutoModelForImageTextToText.from_config(AutoConfig.for_model(family, **deepcopy(_CONFIGS[family])))
        for parameter in model.parameters():
            parameter.add_(0.1 * torch.randn_like(parameter))
    model.save_pretrained(folder)
    _tokenizer().save_pretrained(folder)
    return folder
