"""Everything about a model that can be known without its weights."""

import hashlib
import json
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import torch
from transformers import (
    MODEL_FOR_CAUSAL_LM_MAPPING,
    MODEL_FOR_MASKED_LM_MAPPING,
    AutoConfig,
    AutoModelForCausalLM,
    AutoTokenizer,
    GenerationConfig,
)

from relax_backends.config import ModelConfig
from relax_backends.hardware import choose_device, choose_dtype
from relax_backends.lora_config import LoraConfig
from relax_core import InputError

_FAST_FAMILIES = ("llama", "qwen2", "qwen3", "qwen3_moe")
_UNSTATED_CONTEXT = 2**20


@dataclass(frozen=True)
class ModelSpec:
    name: str
    architecture: Any
    tokenizer: Any
    stop_token_ids: frozenset[int]
    device: torch.device
    dtype: torch.dtype
    processor: Any = None
    """A multimodal model's own, whose tokenizer and chat template are `tokenizer`'s."""
    freeze_encoders: bool = False
    lora: LoraConfig | None = None

    @property
    def text_config(self) -> Any:
        return self.architecture.get_text_config()

    @property
    def context_length(self) -> int:
        return getattr(self.text_config, "max_position_embeddings", None) or _UNSTATED_CONTEXT

    @property
    def plain_path_reason(self) -> str | None:
        """Why prefixes cannot be shared in this model, or None on the fast path."""
        config = self.architecture
        if config.model_type not in _FAST_FAMILIES:
            return f"{config.model_type} is not one of {', '.join(_FAST_FAMILIES)}"
        if getattr(config, "sliding_window", None) is not None:
            return "it has a sliding window"
        if config.rope_parameters["rope_type"] in ("dynamic", "longrope"):
            return "its rotary embedding changes with the sequence's length"
        return None

    @property
    def cache_shape(self) -> tuple[int, int, int]:
        """Layers, key-value heads and head size."""
        config = self.text_config
        heads = getattr(config, "num_attention_heads", 1)
        head_size = getattr(config, "head_dim", None) or config.hidden_size // heads
        return config.num_hidden_layers, getattr(config, "num_key_value_heads", None) or heads, head_size

    @property
    def cache_bytes_per_token(self) -> int:
        layers, heads, head_size = self.cache_shape
        return 2 * layers * heads * head_size * self.dtype.itemsize

    @property
    def skeleton(self) -> Any:
        """The model with shapes and no weights."""
        with torch.device("meta"):
            return AutoModelForCausalLM.from_config(self.architecture)

    @cached_property
    def parameter_count(self) -> int:
        return int(self.skeleton.num_parameters())

    @cached_property
    def vocabulary_hash(self) -> str:
        return hashlib.sha256(json.dumps(self.tokenizer.get_vocab(), sort_keys=True).encode()).hexdigest()

    @cached_property
    def fingerprint(self) -> str:
        """A hub model's name, or a hash of the ends of a folder's weight files, which survives a move."""
        if not Path(self.name).is_dir():
            return self.name
        digest = hashlib.sha256()
        for path in _weight_files(Path(self.name)):
            with path.open("rb") as file:
                digest.update(file.read(2**20))
                file.seek(max(0, path.stat().st_size - 2**20))
                digest.update(file.read())
        return digest.hexdigest()


def inspect_model(config: ModelConfig, *, reference: bool = False, setting: str = "hf_checkpoint") -> ModelSpec:
    """Read the policy's, or the reference model's, config and tokenizer. Errors name `setting`."""
    own_reference = reference and config.ref_load
    key, name = ("ref_load", config.ref_load) if own_reference else (setting, config.hf_checkpoint)
    assert name is not None
    if Path(name).expanduser().exists():
        name = str(Path(name).expanduser().resolve())
        if not _weight_files(Path(name)):
            raise InputError(f"{key}: {name} is not a folder with a model's weights (*.safetensors).")
    with blaming(f"{key}: '{name}' is neither a model's folder nor a model that the Hugging Face hub serves"):
        architecture = AutoConfig.from_pretrained(name, trust_remote_code=False)
    if type(architecture) not in MODEL_FOR_CAUSAL_LM_MAPPING or not _is_decoder(architecture):
        raise InputError(f"{key}: {name} is a {architecture.model_type} model, not a causal language model.")
    if getattr(architecture, "quantization_config", None):
        raise InputError(f"{key}: {name} is quantised, and its weights cannot be trained. Use the unquantised model.")
    with blaming(f"{key}: cannot read the tokenizer of {name}"):
        tokenizer: Any = AutoTokenizer.from_pretrained(name, trust_remote_code=False)
    if not tokenizer.encode("a", add_special_tokens=False):
        raise InputError(f"{key}: {name} has no tokenizer files.")
    if config.chat_template:
        with blaming(f"chat_template: cannot read {config.chat_template}"):
            tokenizer.chat_template = Path(config.chat_template).expanduser().read_text(encoding="utf-8-sig")
    device = choose_device(config)
    stop_ids = _stop_token_ids(name, architecture, tokenizer)
    return ModelSpec(name, architecture, tokenizer, stop_ids, device, choose_dtype(config, device))


@contextmanager
def blaming(cause: str) -> Iterator[None]:
    """Turn whatever the model libraries raise over a user's files into one line."""
    try:
        yield
    except MemoryError:
        raise
    except Exception as error:
        detail = str(error).strip().partition("\n")[0]
        raise InputError(f"{cause} ({detail})") from error


def _weight_files(folder: Path) -> list[Path]:
    return sorted([*folder.glob("*.safetensors"), *folder.glob("pytorch_model*.bin")])


def _is_decoder(architecture: Any) -> bool:
    # BERT-like families have a causal class too, which attends both ways unless the config says otherwise.
    masked = type(architecture) in MODEL_FOR_MASKED_LM_MAPPING and not getattr(architecture, "is_decoder", False)
    return not masked and not architecture.is_encoder_decoder


def _stop_token_ids(name: str, architecture: Any, tokenizer: Any) -> frozenset[int]:
    listed = [tokenizer.eos_token_id, getattr(architecture.get_text_config(), "eos_token_id", None)]
    with suppress(OSError):  # The generation config is optional.
        listed.append(GenerationConfig.from_pretrained(name).eos_token_id)
    return frozenset(i for ids in listed for i in (ids if isinstance(ids, list) else [ids]) if i is not None)
