"""The tensors in a model's files, under the files' own names. None is read until it is used."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from safetensors import safe_open
from torch import Tensor

from relax_backends.library_errors import as_input_error
from relax_backends.model.adapter_files import read_tensors
from relax_backends.model.quantisation import QuantisedWeight, with_scales
from relax_backends.model.spec import ModelSpec

StoredWeight = Tensor | QuantisedWeight
"""`weight[...]` gives the values of either."""


@dataclass(frozen=True)
class UnmappedWeight:
    """Its file is mapped only while the result of indexing it lives, so what was read does not stay resident."""

    file: Path
    key: str
    shape: torch.Size

    def __getitem__(self, index: Any) -> Tensor:
        stored: Any = safe_open(self.file, "pt")
        values: Tensor = stored.get_tensor(self.key)[index]
        return values


def unmapped_weights(spec: ModelSpec) -> dict[str, StoredWeight | UnmappedWeight]:
    """`stored_weights`, for a process that reads a small part of many of them."""
    files = spec.files.fetch_weights()
    if spec.quantisation or any(file.suffix != ".safetensors" for file in files):
        return {**stored_weights(spec)}
    weights: dict[str, StoredWeight | UnmappedWeight] = {}
    for file in files:
        with as_input_error(f"Cannot read {file}"):
            header: Any = safe_open(file, "pt")
        for key in header.keys():  # noqa: SIM118
            weights[key] = UnmappedWeight(file, key, torch.Size(header.get_slice(key).get_shape()))
    return weights


def stored_shards(spec: ModelSpec) -> list[dict[str, StoredWeight]]:
    """The weights in each file. A file that holds only scales is left out."""
    shards = [read_tensors(file) for file in spec.files.fetch_weights()]
    if spec.quantisation is None:
        return [{**shard} for shard in shards]
    everything = {key: tensor for shard in shards for key, tensor in shard.items()}
    with as_input_error(f"Cannot dequantise {spec.name}"):
        return [weights for shard in shards if (weights := with_scales(shard, everything, spec.quantisation))]


def stored_weights(spec: ModelSpec) -> dict[str, StoredWeight]:
    return {key: weight for shard in stored_shards(spec) for key, weight in shard.items()}


def quantised_weights(spec: ModelSpec) -> dict[str, QuantisedWeight]:
    """Empty for an unquantised model, whose files this does not download."""
    weights = stored_weights(spec) if spec.quantisation else {}
    return {key: weight for key, weight in weights.items() if isinstance(weight, QuantisedWeight)}
