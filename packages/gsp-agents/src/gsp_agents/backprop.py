"""An MLP's two passes written out. At these sizes, autograd's bookkeeping costs as much as the products."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn

_through_relu = torch.ops.aten.threshold_backward.default


class Backprop:
    """For linear layers with ReLUs between them. The output is before any tanh.

    Values are [features, batch], for which a CPU's products are a quarter faster than for [batch, features].
    It shares the network's weights, which must be on their device already.
    """

    def __init__(self, network: nn.Module) -> None:
        parameters = [parameter.detach() for parameter in network.parameters()]
        self._transposed = [weight.T for weight in parameters[::2]]
        *self._hidden, self._last = zip((bias[:, None] for bias in parameters[1::2]), parameters[::2], strict=True)

    def forward(self, inputs: Tensor) -> list[Tensor]:
        """Each layer's input, and last the network's output."""
        trace = [inputs]
        for bias, weight in self._hidden:
            trace.append(torch.addmm(bias, weight, trace[-1]).relu_())
        return [*trace, torch.addmm(*self._last, trace[-1])]

    def write_gradients(self, trace: Sequence[Tensor], gradient: Tensor, into: Sequence[Tensor]) -> None:
        """From the gradient at the output, in the order of the network's parameters."""
        for depth in reversed(range(len(self._transposed))):
            torch.mm(gradient, trace[depth].t(), out=into[2 * depth])
            torch.sum(gradient, 1, out=into[2 * depth + 1])
            if depth:
                gradient = _through_relu(self._transposed[depth].mm(gradient), trace[depth], 0)

    def input_gradient(self, trace: Sequence[Tensor], gradient: Tensor, first: int) -> Tensor:
        """Of the inputs from `first` on."""
        for depth in reversed(range(1, len(self._transposed))):
            gradient = _through_relu(self._transposed[depth].mm(gradient), trace[depth], 0)
        return self._transposed[0][first:].mm(gradient)
