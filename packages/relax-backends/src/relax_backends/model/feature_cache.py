"""An LRU cache of the encoders' features."""

from collections import OrderedDict
from collections.abc import Callable

import torch
from torch import Tensor

from relax_core import Media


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
