"""Prompts with real image, video and audio files, for the tiny multimodal models."""

import atexit
import json
import shutil
import tempfile
from functools import cache
from pathlib import Path

import torch
from safetensors.torch import save_file
from transformers import AutoConfig, AutoModelForImageTextToText

from relax_core import Prompt
from relax_rollout.data.config import DataConfig
from relax_rollout.media import MediaEncoder
from tiny_multimodal import (
    KINDS,
    PLACEHOLDERS,
    load_processor,
    reference_log_probs,
    save_tiny_multimodal,
    write_audio,
    write_image,
    write_media,
)

SCRATCH = Path(tempfile.mkdtemp(prefix="media-rows-"))
atexit.register(shutil.rmtree, SCRATCH, ignore_errors=True)


@cache
def model_folder(family, **options):
    return save_tiny_multimodal(Path(tempfile.mkdtemp(dir=SCRATCH)), family, **options)


def with_experts(family, without=(), **text_settings):
    """A copy of the family's folder that holds a random model with four experts, and that model."""
    folder = shutil.copytree(model_folder(family), SCRATCH / f"{family}_moe")
    settings = json.loads((folder / "config.json").read_text())
    for part in (settings, settings["text_config"], settings["vision_config"]):
        del part["model_type"]
    for name in without:
        del settings["text_config"][name]
    settings["text_config"].update(num_experts=4, num_experts_per_tok=2, **text_settings)
    torch.manual_seed(0)
    model = AutoModelForImageTextToText.from_config(AutoConfig.for_model(f"{family}_moe", **settings))
    model.save_pretrained(folder)
    return folder, model


@cache
def qwen3_vl_with_experts():
    """Its files hold each layer's experts in one transposed tensor, as the published ones do."""
    folder, model = with_experts("qwen3_vl", moe_intermediate_size=24, initializer_range=0.2)
    tensors = {name: each.mT if ".experts." in name else each for name, each in model.state_dict().items()}
    save_file({name: each.contiguous() for name, each in tensors.items()}, folder / "model.safetensors")
    return folder


class Row:
    """`items` are pairs of a kind and a file."""

    def __init__(self, family, items, **processor_kwargs):
        self._items = items
        self._text = "See " + "".join(f"{PLACEHOLDERS[family][kind]} and " for kind, _ in items) + "say:"
        encoder = MediaEncoder(_processor(family), DataConfig(processor_kwargs=processor_kwargs))
        tokens, media = encoder.encode(self._text, items)
        self.prompt = Prompt(tokens=tokens, media=media)

    def expected(self, folder, response):
        """The response's log-probs in plain transformers."""
        return reference_log_probs(folder, self._text, self._items, response).numpy()


@cache
def rows(family):
    """Text alone, two that differ only in their image, and last one with every kind and unlike images."""
    first, second = ([("image", write_media(SCRATCH, "image", seed=seed))] for seed in (0, 1))
    everything = [(kind, write_media(SCRATCH, kind, seed=2)) for kind in reversed(KINDS[family])]
    everything += [("image", write_image(SCRATCH / "tall.png", size=(32, 96))), *first]
    # In a row of its own, as one call of the processor pads the shorter of two audio clips, changing its end.
    longer = [[("audio", write_audio(SCRATCH / "long.wav", seconds=2.1))]] if "audio" in KINDS[family] else []
    return [Row(family, items) for items in ([], first, second, *longer, everything)]


@cache
def _processor(family):
    return load_processor(model_folder(family))
