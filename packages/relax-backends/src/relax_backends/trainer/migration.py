"""Opens the checkpoints of release 0.1, which trained other parts of two wrappers.

It trained Qwen3.5's language model without the wrapper around it, and Gemma 4 with encoders that got no gradient.
"""

from collections.abc import Collection, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from relax_backends.model.spec import ModelSpec
from relax_backends.model.stored_weights import stored_weights

Shards = Mapping[str, list[Any]]


@dataclass(frozen=True)
class _Shard:
    """A tensor that is read as a slice of a safetensors file is."""

    tensor: Tensor

    def get_shape(self) -> list[int]:
        return list(self.tensor.shape)

    def __getitem__(self, index: Any) -> Tensor:
        return self.tensor[index].to(torch.float32, memory_format=torch.contiguous_format, copy=True)


@dataclass(frozen=True)
class TextOnlyMigration:
    """The encoders are as a run on text leaves them: their weights unchanged, and their optimizer state zero."""

    spec: ModelSpec
    encoders: Mapping[str, Tensor]

    def weights(self, stored: Shards) -> dict[str, list[Any]]:
        return self._renamed(stored) | {name: [_Shard(weight)] for name, weight in self.encoders.items()}

    def optimizer(self, stored: Shards) -> dict[str, list[Any]]:
        by_kind = {key.rpartition("/")[2]: shards for key, shards in stored.items()}
        return self._renamed(stored) | {
            f"{name}/{kind}": [_Shard(torch.zeros(()).expand(weight.shape))] if shards[0].get_shape() else shards
            for name, weight in self.encoders.items()
            for kind, shards in by_kind.items()
        }

    def _renamed(self, stored: Shards) -> dict[str, list[Any]]:
        if self.spec.media_family is None:
            return {key: shards for key, shards in stored.items() if not self.spec.is_in_an_encoder(key)}
        return {
            self.spec.language_model + key.removeprefix("model") if key.startswith("model.") else key: shards
            for key, shards in stored.items()
        }


def text_only_migration(spec: ModelSpec, names: Collection[str]) -> TextOnlyMigration | None:
    """None if a checkpoint with parameters of these names needs none."""
    if spec.wrapper is None or (spec.media_family and not any(name.startswith("model.layers.") for name in names)):
        return None
    trained = {} if spec.lora or spec.freeze_encoders else stored_weights(spec)
    encoders = {name: weight[...] for name, weight in trained.items() if name.startswith(spec.wrapper.encoders)}
    return TextOnlyMigration(spec, encoders)
