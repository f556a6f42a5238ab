"""A part is one of a Hugging Face model's modules with our `forward`. It keeps its weights and their names."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from relax_backends.kernels.reference import Kernels
from relax_backends.kernels.shapes import Shape


class Saved(NamedTuple):
    """What one token leaves for the backward pass: values in the model's dtype, and in float32."""

    values: int = 0
    floats: int = 0


class Part(nn.Module):
    """It becomes a base class of the module's own, whose attributes it reads, and whose `forward` is `super()`'s."""

    kernels: Kernels
    index: int
    """Its place among the model's attention layers with a cache, its recurrent layers, or its routers."""

    def prepare(self, config: Any, earlier: Sequence["Part"]) -> Sequence[Shape]:
        """Called once, with the language model's config and the parts before it. Returns what its kernels handle."""
        return ()

    def saved(self, has_adapters: bool) -> Saved:
        """With its input, and the parts inside it."""
        return Saved()


def apply(function: type[torch.autograd.Function], *arguments: Any) -> Tensor:
    call: Callable[..., Tensor] = function.apply
    return call(*arguments)
