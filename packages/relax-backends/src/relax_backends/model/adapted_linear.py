"""peft's LoRA layer, with a faster forward pass."""

from typing import Any

import torch
from peft.tuners.lora import Linear
from torch import Tensor

ADAPTER = "default"


class AdaptedLinear(Linear):
    """Supports one adapter with no dropout. It skips peft's checks and casts, whose overhead is large in decoding."""

    use_initial = False
    """While True, the layer computes what it did before training."""

    def save_initial(self, down: Tensor, up: Tensor) -> None:
        """Keep the initial matrices of an adapter that does not start at zero."""
        self.register_buffer("initial_down", down, persistent=False)
        self.register_buffer("initial_up", up, persistent=False)

    def merged_weight(self) -> Tensor:
        """The one matrix that the layer computes with."""
        weights: list[Any] = [self.base_layer.weight, self.lora_B[ADAPTER].weight, self.lora_A[ADAPTER].weight]
        return torch.addmm(weights[0], weights[1], weights[2], alpha=self.scaling[ADAPTER])

    def forward(self, x: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        output: Tensor = self.base_layer(x)
        down: Any
        up: Any
        if not self.use_initial:
            down, up = self.lora_A[ADAPTER].weight, self.lora_B[ADAPTER].weight
        elif hasattr(self, "initial_down"):
            down, up = self.initial_down, self.initial_up
        else:
            return output
        # MKL is faster with the narrow matrix on the left.
        narrow = (down @ x.flatten(0, -2).T).T
        add = Tensor.addmm if torch.is_grad_enabled() else Tensor.addmm_
        return add(output.flatten(0, -2), narrow, up.T, alpha=self.scaling[ADAPTER]).view_as(output)
