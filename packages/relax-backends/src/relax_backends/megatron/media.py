"""A multimodal model's encoders, replicated on the ranks of the first pipeline stage."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from relax_backends.kernels.tables import to_device
from relax_backends.megatron.families import deepstack_depth
from relax_backends.model.encoders import Encoders, FeatureCache
from relax_backends.model.media_tokens import Placement
from relax_backends.model.spec import ModelSpec


class MediaStage:
    """Each rank encodes the media among its own tokens, once for each micro-batch.

    Context- and data-parallel ranks get partial gradients for the encoders, which Megatron sums like any others.
    Each tensor-parallel rank gets the full gradient.
    """

    def __init__(self, spec: ModelSpec, layers: Sequence[nn.Module], *, recomputes: bool) -> None:
        self.encoders = Encoders(spec)
        parameter: Any
        for parameter in self.encoders.parameters():
            # Cast each parameter, because encoders.to(dtype) would also round the rotary frequencies.
            parameter.data = parameter.data.to(spec.dtype)
            # A GPU's rounding differs from run to run, and would let the copies drift apart.
            parameter.average_gradients_across_tp_domain = True
        self._frozen_features = FeatureCache(self.encoders, spec.feature_cache_bytes)
        self._recomputes = recomputes
        self._depth = deepstack_depth(spec.architecture)
        for level, layer in enumerate(layers[: self._depth]):
            layer.register_forward_hook(partial(_add_deep_features, level))

    def insert(self, embedded: Tensor, placed: Sequence[Placement]) -> tuple[Tensor, Tensor | None]:
        """Put features in `embedded`, [tokens, 1, hidden], and return any DeepStack [tokens, levels, hidden]."""
        device, rows, features = embedded.device, [], []
        for placement in placed:
            levels = self._encode(placement).to(device, non_blocking=True)
            levels = levels.index_select(1, to_device(placement.features, device)).transpose(0, 1)
            # Audio has only the first level.
            features.append(nn.functional.pad(levels, (0, 0, 0, 1 + self._depth - levels.shape[1])))
            rows.append(to_device(placement.rows, device))
        where, stacked = torch.cat(rows), torch.cat(features)
        deep = embedded.new_zeros(len(embedded), self._depth, embedded.shape[2]).index_copy(0, where, stacked[:, 1:])
        return embedded.index_copy(0, where, stacked[:, :1]), deep if self._depth else None

    def _encode(self, placement: Placement) -> Tensor:
        if not next(self.encoders.parameters()).requires_grad:
            return self._frozen_features(placement.item)
        recomputed = self._recomputes and torch.is_grad_enabled()
        encode = partial(checkpoint, self.encoders, use_reentrant=False) if recomputed else self.encoders
        features: Tensor = encode(placement.item)
        return features


def _add_deep_features(level: int, _layer: nn.Module, _inputs: Any, outputs: Any) -> tuple[Tensor, Tensor | None]:
    """The features are passed as `context`, which Megatron carries from layer to layer and through recomputation."""
    hidden, deep = outputs
    if deep is None:
        return hidden, None
    return hidden + deep[:, level, None], deep if level + 1 < deep.shape[1] else None
