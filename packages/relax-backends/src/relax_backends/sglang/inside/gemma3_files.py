"""Lets SGLang load a Gemma 3 wrapper that transformers 5 saved, as every export is."""

import re
from collections.abc import Iterable
from importlib import import_module
from typing import Any

from torch import Tensor

# The published files have this level in the tower's names, and transformers 5 leaves it out.
_TOWER = re.compile(r"^vision_tower\.(?!vision_model\.)")


def install() -> None:
    wrapper: Any = import_module("sglang.srt.models.gemma3_mm").Gemma3ForConditionalGeneration
    original = wrapper.load_weights

    def load_weights(self: Any, weights: Iterable[tuple[str, Tensor]]) -> Any:
        return original(self, ((_TOWER.sub("vision_tower.vision_model.", name), each) for name, each in weights))

    wrapper.load_weights = load_weights
