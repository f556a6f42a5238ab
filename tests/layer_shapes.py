"""Each kind of layer, at widths that are small and no powers of two."""

import torch

from relax_backends.kernels.cases import Shapes
from relax_backends.kernels.shapes import (
    GELU_TANH,
    SILU,
    AttentionShape,
    ConvolutionShape,
    DeltaRuleShape,
    ExpertsShape,
    Gating,
    MlpShape,
)


def attention_shape(heads, key_heads, size, **options):
    usual = {"value_size": size, "rotary_size": size, "scale": size**-0.5}
    return AttentionShape(heads=heads, key_heads=key_heads, size=size, **usual | options)


LAYERS = (
    attention_shape(6, 2, 24),
    attention_shape(2, 1, 24, rotary_size=6, scale=0.7, window=40, softcap=1.5, has_sinks=True),
    attention_shape(2, 2, 24, value_size=12, rotary_size=6, latent_size=40),
    ConvolutionShape(channels=300, width=4, has_bias=False, has_silu=True),
    ConvolutionShape(channels=20, width=3, has_bias=True, has_silu=False),
    DeltaRuleShape(heads=2, key_heads=1, size=18, value_size=70),
    MlpShape(inner=73, gating=GELU_TANH),
    ExpertsShape(count=3, top_k=2, inner=73, gating=SILU),
    ExpertsShape(count=3, top_k=2, inner=20, gating=Gating(1.702, 0.0, 1.0, 3.0), is_transposed=True),
)
KERNEL_COUNT = 32
"""With the gradients, and without a CPU's matmuls."""


def small_shapes(device="cpu"):
    """The vocabulary is more than one block."""
    return Shapes(hidden=80, vocabulary=5000, layers=LAYERS, dtype=torch.float32, device=torch.device(device))
