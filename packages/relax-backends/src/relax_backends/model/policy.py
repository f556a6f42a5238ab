"""A loaded causal language model."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint
from transformers import AttentionInterface, AutoModelForCausalLM
from transformers.modeling_layers import GradientCheckpointingLayer

from relax_backends.model.linear import use_fast_linear
from relax_backends.model.spec import ModelSpec, blaming
from relax_core import InputError
from relax_core.seams.weights import NamedTensors

Attend = Callable[[int, Tensor, Tensor, Tensor], Tensor]
"""A layer's index, queries, keys and values, each [heads, tokens, head size], to [tokens, heads, head size]."""


def _packed_attention(
    module: nn.Module, query: Tensor, key: Tensor, value: Tensor, _mask: None, *, attend: Attend, **_: Any
) -> tuple[Tensor, None]:
    layer: Any = module.layer_idx
    return attend(layer, query[0], key[0], value[0])[None], None


AttentionInterface.register("relax_packed", _packed_attention)


class Policy:
    """The Hugging Face model of a spec. It stays in eval mode, so that dropout is off in training too."""

    def __init__(self, spec: ModelSpec, *, trainable: bool = False) -> None:
        self.spec = spec
        self.is_fast = spec.plain_path_reason is None
        self.module = _load(spec, torch.float32 if trainable else spec.dtype, packed=self.is_fast)
        self.module.to(spec.device).eval().requires_grad_(trainable)
        use_fast_linear(self.module)
        self.parameters: dict[str, nn.Parameter] = dict(self.module.named_parameters())
        self.masters: dict[str, Tensor] = {}
        """float32 weights for the optimizer: the parameters themselves, unless they are of a narrower type."""
        self._recomputes = False
        if trainable and spec.dtype is torch.float32:
            self.masters.update(self.parameters)
        elif trainable:
            for name, parameter in self.parameters.items():
                self.masters[name] = master = parameter.data
                # Not module.to(dtype), which would round the rotary frequencies too.
                parameter.data = master.to(spec.dtype)
                parameter.register_post_accumulate_grad_hook(partial(_accumulate_in_float32, master))

    def hidden_states(self, tokens: Tensor, positions: Tensor, attend: Attend) -> Tensor:
        """The fast path: [tokens] in any arrangement that `attend` understands, to [tokens, hidden]."""
        body = self.module.model
        hidden = body.embed_tokens(tokens)[None]
        rotation = body.rotary_emb(hidden, positions[None])
        for layer in body.layers:
            hidden = layer(hidden, position_embeddings=rotation, attend=attend)
        normed: Tensor = body.norm(hidden[0])
        return normed

    def weights(self) -> Iterator[tuple[str, Tensor]]:
        return ((name, parameter.detach()) for name, parameter in self.parameters.items())

    @torch.no_grad()
    def load_weights(self, tensors: NamedTensors) -> None:
        """Copy tensors in. One that already is the parameter costs nothing."""
        parameters = dict(self.module.named_parameters(remove_duplicate=False))
        for name, tensor in tensors:
            if name not in parameters or parameters[name].shape != tensor.shape:
                raise ValueError(f"{self.spec.name} has no parameter {name} of shape {tuple(tensor.shape)}")
            if parameters[name].data_ptr() != tensor.data_ptr():
                parameters[name].copy_(tensor)

    def adopt_masters(self) -> None:
        """Compute with the master weights as they now are."""
        self.load_weights(self.masters.items())

    def tensors(self) -> list[Tensor]:
        """All that the policy keeps on its device."""
        return [*self.parameters.values(), *self.masters.values(), *self.module.buffers()]

    def layers(self) -> list[nn.Module]:
        return [layer for layer in self.module.modules() if isinstance(layer, GradientCheckpointingLayer)]

    def recompute_layers(self) -> None:
        """Keep only each layer's input for the backward pass. transformers' own switch needs training mode."""
        if self._recomputes:
            return
        self._recomputes = True
        for layer in self.layers():
            layer.forward = partial(_recomputed, layer.forward)


def _accumulate_in_float32(master: Tensor, parameter: Tensor) -> None:
    assert parameter.grad is not None
    master.grad = parameter.grad.float() if master.grad is None else master.grad.add_(parameter.grad)
    parameter.grad = None


def _recomputed(forward: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    if not torch.is_grad_enabled():
        return forward(*args, **kwargs)
    return checkpoint(partial(forward, **kwargs), *args, use_reentrant=False, preserve_rng_state=False)


def _load(spec: ModelSpec, dtype: torch.dtype, *, packed: bool) -> Any:
    with blaming(f"Cannot load the weights of {spec.name}"):
        loaded: Any = AutoModelForCausalLM.from_pretrained(
            spec.name, dtype=dtype, attn_implementation="relax_packed" if packed else None, output_loading_info=True
        )
    module, report = loaded
    if missing := sorted(report["missing_keys"]):
        raise InputError(f"{spec.name} lacks {len(missing)} of its weights, such as {missing[0]}.")
    return module
