"""The tensors in a model's files, under the files' own names. None is read until it is used."""

from torch import Tensor

from relax_backends.library_errors import as_input_error
from relax_backends.model.adapter_files import read_tensors
from relax_backends.model.quantisation import QuantisedWeight, with_scales
from relax_backends.model.spec import ModelSpec

StoredWeight = Tensor | QuantisedWeight
"""`weight[...]` gives the values of either."""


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
