"""Which of a model's layers route tokens to experts, and how their choices are stored."""

from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Self

import numpy as np
import torch

from relax_core import Experts

if TYPE_CHECKING:
    from relax_backends.model.spec import ModelSpec


@dataclass(frozen=True)
class Routing:
    """In each of the decoder's `layers`, a token goes to `top_k` of so many `experts`."""

    layers: tuple[int, ...]
    top_k: int
    experts: int

    @classmethod
    def of(cls, spec: "ModelSpec") -> Self | None:
        """None for a dense model, and for any on the plain path."""
        if spec.plain_path_reason:
            return None
        decoder, config = spec.skeleton.get_submodule(spec.language_model).layers, spec.text_config
        layers = tuple(index for index, layer in enumerate(decoder) if hasattr(layer.mlp, "experts"))
        return cls(layers, config.num_experts_per_tok, config.num_experts) if layers else None

    @property
    def dtype(self) -> torch.dtype:
        return torch.int8 if self.experts <= 128 else torch.int16

    @property
    def bytes_per_token(self) -> int:
        return len(self.layers) * self.top_k * self.dtype.itemsize

    def unknown(self, tokens: int) -> Experts:
        """[tokens, layers, top k], all -1."""
        return np.full((tokens, len(self.layers), self.top_k), -1, dtype=f"i{self.dtype.itemsize}")

    def are_choices(self, experts: Any) -> bool:
        """Whether each row along the last axis is of distinct experts that the model has."""
        ordered = np.sort(experts)
        in_range = (ordered[..., 0] >= 0).all() and (ordered[..., -1] < self.experts).all()
        return bool(in_range and np.diff(ordered).all())
