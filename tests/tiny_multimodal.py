"""Tiny random models that see and hear, small media files, and what plain transformers makes of the two."""

import atexit
import shutil
import tempfile
import wave
from collections.abc import Sequence
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np

from tiny_models import BOS_ID, EOS_ID, _tokenizer

FAMILIES = ("qwen3_vl", "qwen3_omni_moe", "smolvlm", "qwen3_5", "gemma3", "mistral3")
KINDS = dict.fromkeys(FAMILIES, ("image",)) | {
    "qwen3_vl": ("image", "video"),
    "qwen3_5": ("image", "video"),
    "qwen3_omni_moe": ("image", "video", "audio"),
}
CONTEXT = 2048
SAMPLE_RATE = 16_000

_QWEN_PLACEHOLDERS = {
    "image": "<|vision_start|><|image_pad|><|vision_end|>",
    "video": "<|vision_start|><|video_pad|><|vision_end|>",
    "audio": "<|audio_start|><|audio_pad|><|audio_end|>",
}
PLACEHOLDERS = dict.fromkeys(FAMILIES, _QWEN_PLACEHOLDERS) | {
    "smolvlm": {"image": "<image>"},
    "gemma3": {"image": "<start_of_image>"},
    "mistral3": {"image": "[IMG]"},
}
"""What each family's chat template writes for one item, before the processor expands it."""

_QWEN_TOKENS = {
    "image_token": "<|image_pad|>",
    "video_token": "<|video_pad|>",
    "audio_token": "<|audio_pad|>",
    "vision_bos_token": "<|vision_start|>",
    "vision_eos_token": "<|vision_end|>",
    "audio_bos_token": "<|audio_start|>",
    "audio_eos_token": "<|audio_end|>",
}
_TEXT = {
    "vocab_size": 112,
    "hidden_size": 32,
    "intermediate_size": 64,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 16,
    "max_position_embeddings": CONTEXT,
    "attention_dropout": 0.3,
    "bos_token_id": BOS_ID,
    "eos_token_id": EOS_ID,
    "pad_token_id": EOS_ID,
}
_MROPE = {"rope_type": "default", "rope_theta": 100.0, "mrope_section": [4, 2, 2], "mrope_interleaved": True}
_QWEN_VISION = {
    "depth": 3,
    "hidden_size": 32,
    "intermediate_size": 64,
    "num_heads": 2,
    "num_position_embeddings": 64,
    "deepstack_visual_indexes": [0, 1],
}
_TOWER = {
    "hidden_size": 32,
    "intermediate_size": 64,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "image_size": 32,
    "patch_size": 8,
}
_PIXELS = {"patch_size": 16, "image_mean": [0.5] * 3, "image_std": [0.5] * 3}


def save_tiny_multimodal(folder: Path, family: str, *, seed: int = 0, **text_overrides: Any) -> Path:
    """Save a model and its processor, laid out as the family's published checkpoints are.

    "smolvlm" has the type `idefics3`, as SmolVLM-256M-Instruct has. `text_overrides` change the language model.
    """
    import torch

    build = dict(zip(FAMILIES, (_qwen3_vl, _qwen3_omni, _smolvlm, _qwen3_5, _gemma3, _mistral3), strict=True))[family]
    with torch.random.fork_rng(devices=[]), torch.no_grad():
        torch.manual_seed(seed)
        model, processor = build({**_TEXT, **text_overrides})
        # The usual initialisation gives nearly uniform outputs, which hide a wrong position or picture.
        for name, parameter in model.named_parameters():
            if name.endswith("A_log"):
                parameter.copy_(torch.linspace(-4, 1, len(parameter)))
            elif parameter.ndim == 1:
                parameter.add_(0.1 * torch.randn_like(parameter))
            else:
                inputs = parameter.shape[-1] if ".experts." in name else parameter[0].numel()
                parameter.normal_(std=1.4 / inputs**0.5)
    model.generation_config.eos_token_id = model.generation_config.pad_token_id = EOS_ID
    model.save_pretrained(folder)
    processor.save_pretrained(folder)
    return folder


@cache
def tiny_multimodal(family: str, seed: int = 0) -> Path:
    """One folder for the whole process, for tests that leave its files alone."""
    folder = Path(tempfile.mkdtemp(prefix=f"tiny-{family}-"))
    atexit.register(shutil.rmtree, folder, ignore_errors=True)
    return save_tiny_multimodal(folder, family, seed=seed)


def write_image(path: Path, *, seed: int = 0, size: tuple[int, int] = (96, 64)) -> Path:
    """Coloured blocks, in the format that the suffix names. `size` is width and height."""
    from PIL import Image

    Image.fromarray(_blocks(np.random.default_rng(seed), size)).save(path)
    return path


def write_video(path: Path, *, seed: int = 0, size: tuple[int, int] = (96, 64), frames: int = 8, fps: int = 4) -> Path:
    import av

    random = np.random.default_rng(seed)
    with av.open(str(path), "w") as container:
        stream = container.add_stream("libvpx" if path.suffix == ".webm" else "mpeg4", rate=fps)
        stream.width, stream.height = size
        for _ in range(frames):
            container.mux(stream.encode(av.VideoFrame.from_ndarray(_blocks(random, size), format="rgb24")))
        container.mux(stream.encode())
    return path


def write_audio(
    path: Path, *, seed: int = 0, seconds: float = 1.3, rate: int = SAMPLE_RATE, channels: int = 1
) -> Path:
    """A WAV file of three gliding tones, the same in every channel and at every rate."""
    pitches = np.random.default_rng(seed).uniform(200, 2000, size=(3, 1))
    time = np.arange(round(seconds * rate)) / rate
    sound = np.sin(2 * np.pi * pitches * time * (1 + time / 8)).mean(0)
    with wave.open(str(path), "wb") as file:
        file.setparams((channels, 2, rate, 0, "NONE", ""))
        file.writeframes(np.repeat((sound * 20_000).astype("<i2"), channels).tobytes())
    return path


def write_media(folder: Path, kind: str, *, seed: int = 0) -> Path:
    write, suffix = {"image": (write_image, "png"), "video": (write_video, "mp4"), "audio": (write_audio, "wav")}[kind]
    return write(folder / f"{kind}-{seed}.{suffix}", seed=seed)


def feature_token_id(family: str, kind: str) -> int:
    """The token that the model replaces with features of this kind."""
    from transformers import AutoConfig

    config = AutoConfig.from_pretrained(tiny_multimodal(family))
    return getattr(getattr(config, "thinker_config", config), f"{kind}_token_id")


def load_processor(folder: Path) -> Any:
    from transformers import AutoProcessor

    return AutoProcessor.from_pretrained(folder)


def load_reference(folder: Path) -> Any:
    """The model as transformers alone runs it, with its simplest attention. Of Qwen3-Omni, the thinker."""
    from transformers import AutoModelForMultimodalLM

    model = AutoModelForMultimodalLM.from_pretrained(folder, attn_implementation="eager").eval()
    return getattr(model, "thinker", model)


def reference_inputs(folder: Path, text: str, files: Sequence[Any], **processor_kwargs: Any) -> Any:
    """One call of the processor on a rendered prompt. `files` are paths, or pairs of a kind and a path, in order."""
    from PIL import Image
    from transformers.video_utils import load_video

    processor = load_processor(folder)
    given: dict[str, Any] = {}
    for file in files:
        path = Path(file[1] if isinstance(file, tuple) else file)
        if path.suffix == ".wav":
            with wave.open(str(path)) as sound:
                assert sound.getparams()[:3] == (1, 2, SAMPLE_RATE)
                samples = np.frombuffer(sound.readframes(sound.getnframes()), "<i2")
            given.setdefault("audio", []).append(samples.astype(np.float32) / 32768)
        elif path.suffix == ".mp4":
            frames, metadata = load_video(str(path), backend="pyav")
            given.setdefault("videos", []).append(frames)
            given.setdefault("video_metadata", []).append(metadata)
            given.update(do_sample_frames=True, fps=processor.video_processor.fps or 1)
        else:
            given.setdefault("images", []).append(Image.open(path).convert("RGB"))
    return processor(text=text, add_special_tokens=False, return_tensors="pt", **{**given, **processor_kwargs})


def reference_log_probs(
    folder: Path, text: str, files: Sequence[Any], response_tokens: Sequence[int], **processor_kwargs: Any
) -> Any:
    """The log-prob of each response token after the rendered prompt `text`, as a tensor.

    The response is read through the cache, as `generate` reads it, so a placeholder in it is an ordinary token.
    """
    import torch

    model = load_reference(folder)
    response = torch.tensor([[int(token) for token in response_tokens]])
    with torch.no_grad():
        prompt = model(**reference_inputs(folder, text, files, **processor_kwargs), use_cache=True)
        rest = model(input_ids=response, cache=prompt.cache)
    logits = torch.cat([prompt.logits[0, -1:], rest.logits[0, :-1]])
    return logits.log_softmax(-1).gather(1, response.T)[:, 0]


def _blocks(random: np.random.Generator, size: tuple[int, int]) -> Any:
    width, height = size
    colours = random.integers(256, size=(height // 8 + 1, width // 8 + 1, 3), dtype=np.uint8)
    return np.ascontiguousarray(colours.repeat(8, 0).repeat(8, 1)[:height, :width])


def _chat_template(family: str) -> str:
    """The published SmolVLM template reads only lists of parts, and so does this one."""
    media = "".join(f"{{% elif part.type == '{kind}' %}}{PLACEHOLDERS[family][kind]}" for kind in KINDS[family])
    content = (
        "{% for part in message.content %}{% if part.type == 'text' %}{{ part.text }}"
        + media
        + "{% endif %}{% endfor %}"
    )
    if family != "smolvlm":
        content = "{% if message.content is string %}{{ message.content }}{% else %}" + content + "{% endif %}"
    return (
        "{% for message in messages %}<|start|>{{ message.role }}\n" + content + "<|end|>\n{% endfor %}"
        "{% if add_generation_prompt %}<|start|>assistant\n{% endif %}"
    )


def _multimodal_tokenizer(family: str, named: dict[str, str], others: Sequence[str] = ()) -> Any:
    from transformers import PreTrainedTokenizerFast

    plain = _tokenizer()
    plain.add_tokens([*named.values(), *others], special_tokens=True)
    return PreTrainedTokenizerFast(
        tokenizer_object=plain.backend_tokenizer,
        chat_template=_chat_template(family),
        model_input_names=["input_ids", "attention_mask"],
        **plain.special_tokens_map,
        **named,
    )


def _qwen_parts(family: str, video_processor: Any) -> dict[str, Any]:
    from transformers import Qwen2VLImageProcessor

    return {
        "tokenizer": _multimodal_tokenizer(family, _QWEN_TOKENS),
        "image_processor": Qwen2VLImageProcessor(size={"shortest_edge": 32**2, "longest_edge": 128**2}, **_PIXELS),
        "video_processor": video_processor(size={"shortest_edge": 32**2, "longest_edge": 256**2}, **_PIXELS),
        "chat_template": _chat_template(family),
    }


def _qwen_config(tokenizer: Any, text: dict[str, Any]) -> dict[str, Any]:
    return {
        "text_config": {"rope_parameters": dict(_MROPE), **text},
        "vision_config": {**_QWEN_VISION, "out_hidden_size": text["hidden_size"]},
        "image_token_id": tokenizer.image_token_id,
        "video_token_id": tokenizer.video_token_id,
        "vision_start_token_id": tokenizer.vision_bos_token_id,
        "vision_end_token_id": tokenizer.vision_eos_token_id,
    }


def _qwen3_vl(text: dict[str, Any]) -> tuple[Any, Any]:
    from transformers import Qwen3VLConfig, Qwen3VLForConditionalGeneration, Qwen3VLProcessor, Qwen3VLVideoProcessor

    processor = Qwen3VLProcessor(**_qwen_parts("qwen3_vl", Qwen3VLVideoProcessor))
    return Qwen3VLForConditionalGeneration(Qwen3VLConfig(**_qwen_config(processor.tokenizer, text))), processor


def _qwen3_omni(text: dict[str, Any]) -> tuple[Any, Any]:
    from transformers import (
        Qwen2VLVideoProcessor,
        Qwen3OmniMoeConfig,
        Qwen3OmniMoeForConditionalGeneration,
        Qwen3OmniMoeProcessor,
        WhisperFeatureExtractor,
    )

    parts = _qwen_parts("qwen3_omni_moe", Qwen2VLVideoProcessor)
    processor = Qwen3OmniMoeProcessor(feature_extractor=WhisperFeatureExtractor(feature_size=32), **parts)
    tokenizer = processor.tokenizer
    thinker = {
        **_qwen_config(tokenizer, {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 16, **text}),
        "audio_config": {
            "num_mel_bins": 32,
            "encoder_layers": 2,
            "encoder_attention_heads": 2,
            "encoder_ffn_dim": 64,
            "d_model": 32,
            "downsample_hidden_size": 8,
            "output_dim": text["hidden_size"],
        },
        "audio_token_id": tokenizer.audio_token_id,
        "audio_start_token_id": tokenizer.audio_bos_token_id,
        "audio_end_token_id": tokenizer.audio_eos_token_id,
        "position_id_per_seconds": 13,
    }
    config = Qwen3OmniMoeConfig(
        thinker_config=thinker, enable_audio_output=False, im_start_token_id=BOS_ID, im_end_token_id=EOS_ID
    )
    return Qwen3OmniMoeForConditionalGeneration(config), processor


def _smolvlm(text: dict[str, Any]) -> tuple[Any, Any]:
    from transformers import (
        Idefics3Config,
        Idefics3ForConditionalGeneration,
        Idefics3ImageProcessor,
        Idefics3Processor,
    )

    tiles = [f"<row_{row}_col_{column}>" for row in (1, 2) for column in (1, 2)]
    others = ["<image>", "<fake_token_around_image>", "<global-img>", "<end_of_utterance>", *tiles]
    processor = Idefics3Processor(
        image_processor=Idefics3ImageProcessor(size={"longest_edge": 64}, max_image_size={"longest_edge": 32}),
        tokenizer=_multimodal_tokenizer("smolvlm", {}, others),
        image_seq_len=4,
        chat_template=_chat_template("smolvlm"),
    )
    config = Idefics3Config(
        text_config={"model_type": "llama", **text},
        vision_config=dict(_TOWER),
        scale_factor=2,
        image_token_id=processor.image_token_id,
        pad_token_id=EOS_ID,
    )
    return Idefics3ForConditionalGeneration(config), processor


def _qwen3_5(text: dict[str, Any]) -> tuple[Any, Any]:
    from transformers import Qwen3_5Config, Qwen3_5ForConditionalGeneration, Qwen3VLProcessor, Qwen3VLVideoProcessor

    processor = Qwen3VLProcessor(**_qwen_parts("qwen3_5", Qwen3VLVideoProcessor))
    hybrid = {
        "layer_types": ["linear_attention", "full_attention"],
        "linear_key_head_dim": 8,
        "linear_value_head_dim": 8,
        "linear_num_key_heads": 2,
        "linear_num_value_heads": 4,
        "rope_parameters": {**_MROPE, "mrope_section": [2, 1, 1], "partial_rotary_factor": 0.5},
    }
    config = _qwen_config(processor.tokenizer, hybrid | text)
    del config["vision_config"]["deepstack_visual_indexes"]
    return Qwen3_5ForConditionalGeneration(Qwen3_5Config(**config)), processor


def _gemma3(text: dict[str, Any]) -> tuple[Any, Any]:
    """The window is shorter than an image."""
    from transformers import Gemma3Config, Gemma3ForConditionalGeneration, Gemma3ImageProcessor, Gemma3Processor

    named = {"boi_token": "<start_of_image>", "eoi_token": "<end_of_image>", "image_token": "<image_soft_token>"}
    tokenizer = _multimodal_tokenizer("gemma3", named)
    images = Gemma3ImageProcessor(size={"height": 32, "width": 32})
    processor = Gemma3Processor(images, tokenizer, _chat_template("gemma3"), image_seq_length=16)
    config = Gemma3Config(
        text_config={"layer_types": ["sliding_attention", "full_attention"], "sliding_window": 10, **text},
        vision_config={**_TOWER, "patch_size": 4, "vision_use_head": False},
        mm_tokens_per_image=16,
        boi_token_index=tokenizer.boi_token_id,
        eoi_token_index=tokenizer.eoi_token_id,
        image_token_index=tokenizer.image_token_id,
    )
    return Gemma3ForConditionalGeneration(config), processor


def _mistral3(text: dict[str, Any]) -> tuple[Any, Any]:
    from transformers import Mistral3Config, Mistral3ForConditionalGeneration, PixtralImageProcessor, PixtralProcessor

    processor = PixtralProcessor(
        PixtralImageProcessor(size={"longest_edge": 48}, patch_size=8),
        _multimodal_tokenizer("mistral3", {}, ["[IMG]", "[IMG_BREAK]", "[IMG_END]"]),
        patch_size=8,
        spatial_merge_size=2,
        chat_template=_chat_template("mistral3"),
    )
    config = Mistral3Config(
        text_config={"model_type": "mistral", "sliding_window": None, **text},
        vision_config={**_TOWER, "model_type": "pixtral", "image_size": 48, "head_dim": 16},
        image_token_index=processor.image_token_id,
    )
    return Mistral3ForConditionalGeneration(config), processor
