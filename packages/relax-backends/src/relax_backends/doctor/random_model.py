"""Models with random weights, for checks and benchmarks that have no network."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import torch
from transformers import AutoConfig, AutoModelForCausalLM, Qwen2Tokenizer

from relax_backends.kernels.shapes import (
    GELU_TANH,
    SILU,
    AttentionShape,
    ConvolutionShape,
    DeltaRuleShape,
    ExpertsShape,
    Gating,
    MlpShape,
)

_QWEN3 = {
    "tie_word_embeddings": True,
    "vocab_size": 151_936,
    "num_hidden_layers": 28,
    "num_attention_heads": 16,
    "num_key_value_heads": 8,
}
QWEN3_0_6B = {**_QWEN3, "hidden_size": 1024, "intermediate_size": 3072, "head_dim": 128}
QWEN3_1_7B = {**_QWEN3, "hidden_size": 2048, "intermediate_size": 6144, "head_dim": 128}


def _attention(heads: int, key_heads: int, size: int, **options: Any) -> AttentionShape:
    usual = {"value_size": size, "rotary_size": size, "scale": size**-0.5}
    return AttentionShape(heads=heads, key_heads=key_heads, size=size, **usual | options)


LAYER_KINDS = (
    # Qwen3
    _attention(16, 8, 128),
    MlpShape(inner=6144, gating=SILU),
    ExpertsShape(count=128, top_k=8, inner=768, gating=SILU),
    # Qwen3.5
    _attention(8, 2, 256, rotary_size=64),
    ConvolutionShape(channels=8192, width=4, has_bias=False, has_silu=True),
    DeltaRuleShape(heads=32, key_heads=16, size=128, value_size=128),
    # Gemma 2 and 4
    _attention(8, 4, 256, window=4096, softcap=50.0),
    _attention(8, 1, 512, scale=1.0),
    MlpShape(inner=6912, gating=GELU_TANH),
    # gpt-oss
    _attention(64, 8, 64, window=128, has_sinks=True),
    ExpertsShape(count=32, top_k=4, inner=2880, gating=Gating(1.702, 0.0, 1.0, 7.0), is_transposed=True),
    # DeepSeek-V3
    _attention(16, 16, 192, value_size=128, rotary_size=64, latent_size=512),
    # LFM2
    ConvolutionShape(channels=2048, width=3, has_bias=True, has_silu=False),
)
"""Each kind of layer on the fast path, at the widths of a published model."""


def save_random_model(
    folder: Path, shape: Mapping[str, Any], device: torch.device, texts: Sequence[str] = ("",)
) -> str:
    """Save a model of this shape, by default a Qwen3, with a tokenizer trained on `texts`.

    `device` only makes the weights sooner.
    """
    untrained: Any = Qwen2Tokenizer()
    tokenizer = untrained.train_new_from_iterator(texts, 512, show_progress=False)
    tokenizer.chat_template = "{% for message in messages %}{{ message.content }}\n{% endfor %}"
    tokenizer.save_pretrained(folder)
    config = AutoConfig.for_model(**{"model_type": "qwen3", **shape}, eos_token_id=tokenizer.eos_token_id)
    with torch.random.fork_rng([device] if device.type == "cuda" else []), device:
        torch.manual_seed(0)
        loader: Any = AutoModelForCausalLM
        loader.from_config(config, dtype=torch.bfloat16).save_pretrained(folder)
    return str(folder)
