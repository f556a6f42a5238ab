"""peft's adapter layer, with a shorter forward pass."""

from typing import Any

import torch
from peft.tuners.lora import Linear
from torch import Tensor

ADAPTER = "default"


class AdaptedLinear(Linear):
    """For one adapter with no dropout. It leaves out the checks and casts, which add up over decoding's many calls."""

    is_on = True

    def forward(self, x: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        output: Tensor = self.base_layer(x)
        if not self.is_on:
            return output
        down: Any = self.lora_A[ADAPTER].weight
        up: Any = self.lora_B[ADAPTER].weight
        # MKL is faster with the narrow matrix on the left.
        narrow = (down @ x.flatten(0, -2).T).T
        add = Tensor.addmm if torch.is_grad_enabled() else Tensor.addmm_
        return add(output.flatten(0, -2), narrow, up.T, alpha=self.scaling[ADAPTER]).view_as(output)
