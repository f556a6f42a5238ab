"""The names of a Hugging Face model's files. Some are glob patterns."""

CONFIG, GENERATION_CONFIG, ADAPTER_CONFIG = "config.json", "generation_config.json", "adapter_config.json"
WEIGHTS_INDEX = "model.safetensors.index.json"
WEIGHT_ENTRIES = ("model.safetensors", WEIGHTS_INDEX, "pytorch_model.bin", "pytorch_model.bin.index.json")
"""In the order that transformers tries them."""
ADAPTER_WEIGHTS = ("adapter_model.safetensors", "adapter_model.bin")
TOKENIZER = ("tokenizer.json", "tokenizer_config.json", "special_tokens_map.json", "added_tokens.json")
TEMPLATE = ("chat_template.jinja", "chat_template.json", "additional_chat_templates/*.jinja")
PROCESSOR = ("processor_config.json", "preprocessor_config.json", "video_preprocessor_config.json")
VOCABULARY = (
    *("vocab.json", "vocab.txt", "merges.txt", "tekken.json", "*.tiktoken"),
    *("tokenizer.model", "tokenizer.model.v[0-9]*", "spiece.model", "sentencepiece.bpe.model", "sentencepiece.model"),
)
"""The files that tokenizer.json is converted from, which some other tools read instead."""
CODE = tuple(f"{kind}_*.py" for kind in ("configuration", "modeling", "tokenization", "processing"))
"""The remote code that a config's `auto_map` names. These are copied to an export, and never run."""

COMMON = ("config.json", "vocab.json", "vocab.txt", "merges.txt", "chat_template.jinja", "chat_template.json")
"""Other programs, too, have files with these names."""
_SHARD = "-[0-9]*-of-[0-9]*"
ALL = (
    *(CONFIG, GENERATION_CONFIG, ADAPTER_CONFIG),
    *WEIGHT_ENTRIES,
    *ADAPTER_WEIGHTS,
    *TOKENIZER,
    *VOCABULARY,
    *TEMPLATE,
    *PROCESSOR,
    *(f"model{_SHARD}.safetensors", f"model.safetensors{_SHARD}.safetensors", f"pytorch_model{_SHARD}.bin"),
    *("consolidated.safetensors*", f"consolidated{_SHARD}.safetensors", "audio_tokenizer_config.json"),
    *("hf_quant_config.json", "quantize_config.json", "quant_config.json"),
)
"""Whatever transformers, peft or a server would read as part of the model."""
