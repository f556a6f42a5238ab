"""A multimodal model's encoders, and an LRU cache of their features."""

from collections import OrderedDict
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from relax_backends.model.spec import ModelSpec
from relax_core import InputError, Media


class Encoders(nn.Module):
    """Shares the encoders of `module`, or builds new ones to be loaded later. Parameters keep Hugging Face names."""

    def __init__(self, spec: ModelSpec, module: nn.Module | None = None) -> None:
        super().__init__()
        assert spec.media_family is not None
        assert spec.media_family.encode is not None
        self._name, self._encode = spec.name, spec.media_family.encode
        whole = module or spec.skeleton
        parts = {name.removeprefix("model."): whole.get_submodule(name) for name in spec.media_family.encoders}
        if module is None:
            parts = {name: type(part)(getattr(part, "config", spec.architecture)) for name, part in parts.items()}
        self.model: Any = nn.ModuleDict(parts)
        self.eval()

    def forward(self, item: Media) -> Tensor:
        """See `Encode`."""
        features = self._encode(self.model, item.kind, {name: self._tensor(item, name) for name in item.inputs})
        if features.shape[1] != len(item.positions):
            raise InputError(
                f"{self._name} makes {features.shape[1]} features of one {item.kind} that has {len(item.positions)} "
                "tokens. Every model that reads a sample must have the policy's processor."
            )
        return features

    def _tensor(self, item: Media, name: str) -> Tensor:
        # Copy, because arrays from the sample bus are read-only.
        tensor, weight = torch.tensor(item.inputs[name]), next(self.parameters())
        return tensor.to(weight.device, weight.dtype if tensor.is_floating_point() else None)


class FeatureCache:
    """Features stay in host memory, so they use no device memory and survive an offload."""

    def __init__(self, encode: Callable[[Media], Tensor], budget_bytes: int) -> None:
        self._encode = encode
        self._budget = budget_bytes
        self._kept: OrderedDict[str, Tensor] = OrderedDict()
        self._bytes = 0

    def __call__(self, item: Media) -> Tensor:
        if (features := self._kept.get(item.digest)) is not None:
            self._kept.move_to_end(item.digest)
            return features
        # The trainer may reuse the features, and autograd refuses tensors that were made in inference mode.
        with torch.inference_mode(False), torch.no_grad():
            features = self._encode(item)
            if features.nbytes <= self._budget:
                self._kept[item.digest] = features.cpu()
                self._bytes += features.nbytes
        while self._bytes > self._budget:
            self._bytes -= self._kept.popitem(last=False)[1].nbytes
        return features

    def clear(self) -> None:
        self._kept.clear()
        self._bytes = 0
