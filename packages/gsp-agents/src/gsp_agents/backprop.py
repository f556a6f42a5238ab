"""An MLP's forward and backward passes by hand. At these sizes, autograd's overhead costs as much as the matmuls."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn

_relu_backward = torch.ops.aten.threshold_backward.default


class Backprop:
    """For linear layers with ReLUs between them. The output is before any tanh.

    Tensors are [features, batch], for which CPU matmuls are a quarter faster than for [batch, features].
    It shares the network's weights, which must be on their device already.
    """

    def __init__(self, network: nn.Module) -> None:
        parameters = [parameter.detach() for parameter in network.parameters()]
        self._transposed = [weight.T for weight in parameters[::2]]
        *self._hidden, self._last = zip((bias[:, None] for bias in parameters[1::2]), parameters[::2], strict=True)

    def forward(self, inputs: Tensor) -> list[Tensor]:
        """The activations: each layer's input, followed by the network's output."""
        activations = [inputs]
        for bias, weight in self._hidden:
            activations.append(torch.addmm(bias, weight, activations[-1]).relu_())
        return [*activations, torch.addmm(*self._last, activations[-1])]

    def write_gradients(self, activations: Sequence[Tensor], grad: Tensor, into: Sequence[Tensor]) -> None:
        """Backpropagates the output's gradient. `into` has a tensor for each of the network's parameters."""
        for depth in reversed(range(len(self._transposed))):
            torch.mm(grad, activations[depth].t(), out=into[2 * depth])
            torch.sum(grad, 1, out=into[2 * depth + 1])
            if depth:
                grad = _relu_backward(self._transposed[depth].mm(grad), activations[depth], 0)

    def input_gradient(self, activations: Sequence[Tensor], grad: Tensor, first: int) -> Tensor:
        """Backpropagates the output's gradient to the input features from index `first` on."""
        for depth in reversed(range(1, len(self._transposed))):
            grad = _relu_backward(self._transposed[depth].mm(grad), activations[depth], 0)
        return self._transposed[0][first:].mm(grad)
