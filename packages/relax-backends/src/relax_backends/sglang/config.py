"""The settings of the SGLang engine."""

from typing import TYPE_CHECKING, Literal, Self

from pydantic import Field, JsonValue, model_validator

from relax_backends.megatron.families import is_qwen3_5
from relax_backends.model import file_names
from relax_backends.sglang import qwen3_5
from relax_backends.sglang.reserved import publishes, refusal
from relax_core import InputError, Settings, is_http_url

if TYPE_CHECKING:
    from relax_backends.model.spec import ModelSpec

Kind = Literal["regular", "prefill", "decode", "placeholder"]


class SglangConfig(Settings):
    """SGLang"""

    rollout_backend: str = "embedded"
    """embedded generates with the trainer's own model classes. sglang uses SGLang servers. One of --plugins may
    register another."""
    sglang_python: str | None = None
    """The interpreter that runs SGLang's servers. Unset: this one."""
    sglang_urls: tuple[str, ...] = ()
    """Running servers to use, one an engine, instead of launching any. Their weights are replaced."""
    rollout_num_gpus_per_engine: int = Field(1, gt=0, le=64)
    """The GPUs of one server, which are its tensor-parallel ranks."""
    sglang_engine_kinds: tuple[Kind, ...] = Field(("regular",), min_length=1)
    """An engine's servers, on one node. Several stand behind SGLang's router. A placeholder only reserves GPUs."""
    sglang_open_ports: bool = False
    """Let the servers listen on every interface with no authentication, as prefill and decode ones must."""
    sglang_options: dict[str, JsonValue] = Field(default_factory=dict)
    """Further flags of SGLang's server, by name. Also as --sglang-NAME VALUE."""

    @property
    def gpus_per_engine(self) -> int:
        return self.rollout_num_gpus_per_engine * len(self.sglang_engine_kinds)

    def check_listeners(self) -> None:
        """This is not a validator, because a run with such settings must still open for an export."""
        if not all(map(is_http_url, self.sglang_urls)):
            raise InputError("sglang_urls: one of them is not an address such as http://127.0.0.1:30000.")
        causes = [f"sglang_options: {name}" for name in self.sglang_options if publishes(name)]
        if "prefill" in self.sglang_engine_kinds:
            causes.append("sglang_engine_kinds: Mooncake, which carries the cache from prefill to decode servers,")
        if causes and not self.sglang_open_ports:
            raise InputError(
                f"{causes[0]} listens on every interface, with no authentication. "
                "On a network that you trust, allow it with --sglang-open-ports."
            )

    @model_validator(mode="after")
    def _check_sglang(self) -> Self:
        changed = [name for name in SglangConfig.changed_in(self) if name not in ("rollout_backend", "sglang_python")]
        if self.rollout_backend != "sglang" and changed:
            raise ValueError(f"{changed[0]} needs --rollout-backend sglang.")
        if set(self.sglang_engine_kinds) - {"placeholder"} not in ({"regular"}, {"prefill", "decode"}):
            raise ValueError("sglang_engine_kinds needs regular servers, or else both prefill and decode ones.")
        if self.sglang_urls and (unused := [name for name in changed if name != "sglang_urls"]):
            raise ValueError(f"{unused[0]} is for servers that the run launches, and sglang_urls names running ones.")
        for name in self.sglang_options:
            if reason := refusal(name):
                raise ValueError(f"sglang_options: {name} cannot be set. {reason}")
        return self


def require_supported(spec: "ModelSpec", gpus: int = 1) -> None:
    if spec.quantisation:
        raise InputError(
            f"SGLang cannot serve {spec.name}: it would keep the weights in {spec.quantisation.method}, and the "
            "trainer's are not quantised. Use the unquantised model, which relax_backends.export_dequantised writes, "
            "or --rollout-backend embedded."
        )
    if reason := unsupported_reason(spec, gpus):
        raise InputError(f"SGLang cannot serve {spec.name}: {reason}.")


def unsupported_reason(spec: "ModelSpec", gpus: int = 1) -> str | None:
    """Why a server of so many GPUs cannot serve this model, or None if it can."""
    config = spec.architecture
    if is_qwen3_5(spec.text_config) and (reason := qwen3_5.unsupported_reason(spec.text_config, gpus)):
        return reason
    if spec.media_family is None:
        return None
    if config.model_type in ("idefics3", "smolvlm"):
        return "it has no SmolVLM of its own, and its fallback on transformers does not tell images' tokens apart"
    if spec.media_family.positions == "tokens" and config.model_type not in ("gemma3", "mistral3"):
        return f"{config.model_type} reads media, and of such models it takes only Qwen's, Gemma 3 and Mistral 3"
    if config.model_type == "gemma3" and not config.tie_word_embeddings:
        return "it would use the embedding in place of this model's own head"
    if serves_media(spec) and not spec.files.find(file_names.PROCESSOR, needed=False):
        return "it loads a model that reads media only with its processor's files, even for text"
    if config.architectures == ["Qwen3OmniMoeThinkerForConditionalGeneration"]:
        return "it loads Qwen3-Omni only from a whole checkpoint, and this one has the thinker alone"
    heads = {"vision": getattr(config.vision_config, "num_heads", None) or config.vision_config.num_attention_heads}
    if "audio" in spec.media_family.inputs:
        heads["audio"] = config.audio_config.encoder_attention_heads
    for encoder, count in heads.items():
        if count % gpus:
            return f"--rollout-num-gpus-per-engine {gpus} does not divide the {encoder} encoder's {count} heads"
    return None


def serves_media(spec: "ModelSpec") -> bool:
    return spec.media_family is not None and not spec.has_bidirectional_media


def media_refusal(spec: "ModelSpec") -> str | None:
    """Why SGLang cannot be given the media that this model reads, or None if it can."""
    if not spec.has_bidirectional_media:
        return None
    return (
        f"SGLang serves {spec.name} on text only, as it does not always let an image's tokens attend both ways. "
        "For images, use --rollout-backend embedded"
    )


def check_heads_divide(model: "ModelSpec", gpus: int) -> None:
    if gpus == 1:
        return
    heads, kv_heads = model.text_config.num_attention_heads, model.cache_shape[1]
    # SGLang copies key-value heads where it has more ranks than there are.
    fitting = [size for size in range(heads, 0, -1) if heads % size == 0 and 0 in (kv_heads % size, size % kv_heads)]
    if gpus not in fitting:
        raise InputError(
            f"rollout_num_gpus_per_engine ({gpus}) does not divide the model's {heads} attention heads and {kv_heads} "
            f"key-value heads. The nearest that does is {min(fitting, key=lambda size: abs(size - gpus))}."
        )
