import numpy as np
import pytest
import torch

from relax_backends.kernels.loading import kernels_named
from relax_backends.model.linear import FastLinear, accumulate_in_place


@pytest.mark.parametrize("kernels", ["reference", "cpu"])
@pytest.mark.parametrize("in_place", [False, True])
@pytest.mark.parametrize(("rows", "inputs", "outputs"), [(0, 8, 8), (1, 8, 8), (5, 1, 8), (5, 8, 1), (37, 24, 4100)])
def test_linear_gradients_add_up_over_passes(rows, inputs, outputs, in_place, kernels):
    torch.manual_seed(0)
    layer = FastLinear(inputs, outputs)
    layer.kernels = kernels_named(kernels)
    if in_place:
        for parameter in layer.parameters():
            accumulate_in_place(parameter)
    values, grads = torch.randn(2, rows, inputs), torch.randn(2, rows, outputs)
    for value, grad in zip(values, grads, strict=True):
        layer(value).backward(grad)
    expected = np.einsum("pro,pri->oi", grads.double(), values.double())
    np.testing.assert_allclose(layer.weight.grad, expected, atol=1e-4)
