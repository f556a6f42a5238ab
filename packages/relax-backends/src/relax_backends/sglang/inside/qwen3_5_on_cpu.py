"""Torch forms of the kernels that SGLang's Qwen3.5 has only for GPUs and in its build for Intel's CPUs.

SGLang keeps the model, its loader, and the pools in which each request has a slot for its recurrent state and for its
convolution's last inputs. It also zeroes a new request's slot.
"""

from importlib import import_module
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import conv1d, silu, softplus


def install() -> None:
    model: Any = import_module("sglang.srt.models.qwen3_5")
    backend: Any = import_module("sglang.srt.layers.attention.linear.gdn_backend")
    norms: Any = import_module("sglang.kernels.ops.attention.fla.layernorm_gated")
    experts: Any = import_module("sglang.srt.models.qwen2_moe")
    experts.fused_gate_sigmoid_mul_add = _add_shared_expert
    model.fused_qkvzba_split_reshape_cat_contiguous = model.qwen3_5_gdn_prefill_projection_views
    model.fused_sigmoid_mul = lambda x, gate, **_: x * gate.reshape(x.shape).sigmoid()
    model.RMSNormGated.forward = lambda self, x, z: norms.rms_norm_ref(x, self.weight, None, z, self.eps)
    backend.GDNAttnBackend.forward_decode = backend.GDNAttnBackend.forward_extend = _gated_delta_net


def _add_shared_expert(hidden: Tensor, gate_weight: Tensor, shared: Tensor, routed: Tensor) -> None:
    routed.addcmul_((hidden @ gate_weight).sigmoid()[:, None], shared)


def _gated_delta_net(
    self: Any, layer: Any, forward_batch: Any, mixed_qkv: Tensor, a: Tensor, b: Tensor, **_: Any
) -> Tensor:
    """From the projections of all requests' tokens, each [tokens, width], to [1, tokens, heads, head size]."""
    rules: Any = import_module("transformers.models.qwen3_5.modeling_qwen3_5")
    decodes, metadata = forward_batch.forward_mode.is_decode(), self.forward_metadata
    rule = rules.torch_recurrent_gated_delta_rule if decodes else rules.torch_chunk_gated_delta_rule
    pools = self.req_to_token_pool.mamba2_layer_cache(layer.layer_id)
    decay, beta = -layer.A_log.float().exp() * softplus(a.float() + layer.dt_bias), b.sigmoid()
    outputs = []
    for request, (start, stop) in enumerate(pairwise(metadata.query_start_loc.tolist())):
        slot = metadata.mamba_cache_indices[request]
        # These are views of the pools, [channels, width - 1] and [heads, value size, key size].
        last_inputs, state = pools.conv[0][slot], pools.temporal[slot]
        inputs = torch.cat([last_inputs.to(mixed_qkv.dtype), mixed_qkv[start:stop].T], dim=1)
        last_inputs.copy_(inputs[:, stop - start :])
        convolved = silu(conv1d(inputs[None], layer.conv_weights[:, None], groups=len(inputs))).mT
        query, key, value = convolved.split([layer.q_dim, layer.k_dim, layer.v_dim], dim=2)
        query, key = (
            each.unflatten(2, (layer.num_k_heads, -1)).repeat_interleave(layer.num_v_heads // layer.num_k_heads, 2)
            for each in (query, key)
        )
        output, final = rule(
            query,
            key,
            value.unflatten(2, (layer.num_v_heads, -1)),
            g=decay[None, start:stop],
            beta=beta[None, start:stop],
            initial_state=state.mT[None],
            output_final_state=True,
            use_qk_l2norm_in_kernel=True,
        )
        state.copy_(final[0].mT)
        outputs.append(output)
    return torch.cat(outputs, dim=1)
