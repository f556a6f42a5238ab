"""peft's adapter layer, with a shorter forward pass."""

from typing import Any

import torch
from peft.tuners.lora import Linear
from torch import Tensor

ADAPTER = "default"


class AdaptedLinear(Linear):
    """For one adapter with no dropout. It leaves out the checks and casts, which add up over decoding's many calls."""

    is_current = True
    """While False, the layer is as it was before training."""

    def keep_start(self, down: Tensor, up: Tensor) -> None:
        """For an adapter that does not start at zero."""
        self.register_buffer("first_down", down, persistent=False)
        self.register_buffer("first_up", up, persistent=False)

    def forward(self, x: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        output: Tensor = self.base_layer(x)
        down: Any
        up: Any
        if self.is_current:
            down, up = self.lora_A[ADAPTER].weight, self.lora_B[ADAPTER].weight
        elif hasattr(self, "first_down"):
            down, up = self.first_down, self.first_up
        else:
            return output
        # MKL is faster with the narrow matrix on the left.
        narrow = (down @ x.flatten(0, -2).T).T
        add = Tensor.addmm if torch.is_grad_enabled() else Tensor.addmm_
        return add(output.flatten(0, -2), narrow, up.T, alpha=self.scaling[ADAPTER]).view_as(output)
