"""Between the layers that are trained and the names in a peft adapter's file, which follow the model's own class."""

import re
from collections import defaultdict
from collections.abc import Iterable, Mapping
from typing import Any

import torch
import transformers
from safetensors.torch import load_file
from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D

from relax_backends.library_errors import blaming
from relax_backends.model.spec import ModelSpec
from relax_core import InputError

PREFIX = "base_model.model."
_KEY = re.compile(rf"(?:{re.escape(PREFIX)})?(.+)\.lora_([AB])\.weight")
_MERGE = "Merge it with peft's merge_and_unload(), and give the merged model."
# The parts of a layer's name that depend on the class around the language model, and on transformers' version.
_WRAPPERS = {"model", "language_model", "text_model", "thinker", "transformer"}


def given_adapter(spec: ModelSpec, layers: Mapping[str, nn.Module]) -> dict[str, tuple[Tensor, Tensor]]:
    """The two matrices that `spec.adapter` has for each of those `layers` that it adapts."""
    assert spec.adapter is not None
    title, file = f"The adapter {spec.adapter.files.name}", spec.adapter.weight_file()
    with blaming(f"Cannot read {file}"):
        tensors = load_file(file) if file.suffix == ".safetensors" else torch.load(file, "cpu", weights_only=True)
    stored: dict[str, dict[str, Tensor]] = defaultdict(dict)
    for key, tensor in tensors.items():
        if not (match := _KEY.fullmatch(key)):
            raise InputError(f"{title} holds {key}, which is not a LoRA matrix of a linear layer. {_MERGE}")
        stored[match[1]][match[2]] = tensor
    ours, found = {_bare(name): name for name in layers}, {}
    for theirs, pair in stored.items():
        if (name := ours.get(_bare(theirs))) is None:
            # Training on text leaves a vision tower's adapters at zero, where they change nothing.
            if "B" in pair and not pair["B"].any():
                continue
            raise InputError(
                f"{title} changes {theirs}, which is not a linear layer in the language model of {spec.name}. "
                f"Embeddings, the head, encoders and fused experts take no adapters. {_MERGE}"
            )
        weight: Any = layers[name].weight
        outputs, inputs = weight.shape[::-1] if isinstance(layers[name], Conv1D) else weight.shape
        rank = spec.adapter.rank
        if {key: tuple(matrix.shape) for key, matrix in pair.items()} != {"A": (rank, inputs), "B": (outputs, rank)}:
            raise InputError(f"{title} does not fit {theirs} of {spec.name} at rank {rank}. Is that its base model?")
        found[name] = pair["A"], pair["B"]
    if not found:
        raise InputError(f"{title} adapts no layer of {spec.name}.")
    return found


def published_skeleton(spec: ModelSpec) -> Any:
    """The class that the model's config names, with no weights, if that wraps the class that is trained. Else None."""
    config = transformers.AutoConfig.from_pretrained(spec.files.folder, trust_remote_code=False)
    named = getattr(transformers, next(iter(config.architectures or ()), ""), None)
    if named is None or type(spec.skeleton.config) is type(config):
        return None
    with torch.device("meta"):
        return named._from_config(config)


def names_within(whole: nn.Module, names: Iterable[str]) -> dict[str, str]:
    """What `whole` calls each of these layers."""
    theirs = {_bare(name): name for name, layer in whole.named_modules() if isinstance(layer, nn.Linear | Conv1D)}
    return {name: theirs[_bare(name)] for name in names}


def _bare(name: str) -> tuple[str, ...]:
    return tuple(part for part in name.split(".") if part not in _WRAPPERS)
