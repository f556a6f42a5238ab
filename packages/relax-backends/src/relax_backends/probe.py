"""Verifies a weight sync: the trainer sends its log-probs of a fixed sequence, and the engine must reproduce them."""

import math
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, Self, TypeVar

import numpy as np
import torch
from torch import Tensor

from relax_backends.model.spec import ModelSpec
from relax_core import LogProbModel, Media, NamedTensors, Prompt, RunError, Sample

Weight = TypeVar("Weight")

PROBE_NAME = "relax.probe"
# Natural text, because rounding errors change the log-probs of random tokens much more.
_TEXT = (
    "The river runs past the old mill and under a stone bridge. In spring the water rises, and the children of the "
    "village count the days until they can swim in it again. Three times four is 12, and half of that is 6."
)
_LENGTH = 48


@dataclass(frozen=True)
class Probe:
    """`log_probs` are those of the tokens after the first, given the `probe_media` as a prefix."""

    tokens: list[int]
    log_probs: list[float]

    @classmethod
    def measure(cls, model: LogProbModel, spec: ModelSpec) -> Self:
        tokens = spec.tokenizer.encode(_TEXT)[: min(_LENGTH, spec.context_length // 2)]
        prefix, media = probe_media(spec)
        sample = Sample.from_prompt(Prompt(tokens=prefix + tokens, media=media))
        sample.loss_mask[len(prefix) + 1 :] = True
        return cls(tokens, model.log_probs([sample], 1.0)[0][sample.loss_mask].tolist())

    @classmethod
    def from_tensor(cls, tensor: Tensor) -> Self:
        tokens, log_probs = tensor.tolist()
        return cls([int(token) for token in tokens], log_probs[1:])

    def to_tensor(self) -> Tensor:
        """[2, tokens]. float32 holds every token id exactly."""
        return torch.tensor([self.tokens, [0.0, *self.log_probs]], dtype=torch.float32)

    def confirm(self, found: Sequence[float], spec: ModelSpec, subject: str) -> None:
        """Raise unless `found`, the log-probs from `subject`, match these within rounding error."""
        gaps = np.abs(np.subtract(found, self.log_probs))
        exact = spec.dtype is torch.float32
        is_moe = bool(spec.routing or getattr(spec.text_config, "num_experts_per_tok", None))
        # Rounding can route a few tokens to other experts, but only wrong weights change most of the log-probs.
        kind, gap = ("largest", gaps.max()) if exact and not is_moe else ("median", np.median(gaps))
        tolerance = 1e-3 if exact else 0.3 if is_moe else 0.2
        if not gap <= tolerance:
            raise RunError(
                f"{subject} does not compute what the trainer does: the {kind} gap between their log-probs of "
                f"{len(gaps)} tokens is {gap:.3g}, and {tolerance:g} is allowed. "
                "Some weights did not arrive, or it runs another model."
            )


def with_probe(
    tensors: Iterable[tuple[str, Weight]], model: LogProbModel, spec: ModelSpec
) -> Iterator[tuple[str, Weight | Tensor]]:
    """The weights, and then a probe. Every rank of `model` must read this to the end."""
    yield from tensors
    yield PROBE_NAME, Probe.measure(model, spec).to_tensor()


def probe_media(spec: ModelSpec) -> tuple[list[int], tuple[Media, ...]]:
    """A synthetic image and audio clip with their tokens, so that the probe covers the encoders too."""
    if not spec.media_family or spec.media_refusal("image") or not (image := _probe_image(spec)):
        return [], ()
    config = spec.architecture
    tokens = [config.image_token_id] * 6
    media = [Media(kind="image", digest="probe image", positions=np.arange(6), inputs=image, file=b"")]
    if "audio" in spec.media_family.inputs:
        # The encoder turns 8 frames into one token.
        audio = {
            "input_features": _pattern(1, config.audio_config.num_mel_bins, 32),
            "feature_attention_mask": np.ones((1, 32), dtype=np.int64),
        }
        tokens += [config.audio_token_id] * 4
        media.append(Media(kind="audio", digest="probe audio", positions=np.arange(6, 10), inputs=audio, file=b""))
    return tokens, tuple(media)


def _probe_image(spec: ModelSpec) -> dict[str, Any]:
    """The inputs of an image of 2 by 3 tokens, for the models that SGLang serves with media."""
    assert spec.media_family is not None
    config, vision = spec.architecture, spec.architecture.vision_config
    if config.model_type == "mistral3":
        size = np.array([2, 3]) * vision.patch_size * config.spatial_merge_size
        return {"pixel_values": _pattern(1, vision.num_channels, *size), "image_sizes": size[None]}
    if spec.media_family.positions == "tokens":
        return {}
    merged, patch = vision.spatial_merge_size, vision.in_channels * vision.temporal_patch_size * vision.patch_size**2
    return {"pixel_values": _pattern(6 * merged**2, patch), "image_grid_thw": np.array([[1, 2 * merged, 3 * merged]])}


def _pattern(*shape: int) -> Any:
    return np.sin(np.arange(math.prod(shape)) ** 1.1, dtype=np.float32).reshape(shape)


def without_probe(tensors: NamedTensors) -> NamedTensors:
    """The weights alone, for a receiver that makes no use of the probe."""
    return ((name, tensor) for name, tensor in tensors if name != PROBE_NAME)
