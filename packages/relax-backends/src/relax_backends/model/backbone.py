"""Runs a Hugging Face model's decoder layers, with our parts in them."""

from collections.abc import Iterable
from typing import Any

import numpy as np
import torch
from torch import Tensor

from relax_backends.kernels.reference import Kernels
from relax_backends.kernels.tables import to_device
from relax_backends.layers.forward_pass import ForwardPass
from relax_backends.layers.rotary import angles_by_layer
from relax_backends.model.encoders import Encoders, FeatureCache
from relax_backends.model.media_tokens import placements
from relax_backends.model.spec import ModelSpec
from relax_core import Floats, Integers, Media


def cap_logits(logits: Tensor, cap: float) -> Tensor:
    """In place."""
    return logits.div_(cap).tanh_().mul_(cap) if cap else logits


class Backbone:
    """The embeddings, encoders and decoder layers: everything before the LM head."""

    def __init__(self, spec: ModelSpec, module: Any, kernels: Kernels) -> None:
        self._module, self._kernels = module, kernels
        self._spec = spec
        self.version = 0
        """How often the weights have changed."""
        # Adapters go on the language model alone.
        self._frozen = spec.freeze_encoders or spec.lora is not None
        self.encoders = Encoders(spec, module) if spec.media_family else None
        self._features = self.encoders and FeatureCache(self.encoders, spec.feature_cache_bytes)
        for name, parameter in module.named_parameters() if self._frozen else ():
            if spec.is_in_an_encoder(name):
                parameter.requires_grad_(False)

    def hidden_states(
        self, keys: Integers, positions: Integers | Floats, forward_pass: ForwardPass, media: Iterable[Media] = ()
    ) -> Tensor:
        """The fast path: `token_keys` in any arrangement that the pass understands, to [rows, hidden].

        `positions` are [tokens], or [axes, tokens]. The rows are the tokens, and then the kernels' padding.
        """
        device = self._spec.device
        levels = self._media_levels(keys, media, device)
        padding = (0, self._kernels.padded(len(keys)) - len(keys))
        tokens, positions = np.pad(keys.clip(min=0), padding), np.pad(np.atleast_2d(positions), ((0, 0), padding))
        return self.run(to_device(tokens, device), to_device(positions, device), forward_pass, levels)

    def run(
        self,
        tokens: Tensor,
        positions: Tensor,
        forward_pass: ForwardPass,
        levels: list[tuple[Tensor, Tensor]] | None = None,
    ) -> Tensor:
        """`hidden_states` for inputs that are already on the device."""
        body, family = self._module.get_submodule(self._spec.language_model), self._spec.family
        hidden = body.embed_tokens(tokens)[None]
        if levels:
            hidden = hidden.index_copy(1, *levels.pop(0))
        position_ids = positions.view(1, -1) if positions.numel() == len(tokens) else positions[:, None]
        further = family.layer_inputs(body, tokens, hidden) if family.layer_inputs else [{}] * len(body.layers)
        for layer, angles, own in zip(body.layers, angles_by_layer(body, hidden, position_ids), further, strict=True):
            hidden = layer(hidden, forward_pass, position_embeddings=angles, position_ids=position_ids, **own)
            if levels:
                hidden = hidden.index_add(1, *levels.pop(0))
        normed: Tensor = getattr(body, family.last_norm)(hidden.squeeze(0))
        return normed

    def logits(self, hidden: Tensor) -> Tensor:
        """For the engine."""
        return cap_logits(self._module.lm_head(hidden), self._spec.logit_cap)

    def weights_changed(self) -> None:
        """Drop the media features that were computed with the earlier weights."""
        self.version += 1
        if self._features and not self._frozen:
            self._features.clear()

    def _media_levels(
        self, keys: Integers, media: Iterable[Media], device: torch.device
    ) -> list[tuple[Tensor, Tensor]]:
        """For each level of the encoders' features, the rows that receive them and their values, [1, rows, hidden]."""
        encode = self.encoders if torch.is_grad_enabled() and not self._frozen else self._features
        levels: dict[int, list[tuple[Tensor, Tensor]]] = {}
        for placed in placements(keys, media):
            assert encode is not None
            rows = to_device(placed.rows, device)
            features = encode(placed.item).to(device, non_blocking=True)
            for level, chosen in enumerate(features.index_select(1, to_device(placed.features, device))):
                levels.setdefault(level, []).append((rows, chosen))
        return [
            (torch.cat([rows for rows, _ in parts]), torch.cat([chosen for _, chosen in parts])[None])
            for parts in levels.values()
        ]
