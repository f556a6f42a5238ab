"""A loaded causal language model."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint
from transformers.modeling_layers import GradientCheckpointingLayer

from relax_backends.model.body import Body, load_module
from relax_backends.model.linear import use_fast_linear
from relax_backends.model.spec import ModelSpec
from relax_core.seams.weights import NamedTensors


class Policy:
    """The Hugging Face model of a spec. It stays in eval mode, so that dropout is off in training too."""

    def __init__(self, spec: ModelSpec, *, trainable: bool = False) -> None:
        self.spec = spec
        self.is_fast = spec.plain_path_reason is None
        self.module = load_module(spec, torch.float32 if trainable else spec.dtype)
        self.module.to(spec.device).eval().requires_grad_(trainable)
        self.body = Body(spec, self.module)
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

    def weights(self) -> Iterator[tuple[str, Tensor]]:
        return ((name, parameter.detach()) for name, parameter in self.parameters.items())

    @torch.no_grad()
    def load_weights(self, tensors: NamedTensors) -> None:
        """Copy tensors in. One that already is the parameter costs nothing."""
        self.body.weights_changed()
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
