"""Models with random weights, for checks and benchmarks that have no network."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import torch
from transformers import AutoModelForCausalLM, Qwen2Tokenizer, Qwen3Config

_QWEN3 = {
    "tie_word_embeddings": True,
    "vocab_size": 151_936,
    "num_hidden_layers": 28,
    "num_attention_heads": 16,
    "num_key_value_heads": 8,
}
QWEN3_0_6B = {**_QWEN3, "hidden_size": 1024, "intermediate_size": 3072, "head_dim": 128}
QWEN3_1_7B = {**_QWEN3, "hidden_size": 2048, "intermediate_size": 6144, "head_dim": 128}


def save_random_model(
    folder: Path, shape: Mapping[str, Any], device: torch.device, texts: Sequence[str] = ("",)
) -> str:
    """Save a Qwen3 of this shape, with a tokenizer trained on `texts`. `device` only makes the weights sooner."""
    untrained: Any = Qwen2Tokenizer()
    tokenizer = untrained.train_new_from_iterator(texts, 512, show_progress=False)
    tokenizer.chat_template = "{% for message in messages %}{{ message.content }}\n{% endfor %}"
    tokenizer.save_pretrained(folder)
    config = Qwen3Config(**shape, eos_token_id=tokenizer.eos_token_id)
    with torch.random.fork_rng([device] if device.type == "cuda" else []), device:
        torch.manual_seed(0)
        loader: Any = AutoModelForCausalLM
        loader.from_config(config, dtype=torch.bfloat16).save_pretrained(folder)
    return str(folder)
