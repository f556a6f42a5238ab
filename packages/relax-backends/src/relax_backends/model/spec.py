"""Everything about a model that can be known without its weights."""

import hashlib
import json
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import torch
from transformers import (
    MODEL_FOR_CAUSAL_LM_MAPPING,
    MODEL_FOR_MASKED_LM_MAPPING,
    AutoConfig,
    AutoModelForCausalLM,
    AutoModelForImageTextToText,
    AutoTokenizer,
    GenerationConfig,
)

from relax_backends.config import ModelConfig
from relax_backends.hardware import choose_device, choose_dtype
from relax_backends.library_errors import blaming
from relax_backends.lora_config import LoraConfig
from relax_backends.model.media_families import MEDIA_FAMILIES, MediaFamily
from relax_core import InputError
from relax_core.sample import MediaKind

_FAST_FAMILIES = ("llama", "qwen2", "qwen3", "qwen3_moe")
_FAST_WITHIN_MULTIMODAL = ("qwen3_vl_text", "qwen3_vl_moe_text", "qwen3_omni_moe_text")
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
    feature_cache_bytes: int = 0

    @property
    def media_family(self) -> MediaFamily | None:
        return MEDIA_FAMILIES.get(self.architecture.model_type)

    @property
    def model_class(self) -> Any:
        return AutoModelForImageTextToText if self.media_family else AutoModelForCausalLM

    @property
    def language_model(self) -> str:
        """On the fast path, the name of the submodule with the embeddings, the layers and the last norm."""
        return self.media_family.language_model if self.media_family else "model"

    def media_refusal(self, kind: MediaKind) -> str | None:
        """Why the model cannot be given this kind of media, or None if it can."""
        if self.media_family is None:
            return (
                f"{self.name} is a {self.architecture.model_type} model, which is trained on text only. "
                "Media need Qwen3-VL, Qwen3-Omni or SmolVLM"
            )
        if self.plain_path_reason:
            return f"{self.name} is trained on text only, as {self.plain_path_reason}"
        if kind not in self.media_family.inputs:
            return f"{self.name} reads {' and '.join(self.media_family.inputs)}, not {kind}"
        return None

    @property
    def text_config(self) -> Any:
        return self.architecture.get_text_config()

    @property
    def context_length(self) -> int:
        return getattr(self.text_config, "max_position_embeddings", None) or _UNSTATED_CONTEXT

    @property
    def plain_path_reason(self) -> str | None:
        """Why prefixes cannot be shared in this model, or None on the fast path."""
        config = self.text_config if self.media_family else self.architecture
        if config.model_type not in _FAST_FAMILIES + _FAST_WITHIN_MULTIMODAL:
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
            return self.model_class.from_config(self.architecture)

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


def inspect_model(config: ModelConfig, *, lora: LoraConfig | None = None, setting: str = "hf_checkpoint") -> ModelSpec:
    """Read the model's config and tokenizer. Errors call its name `setting`. With `lora`, it trains adapters."""
    name = config.hf_checkpoint
    if Path(name).expanduser().exists():
        name = str(Path(name).expanduser().resolve())
        if Path(name, "adapter_config.json").exists() and not Path(name, "config.json").exists():
            raise InputError(
                f"{setting}: {name} holds a LoRA adapter, not a whole model. Export the run with --lora-export merged."
            )
        if not _weight_files(Path(name)):
            raise InputError(f"{setting}: {name} is not a folder with a model's weights (*.safetensors).")
    with blaming(f"{setting}: '{name}' is neither a model's folder nor a model that the Hugging Face hub serves"):
        architecture = AutoConfig.from_pretrained(name, trust_remote_code=False)
    if getattr(architecture, "quantization_config", None):
        raise InputError(
            f"{setting}: {name} is quantised, and its weights cannot be trained. Use the unquantised model."
        )
    if architecture.model_type == "qwen3_omni_moe":
        # The talker only turns the thinker's text into speech.
        architecture = architecture.thinker_config
    multimodal = architecture.model_type in MEDIA_FAMILIES
    if not multimodal and (type(architecture) not in MODEL_FOR_CAUSAL_LM_MAPPING or not _is_decoder(architecture)):
        sees = hasattr(architecture, "vision_config")
        hint = " Of models that read media, Qwen3-VL, Qwen3-Omni and SmolVLM can be trained." if sees else ""
        raise InputError(f"{setting}: {name} is a {architecture.model_type} model, not a causal language model.{hint}")
    if config.freeze_encoders and not multimodal and setting == "hf_checkpoint":
        raise InputError(f"freeze_encoders: {name} is trained on text only, so it has no encoders to freeze.")
    with blaming(f"{setting}: cannot read the tokenizer of {name}"):
        tokenizer: Any = AutoTokenizer.from_pretrained(name, trust_remote_code=False)
    if not tokenizer.encode("a", add_special_tokens=False):
        raise InputError(f"{setting}: {name} has no tokenizer files.")
    processor = _processor(name, setting) if multimodal else None
    if processor is not None:
        tokenizer = processor.tokenizer
        tokenizer.chat_template = processor.chat_template or tokenizer.chat_template
    if config.chat_template:
        with blaming(f"chat_template: cannot read {config.chat_template}"):
            tokenizer.chat_template = Path(config.chat_template).expanduser().read_text(encoding="utf-8-sig")
    if processor is not None:
        processor.chat_template = tokenizer.chat_template
    device = choose_device(config)
    return ModelSpec(
        name,
        architecture,
        tokenizer,
        _stop_token_ids(name, architecture, tokenizer),
        device,
        choose_dtype(config, device),
        processor,
        freeze_encoders=config.freeze_encoders and multimodal,
        lora=lora if lora and lora.lora_rank else None,
        feature_cache_bytes=int(config.feature_cache_gib * 2**30),
    )


def _processor(name: str, setting: str) -> Any:
    if missing := [module for module in ("PIL", "torchvision") if find_spec(module) is None]:
        raise InputError(
            f"{setting}: {name} needs {', '.join(missing)}. Install the extra with `uv sync --extra vision`."
        )
    from transformers import AutoProcessor

    with blaming(f"{setting}: cannot read the processor of {name}"):
        loader: Any = AutoProcessor
        processor = loader.from_pretrained(name, trust_remote_code=False)
    if not hasattr(processor, "image_processor"):
        raise InputError(f"{setting}: {name} has no processor files.")
    return processor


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
