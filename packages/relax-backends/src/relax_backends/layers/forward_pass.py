"""What ties a forward pass's tokens to each other and to earlier ones. Everything else treats each token alone."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from contextvars import ContextVar
from typing import Any, Protocol

from torch import Tensor, nn

from relax_backends.kernels.shapes import AttentionShape, ConvolutionShape
from relax_backends.kernels.tables import KeysAndValues


class AttentionLayer(Protocol):
    index: int
    shape: AttentionShape


class LatentLayer(AttentionLayer, Protocol):
    def expand(self, latent: Tensor) -> KeysAndValues:
        """Every head's keys and values."""

    def projections(self) -> tuple[Tensor, Tensor]:
        """The matrices in `expand`, for keys and for values, each [heads, size, latent size]."""


class ForwardPass(ABC):
    """There is one for training, one for prefill and one for decoding. Tensors are [rows, ...]."""

    @abstractmethod
    def attend(self, layer: AttentionLayer, query: Tensor, own: KeysAndValues | None, sinks: Tensor | None) -> Tensor:
        """A layer with no keys of its `own` reads those of the earlier layer with its index."""

    @abstractmethod
    def attend_latent(self, layer: LatentLayer, query: Tensor, latent: Tensor) -> Tensor:
        """`latent` is [rows, 1, cached size]."""

    @abstractmethod
    def convolve(
        self, index: int, shape: ConvolutionShape, inputs: Tensor, weight: Tensor, bias: Tensor | None
    ) -> Tensor: ...

    @abstractmethod
    def delta_rule(self, index: int, inputs: Sequence[Tensor]) -> Tensor:
        """`inputs` are as for `Kernels.delta_rule_step`."""

    def route(self, layer: int, chosen: Tensor) -> Tensor:
        """The [rows, top k] experts to use, given those that the model's router number `layer` chose."""
        return chosen


_current: ContextVar[ForwardPass] = ContextVar("forward_pass")
current_pass = _current.get


class DecoderLayer(nn.Module):
    """Tells the parts in a layer which pass they are in, also when gradient checkpointing runs the layer again."""

    def forward(self, hidden: Tensor, forward_pass: ForwardPass, **inputs: Any) -> Tensor:
        token = _current.set(forward_pass)
        try:
            output: Tensor = super().forward(hidden, **inputs)
        finally:
            _current.reset(token)
        return output
