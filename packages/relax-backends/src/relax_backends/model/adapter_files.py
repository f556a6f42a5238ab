"""Maps layer names between the trained model and a peft adapter's file, which may use a wrapper class's names."""

import re
from collections import defaultdict
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any
from zipfile import is_zipfile

import torch
import transformers
from safetensors.torch import load_file
from torch import Tensor, nn
from transformers import Conv1D

from relax_backends.library_errors import as_input_error
from relax_backends.model.spec import ModelSpec
from relax_core import InputError

PREFIX = "base_model.model."
_KEY = re.compile(rf"(?:{re.escape(PREFIX)})?(.+)\.lora_([AB])\.weight")
_MERGE = "Merge it with peft's merge_and_unload(), and give the merged model."
# The parts of a layer's name that depend on the class around the language model, and on transformers' version.
_WRAPPERS = {"model", "language_model", "text_model", "thinker", "transformer"}


def read_tensors(file: Path) -> dict[str, Tensor]:
    """A safetensors or torch file, memory-mapped so that a tensor is read only when it is used."""
    with as_input_error(f"Cannot read {file}"):
        if file.suffix == ".safetensors":
            return load_file(file)
        return dict(torch.load(file, "cpu", weights_only=True, mmap=is_zipfile(file)))


def given_adapter(spec: ModelSpec, layers: Mapping[str, nn.Module]) -> dict[str, tuple[Tensor, Tensor]]:
    """Load and validate `spec.adapter`. Returns the A and B matrices of each of the `layers` that it adapts."""
    assert spec.adapter is not None
    title, file = f"The adapter {spec.adapter.files.name}", spec.adapter.weight_file()
    stored: dict[str, dict[str, Tensor]] = defaultdict(dict)
    for key, tensor in read_tensors(file).items():
        if not (match := _KEY.fullmatch(key)):
            raise InputError(f"{title} holds {key}, which is not a LoRA matrix of a linear layer. {_MERGE}")
        stored[match[1]][match[2]] = tensor
    ours, found = {_unwrapped(name): name for name in layers}, {}
    for theirs, pair in stored.items():
        if (name := ours.get(_unwrapped(theirs))) is None:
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
    """A meta-device model of the class that config.json names, if that wraps the trained class, or else None."""
    config = transformers.AutoConfig.from_pretrained(spec.files.folder, trust_remote_code=False)
    named = getattr(transformers, next(iter(config.architectures or ()), ""), None)
    if named is None or type(spec.skeleton.config) is type(config):
        return None
    with torch.device("meta"):
        return named(config)


def names_within(wrapper: nn.Module, names: Iterable[str]) -> dict[str, str]:
    """Map each of these layer names to its name in `wrapper`."""
    theirs = {
        _unwrapped(name): name for name, layer in wrapper.named_modules() if isinstance(layer, nn.Linear | Conv1D)
    }
    return {name: theirs[_unwrapped(name)] for name in names}


def _unwrapped(name: str) -> tuple[str, ...]:
    return tuple(part for part in name.split(".") if part not in _WRAPPERS)
