"""Maps adapters between the trained model and peft's file, which may use a wrapper class's names."""

import re
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any
from zipfile import is_zipfile

import torch
import transformers
from safetensors.torch import load_file
from torch import Tensor, nn
from transformers import Conv1D

from relax_backends.library_errors import as_input_error
from relax_backends.model.expert_adapters import MATRICES, expert_weights, is_fused_experts
from relax_backends.model.spec import ModelSpec
from relax_core import InputError

_PREFIX = "base_model.model."
_KEY = re.compile(rf"(?:{re.escape(_PREFIX)})?(.+)\.lora_([AB])\.weight")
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
            raise InputError(
                f"{title} holds {key}, which is not a LoRA matrix of a linear layer or of experts. {_MERGE}"
            )
        stored[match[1]][match[2]] = tensor
    ours, found = {_unwrapped(name): name for name in layers}, {}
    for theirs, pair in stored.items():
        # peft's file does not name the experts' matrix that a pair belongs to, but the shapes tell them apart.
        module = _unwrapped(theirs.removesuffix(".base_layer"))
        if not (names := [ours[key] for key in (module, *((*module, each) for each in MATRICES)) if key in ours]):
            # Training on text leaves a vision tower's adapters at zero, where they change nothing.
            if "B" in pair and not pair["B"].any():
                continue
            raise InputError(
                f"{title} changes {theirs}, which is not a linear layer in the language model of {spec.name}, or its "
                f"fused experts. Embeddings, the head and encoders take no adapters. {_MERGE}"
            )
        rank, shapes = spec.adapter.rank, {key: tuple(matrix.shape) for key, matrix in pair.items()}
        if (name := next((name for name in names if _peft_shapes(name, layers[name], rank) == shapes), None)) is None:
            raise InputError(f"{title} does not fit {theirs} of {spec.name} at rank {rank}. Is that its base model?")
        down, up = pair["A"], pair["B"]
        if is_fused_experts(layers[name]):
            down, up = down.unflatten(0, (-1, rank)), up.unflatten(1, (rank, -1)).permute(2, 0, 1).contiguous()
        found[name] = down, up
    if not found:
        raise InputError(f"{title} adapts no layer of {spec.name}.")
    return found


def peft_tensors(pairs: Mapping[str, Sequence[Tensor]]) -> dict[str, Tensor]:
    """The contents of peft's file, given the down and up matrices of each target."""
    tensors = {}
    for name, (down, up) in pairs.items():
        if down.ndim == 3:
            # peft wraps the experts once for each adapted matrix, and the first one's wrapper is the inner one.
            experts, _, matrix = name.rpartition(".")
            is_inner = matrix == MATRICES[0] and f"{experts}.{MATRICES[1]}" in pairs
            name = f"{experts}.base_layer" if is_inner else experts
            down, up = down.flatten(0, 1), up.permute(1, 2, 0).flatten(1)
        for letter, tensor in (("A", down), ("B", up)):
            tensors[f"{_PREFIX}{name}.lora_{letter}.weight"] = tensor.clone(memory_format=torch.contiguous_format)
    return tensors


def _peft_shapes(name: str, layer: Any, rank: int) -> dict[str, tuple[int, int]]:
    if is_fused_experts(layer):
        count, outputs, inputs = expert_weights(layer, name.rpartition(".")[2]).shape
        return {"A": (count * rank, inputs), "B": (outputs, rank * count)}
    outputs, inputs = layer.weight.shape[::-1] if isinstance(layer, Conv1D) else layer.weight.shape
    return {"A": (rank, inputs), "B": (outputs, rank)}


def published_skeleton(spec: ModelSpec) -> Any:
    """A meta-device model of the class that config.json names, if that wraps the trained class, or else None."""
    config = transformers.AutoConfig.from_pretrained(spec.files.folder, trust_remote_code=False)
    named = getattr(transformers, next(iter(config.architectures or ()), ""), None)
    if named is None or type(spec.skeleton.config) is type(config):
        return None
    with torch.device("meta"):
        return named(config)


def names_within(wrapper: nn.Module, names: Iterable[str]) -> dict[str, str]:
    """Map each of these names of layers or parameters to its name in `wrapper`."""
    theirs = {_unwrapped(name): name for name, _ in (*wrapper.named_modules(), *wrapper.named_parameters())}
    return {name: theirs[_unwrapped(name)] for name in names}


def _unwrapped(name: str) -> tuple[str, ...]:
    return tuple(part for part in name.split(".") if part not in _WRAPPERS)
