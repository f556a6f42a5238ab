"""Torch forms of the flash-linear-attention kernels that Megatron's `GatedDeltaNet` calls.

Megatron's own torch forms take no packed sequences. These run each sequence apart, from a state of zeros.
"""

import logging
from functools import cache
from inspect import unwrap
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import conv1d, pad, silu
from transformers.models.qwen3_5.modeling_qwen3_5 import torch_chunk_gated_delta_rule

from relax_backends.megatron.library import HAVE_FLA, gdn, gdn_common

logger = logging.getLogger(__name__)

# Without the wrapper that would call flash-linear-attention wherever it is installed.
_delta_rule = unwrap(torch_chunk_gated_delta_rule)


@cache
def choose_delta_net_kernels(device: torch.device, dtype: torch.dtype) -> None:
    """The library's kernels are for 16-bit types on a GPU. Otherwise ours replace them until the process ends."""
    if device.type == "cuda" and dtype is torch.bfloat16:
        if HAVE_FLA:
            return
        logger.warning("flash-linear-attention is not installed, so Gated DeltaNet runs in plain torch, more slowly.")
    gdn_common.HAVE_FLA, gdn_common.l2norm = True, gdn_common.torch_l2norm
    gdn.causal_conv1d, gdn.chunk_gated_delta_rule = _causal_conv1d, _gated_delta_rule


def _causal_conv1d(*, x: Tensor, weight: Tensor, cu_seqlens: Tensor, **_: Any) -> tuple[Tensor, None]:
    """`x` is [1, tokens, channels], as is the result, and `weight` is [channels, width]."""
    channels, width = weight.shape
    sequences = (pad(sequence, (width - 1, 0)) for sequence in x.mT.split(cu_seqlens.diff().tolist(), dim=2))
    return silu(torch.cat([conv1d(each, weight[:, None], groups=channels) for each in sequences], dim=2)).mT, None


def _gated_delta_rule(
    *, q: Tensor, k: Tensor, v: Tensor, g: Tensor, beta: Tensor, cu_seqlens: Tensor, **_: Any
) -> tuple[Tensor, None]:
    """Each input starts with the dimensions [1, tokens, heads]. The queries and keys are already normalised."""
    lengths = cu_seqlens.diff().tolist()
    sequences = zip(*(tensor.split(lengths, dim=1) for tensor in (q, k, v, g, beta)), strict=True)
    return torch.cat([_delta_rule(*sequence)[0] for sequence in sequences], dim=1), None
