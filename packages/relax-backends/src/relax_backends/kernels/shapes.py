"""What a kernel needs to know of a layer besides its tensors."""

import math
from dataclasses import dataclass, replace


@dataclass(frozen=True, kw_only=True)
class AttentionShape:
    heads: int
    key_heads: int
    size: int
    """Of a query and a key."""
    value_size: int
    scale: float
    window: int = 0
    """How many tokens a query sees, with its own. 0: all."""
    softcap: float = 0
    """Scores become `softcap * tanh(score / softcap)`. 0: they are not capped."""
    has_sinks: bool = False
    """Whether each head has a learned score that takes a share of the softmax and adds no value."""
    latent_size: int = 0
    """In latent attention, the size of the vector that a token's keys and values are made from."""
    rotary_size: int
    """How many channels of a key are rotated. Latent attention caches them after its vector."""

    @property
    def cached(self) -> "AttentionShape":
        """The layer as decoding sees it. A latent one has a single key head, whose first channels are its value."""
        if not self.latent_size:
            return self
        return replace(self, key_heads=1, size=self.latent_size + self.rotary_size, value_size=self.latent_size)

    @property
    def cached_elements(self) -> int:
        """For one token."""
        return self.cached.size if self.latent_size else 2 * self.key_heads * self.size


@dataclass(frozen=True, kw_only=True)
class ConvolutionShape:
    """A causal convolution with a filter for each channel. Its state is its last inputs."""

    channels: int
    width: int
    has_bias: bool
    has_silu: bool

    @property
    def state(self) -> tuple[int, ...]:
        return self.width - 1, self.channels


@dataclass(frozen=True, kw_only=True)
class DeltaRuleShape:
    """The gated delta rule (Yang et al., 2024). Its state is a matrix for each head."""

    heads: int
    key_heads: int
    size: int
    value_size: int

    @property
    def state(self) -> tuple[int, ...]:
        return self.heads, self.size, self.value_size


@dataclass(frozen=True)
class Gating:
    """`gate * sigmoid(slope * gate + cubic * gate**3) * (up + offset)`, which covers SwiGLU and its relatives.

    First `gate` is clamped from above at `limit`, and `up` on both sides.
    """

    slope: float = 1.0
    cubic: float = 0.0
    offset: float = 0.0
    limit: float = math.inf


SILU = Gating()
GELU_TANH = Gating(math.sqrt(8 / math.pi), 0.044715 * math.sqrt(8 / math.pi))


@dataclass(frozen=True, kw_only=True)
class MlpShape:
    inner: int
    gating: Gating | None
    """None for an activation that has no kernel."""


@dataclass(frozen=True, kw_only=True)
class ExpertsShape:
    count: int
    top_k: int
    inner: int
    gating: Gating | None
    is_transposed: bool = False
    """Whether a matrix is stored as [inputs, outputs]."""


RecurrentShape = ConvolutionShape | DeltaRuleShape
Shape = AttentionShape | RecurrentShape | MlpShape | ExpertsShape
