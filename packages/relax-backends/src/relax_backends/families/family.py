"""The declarations that put a model on the fast path."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal

from torch import Tensor

from relax_backends.layers.part import Part
from relax_core import MediaKind

Encode = Callable[[Any, MediaKind, Mapping[str, Tensor]], Tensor]
"""The encoders by name, an item's kind and its inputs, to [levels, tokens, hidden].

Level 0 replaces the tokens' embeddings. Any level i after it is added to the output of layer i - 1 (DeepStack, Meng
et al., 2024).
"""


@dataclass(frozen=True)
class Family:
    """A language model with `embed_tokens`, `rotary_emb`, `layers` and a last norm, under an `lm_head`.

    Its layers run as transformers wrote them, with each module that `parts` names replaced by ours. Every other
    module must treat each token alone.
    """

    model_type: str
    parts: Mapping[str, type[Part]]
    """By the full name of the module's class."""
    last_norm: str = "norm"
    layer_inputs: Callable[[Any, Tensor, Tensor], Sequence[Mapping[str, Tensor]]] | None = None
    """From the language model, the tokens and their embeddings, each layer's further keyword arguments."""
    refusal: Callable[[Any], str | None] = lambda config: None
    """Why a model with this config must take the plain path, or None."""


@dataclass(frozen=True)
class Wrapper:
    """A model that has a language model inside it, and encoders for media. Names are those of its submodules."""

    model_type: str
    language_model: str = "model.language_model"
    encoders: tuple[str, ...] = ()
    inputs: Mapping[MediaKind, tuple[str, ...]] = field(default_factory=dict)
    """The kinds of media that it is trained with, each with the processor's outputs that it needs."""
    encode: Encode | None = None
    positions: Literal["tokens", "frames", "seconds"] = "tokens"
    """Rotary positions count tokens, or are M-RoPE, with a video as separate frames or on a time axis in seconds."""
    is_bidirectional: bool = False
    """Whether the tokens of an image all attend to each other."""
    caps_logits: bool = True
    """Whether it applies its language model's `final_logit_softcapping`."""
