"""Which of a model's layers route tokens to experts, and how their choices are stored."""

from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Self

import numpy as np
import torch

from relax_backends.kernels.shapes import ExpertsShape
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
        layers, shapes = spec.layout.routed, spec.layout.of(ExpertsShape)
        return cls(layers, shapes[0].top_k, max(shape.count for shape in shapes)) if layers and shapes else None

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
