"""Everything about a model that can be known without its weights."""

import hashlib
import json
import math
from dataclasses import dataclass
from functools import cached_property
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import torch
from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForImageTextToText, AutoTokenizer
from transformers.models.auto import MODEL_FOR_CAUSAL_LM_MAPPING, MODEL_FOR_MASKED_LM_MAPPING
from transformers.models.auto.modeling_auto import (
    MODEL_FOR_CAUSAL_LM_MAPPING_NAMES,
    MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES,
)

from relax_backends.config import LoraConfig, ModelConfig
from relax_backends.families.family import Family, Wrapper
from relax_backends.families.registry import FAMILIES, WRAPPERS
from relax_backends.hardware import choose_device, choose_dtype, choose_kernels
from relax_backends.kernels.reference import Kernels
from relax_backends.kernels.shapes import ExpertsShape
from relax_backends.kernels.tables import StateCache
from relax_backends.library_errors import as_input_error
from relax_backends.model import file_names
from relax_backends.model.files import NOT_A_MODEL, ModelFiles, source_of, tokenizer_source
from relax_backends.model.fingerprint import fingerprint
from relax_backends.model.layout import Layout, use_parts
from relax_backends.model.peft_adapter import PeftAdapter, locate_model
from relax_backends.model.plain import largest_setting
from relax_backends.model.quantisation import Quantisation, take_quantisation
from relax_backends.model.routing import Routing
from relax_backends.model.tied_head import untie_stored_head
from relax_core import InputError, MediaKind

# These have a causal class, but a token's logits depend on the tokens after it.
_NOT_CAUSAL = ("cpmant", "prophetnet", "xlnet")
_UNSTATED_CONTEXT = 2**20


@dataclass(frozen=True)
class ModelSpec:
    files: ModelFiles
    architecture: Any
    tokenizer: Any
    stop_token_ids: frozenset[int]
    device: torch.device
    dtype: torch.dtype
    processor: Any = None
    """A multimodal model's processor, whose tokenizer and chat template are `tokenizer`'s."""
    processor_problem: str | None = None
    """Why a multimodal model has no processor. It can still be trained on text."""
    freeze_encoders: bool = False
    lora: LoraConfig | None = None
    feature_cache_bytes: int = 0
    adapter: PeftAdapter | None = None
    """A peft adapter on `files` that was given as the model. It is trained further, or else merged on loading."""
    kernels: str = "reference"
    """The form of the fast path's kernels: reference, cpu or cuda."""
    quantisation: Quantisation | None = None
    """How `files` store the weights. They are dequantised on loading, and `architecture` does not mention it."""

    @property
    def name(self) -> str:
        return self.files.name

    @property
    def description(self) -> str:
        over = f"the adapter {self.adapter.files.pinned_name} on " if self.adapter else ""
        return over + self.files.pinned_name

    @property
    def continues_adapter(self) -> bool:
        """Whether the adapters that are trained start as the one that was given."""
        return bool(self.lora and self.adapter and not self.adapter.conflict(self.lora))

    @property
    def sources(self) -> list[ModelFiles]:
        """Where to look for the tokenizer, processor and generation config, in order of priority."""
        return [self.adapter.files, self.files] if self.adapter else [self.files]

    @property
    def family(self) -> Family:
        """On the fast path."""
        return FAMILIES[self.text_config.model_type]

    @property
    def wrapper(self) -> Wrapper | None:
        return WRAPPERS.get(self.architecture.model_type)

    @property
    def media_family(self) -> Wrapper | None:
        """The wrapper, if it is trained with media."""
        return self.wrapper if self.wrapper and self.wrapper.inputs else None

    @property
    def has_bidirectional_media(self) -> bool:
        return bool(self.wrapper and self.wrapper.is_bidirectional)

    @property
    def model_class(self) -> Any:
        return AutoModelForImageTextToText if self.wrapper else AutoModelForCausalLM

    @property
    def language_model(self) -> str:
        """On the fast path, the name of the submodule with the embeddings, the layers and the last norm."""
        return self.wrapper.language_model if self.wrapper else "model"

    def is_in_an_encoder(self, parameter: str) -> bool:
        return self.wrapper is not None and not parameter.startswith((f"{self.language_model}.", "lm_head."))

    def media_refusal(self, kind: MediaKind) -> str | None:
        """Why the model cannot be given this kind of media, or None if it can."""
        if self.media_family is None:
            model_type = self.architecture.model_type
            return f"{self.name} is a {model_type} model, which is trained on text only. {_media_hint()}"
        if self.plain_path_reason:
            return f"{self.name} is trained on text only, as {self.plain_path_reason}"
        if kind not in self.media_family.inputs:
            return f"{self.name} reads {' and '.join(self.media_family.inputs)}, not {kind}"
        return self.processor_problem

    @property
    def text_config(self) -> Any:
        return self.architecture.get_text_config()

    @property
    def context_length(self) -> int:
        return getattr(self.text_config, "max_position_embeddings", None) or _UNSTATED_CONTEXT

    @property
    def plain_path_reason(self) -> str | None:
        """Why prefixes cannot be shared in this model, or None on the fast path."""
        config = self.text_config if self.wrapper else self.architecture
        if config.model_type not in FAMILIES:
            return f"no family is declared for {config.model_type}"
        rope = config.rope_parameters
        by_layer_type = [rope] if "rope_type" in rope else filter(None, rope.values())
        if any(own["rope_type"] in ("dynamic", "longrope") for own in by_layer_type):
            return "its rotary embedding changes with the sequence's length"
        return self.family.refusal(config)

    @cached_property
    def layout(self) -> Layout:
        """On the fast path."""
        language_model = self.skeleton.get_submodule(self.language_model)
        return use_parts(language_model, self.family, Kernels(), has_adapters=self.lora is not None)

    @property
    def logit_cap(self) -> float:
        """On the fast path, logits become `cap * tanh(logits / cap)`, unless this is 0."""
        applies = self.wrapper is None or self.wrapper.caps_logits
        return float((applies and getattr(self.text_config, "final_logit_softcapping", None)) or 0)

    @property
    def cache_shape(self) -> tuple[int, int, int]:
        """Layers, key-value heads and head size, for a model whose layers are all alike."""
        config = self.text_config
        if not self.plain_path_reason and self.layout.cached:
            return config.num_hidden_layers, self.layout.cached[0].key_heads, self.layout.cached[0].size
        heads = largest_setting(config, "num_attention_heads") or 1
        head_size = largest_setting(config, "head_dim") or config.hidden_size // heads
        return config.num_hidden_layers, largest_setting(config, "num_key_value_heads") or heads, head_size

    @property
    def cache_bytes_per_token(self) -> int:
        if self.plain_path_reason:
            return 2 * math.prod(self.cache_shape) * self.dtype.itemsize
        return max(1, sum(shape.cached_elements for shape in self.layout.cached)) * self.dtype.itemsize

    @property
    def state_bytes(self) -> int:
        """On the fast path, what the recurrent layers keep for each sequence."""
        return 0 if self.plain_path_reason else 4 * StateCache(self.layout.recurrent, torch.device("cpu")).width

    @property
    def skeleton(self) -> Any:
        """A new instance of the model on the meta device, with shapes and no weights."""
        with torch.device("meta"):
            return self.model_class.from_config(self.architecture)

    @cached_property
    def routing(self) -> Routing | None:
        return Routing.of(self)

    @property
    def no_routing_reason(self) -> str:
        if self.plain_path_reason:
            return f"it takes the plain path: {self.plain_path_reason}"
        if self.layout.of(ExpertsShape) or getattr(self.text_config, "num_experts_per_tok", None):
            return "its family does not declare both a Router and Experts"
        return "it has no experts"

    @cached_property
    def parameter_count(self) -> int:
        return int(self.skeleton.num_parameters())

    @cached_property
    def vocabulary_hash(self) -> str:
        return hashlib.sha256(json.dumps(self.tokenizer.get_vocab(), sort_keys=True).encode()).hexdigest()

    @cached_property
    def fingerprint(self) -> str:
        """Equal for the same model in any folder. The first use reads all of a local model's weights."""
        return "+".join(map(fingerprint, reversed(self.sources)))


def inspect_model(config: ModelConfig, *, lora: LoraConfig | None = None, setting: str = "hf_checkpoint") -> ModelSpec:
    """Read the model's config and tokenizer. Errors call its name `setting`. With `lora`, it trains adapters."""
    files, adapter = locate_model(config.hf_checkpoint, config.adapter_base, setting)
    name, sources = files.name, [adapter.files, files] if adapter else [files]
    lora = lora if lora and lora.lora_rank else None
    if adapter and lora:
        lora = _continuing(adapter, lora, setting)
    if not (files.commit or files.weight_names()):
        raise InputError(f"{setting}: {name} is not a folder with a model's weights (*.safetensors).")
    with as_input_error(NOT_A_MODEL.format(setting=setting, name=name)):
        architecture = AutoConfig.from_pretrained(files.folder, trust_remote_code=False)
    remedy = "Name the unquantised model with --adapter-base" if adapter else "Use the unquantised model"
    quantisation = take_quantisation(architecture, f"{setting}: {name}", remedy)
    if architecture.model_type == "qwen3_omni_moe":
        # The talker only turns the thinker's text into speech.
        architecture = architecture.thinker_config
    if architecture.model_type in WRAPPERS and _names_the_text_only_class(architecture):
        architecture = architecture.get_text_config()
    untie_stored_head(architecture, files)
    wrapper = WRAPPERS.get(architecture.model_type)
    multimodal = bool(wrapper and wrapper.inputs)
    if not (wrapper or _is_causal(architecture)):
        hint = f" {_media_hint()}." if hasattr(architecture, "vision_config") else ""
        raise InputError(f"{setting}: {name} is a {architecture.model_type} model, not a causal language model.{hint}")
    if config.freeze_encoders and not multimodal and setting == "hf_checkpoint":
        raise InputError(f"freeze_encoders: {name} is trained on text only, so it has no encoders to freeze.")
    tokenizer = _tokenizer(tokenizer_source(sources), architecture, setting)
    processor, problem = _processor(source_of(sources, file_names.PROCESSOR)) if multimodal else (None, None)
    if processor is not None:
        if source_of(sources, file_names.PROCESSOR) == tokenizer_source(sources):
            tokenizer = processor.tokenizer
            tokenizer.chat_template = processor.chat_template or tokenizer.chat_template
        else:
            tokenizer.chat_template = tokenizer.chat_template or processor.chat_template
            processor.tokenizer = tokenizer
    if config.chat_template:
        with as_input_error(f"chat_template: cannot read {config.chat_template}"):
            tokenizer.chat_template = Path(config.chat_template).expanduser().read_text(encoding="utf-8-sig")
    if processor is not None:
        processor.chat_template = tokenizer.chat_template
    device = choose_device(config)
    dtype = choose_dtype(config, device)
    return ModelSpec(
        files,
        architecture,
        tokenizer,
        _stop_token_ids(sources, architecture, tokenizer),
        device,
        dtype,
        processor,
        problem,
        # Encoders that can get no media would only take memory, and shrink under weight decay.
        freeze_encoders=config.freeze_encoders if multimodal else wrapper is not None,
        lora=lora,
        feature_cache_bytes=int(config.feature_cache_gib * 2**30),
        adapter=adapter,
        quantisation=quantisation,
        kernels=choose_kernels(config, device, dtype),
    )


def _media_hint() -> str:
    return f"Media need one of {', '.join(sorted(name for name, wrapper in WRAPPERS.items() if wrapper.inputs))}"


def _continuing(adapter: PeftAdapter, lora: LoraConfig, setting: str) -> LoraConfig:
    if not (key := adapter.conflict(lora)):
        return lora.model_copy(update=adapter.settings)
    if setting != "hf_checkpoint":  # The settings are the policy's, so a critic's own adapter is merged.
        return lora.model_copy(update={"lora_alpha": lora.adapter_alpha})
    raise InputError(
        f"{key}: the adapter {adapter.files.name} has {adapter.settings[key]:g}, not {getattr(lora, key):g}. "
        "Leave it unset, or set --lora-rank 0 to merge the adapter and train all weights."
    )


def _tokenizer(files: ModelFiles, architecture: Any, setting: str) -> Any:
    # Download first and load from the folder, since transformers would treat a failed download as a missing file.
    found = files.find([*file_names.TOKENIZER, *file_names.TEMPLATE])
    files.find(file_names.VOCABULARY, needed="tokenizer.json" not in found)
    with as_input_error(f"{setting}: cannot read the tokenizer of {files.name}"):
        tokenizer: Any = AutoTokenizer.from_pretrained(files.folder, config=architecture, trust_remote_code=False)
    if not tokenizer.encode("a", add_special_tokens=False):
        raise InputError(f"{setting}: {files.name} has no tokenizer files.")
    tokenizer.name_or_path = files.name
    return tokenizer


def _processor(files: ModelFiles) -> tuple[Any, str | None]:
    """The processor, or why there is none."""
    files.find([*file_names.PROCESSOR, *file_names.TOKENIZER, *file_names.TEMPLATE])
    if missing := [module for module in ("PIL", "torchvision") if find_spec(module) is None]:
        return (
            None,
            f"{files.name} needs {', '.join(missing)}. Install the extra: pip install 'relax-backends[vision]'",
        )
    from transformers import AutoProcessor

    try:
        with as_input_error(f"the processor of {files.name} cannot be read"):
            loader: Any = AutoProcessor
            processor = loader.from_pretrained(files.folder, trust_remote_code=False)
    except InputError as error:
        return None, str(error).rstrip(".")
    return (
        (processor, None) if hasattr(processor, "image_processor") else (None, f"{files.name} has no processor files")
    )


def _names_the_text_only_class(architecture: Any) -> bool:
    """Such a folder has a wrapper's config, and no encoders."""
    causal = MODEL_FOR_CAUSAL_LM_MAPPING_NAMES.get(architecture.model_type)
    whole = MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES.get(architecture.model_type)
    return causal != whole and architecture.architectures == [causal]


def _is_causal(architecture: Any) -> bool:
    if architecture.model_type in _NOT_CAUSAL:
        return False
    # BERT-like families have a causal class too, which attends both ways unless the config says otherwise.
    masked = type(architecture) in MODEL_FOR_MASKED_LM_MAPPING and not getattr(architecture, "is_decoder", False)
    return type(architecture) in MODEL_FOR_CAUSAL_LM_MAPPING and not masked and not architecture.is_encoder_decoder


def _stop_token_ids(sources: list[ModelFiles], architecture: Any, tokenizer: Any) -> frozenset[int]:
    listed = [tokenizer.eos_token_id, getattr(architecture.get_text_config(), "eos_token_id", None)]
    listed += [files.read_json(file_names.GENERATION_CONFIG).get("eos_token_id") for files in sources]
    return frozenset(i for ids in listed for i in (ids if isinstance(ids, list) else [ids]) if i is not None)
