"""An MLP's two passes written out. At these sizes, autograd's bookkeeping costs as much as the products."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn

_through_relu = torch.ops.aten.threshold_backward.default


class Backprop:
    """For linear layers with ReLUs between them. The output is before any tanh.

    It shares the network's weights, which must be on their device already.
    """

    def __init__(self, network: nn.Module) -> None:
        parameters = [parameter.detach() for parameter in network.parameters()]
        self._weights = parameters[::2]
        *self._hidden, self._last = zip(parameters[1::2], (weight.T for weight in self._weights), strict=True)

    def forward(self, inputs: Tensor) -> list[Tensor]:
        """Each layer's input, and last the network's output."""
        trace = [inputs]
        for bias, transposed in self._hidden:
            trace.append(torch.addmm(bias, trace[-1], transposed).relu_())
        bias, transposed = self._last
        return [*trace, torch.addmm(bias, trace[-1], transposed)]

    def weight_gradients(self, trace: Sequence[Tensor], gradient: Tensor) -> list[Tensor]:
        """From the gradient at the output, in the order of the network's parameters."""
        found: list[Tensor] = []
        for depth in reversed(range(len(self._weights))):
            found[:0] = gradient.t().mm(trace[depth]), gradient.sum(0)
            if depth:
                gradient = _through_relu(gradient.mm(self._weights[depth]), trace[depth], 0)
        return found

    def input_gradient(self, trace: Sequence[Tensor], gradient: Tensor) -> Tensor:
        for depth in reversed(range(1, len(self._weights))):
            gradient = _through_relu(gradient.mm(self._weights[depth]), trace[depth], 0)
        return gradient.mm(self._weights[0])
