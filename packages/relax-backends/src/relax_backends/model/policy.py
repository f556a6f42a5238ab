"""A loaded causal language model."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint
from transformers.modeling_layers import GradientCheckpointingLayer

from relax_backends.model.adapters import add_adapters
from relax_backends.model.body import Body, load_module
from relax_backends.model.gradients import sum_in_place
from relax_backends.model.lean_layers import use_lean_layers
from relax_backends.model.linear import keep_few_kernels, use_fast_linear
from relax_backends.model.spec import ModelSpec
from relax_core import NamedTensors


class Policy:
    """The Hugging Face model of a spec. It stays in eval mode, so that dropout is off in training too."""

    def __init__(self, spec: ModelSpec, *, trainable: bool = False) -> None:
        self.spec = spec
        self.is_fast = spec.plain_path_reason is None
        trained_dtype = torch.float32 if trainable else spec.dtype
        self.module = load_module(spec, spec.dtype if spec.lora else trained_dtype)
        self.module.eval().requires_grad_(True)
        self.body = Body(spec, self.module)
        if spec.lora:
            add_adapters(spec, self.module, trained_dtype)
        keep_few_kernels(32 if spec.lora else 128)
        self._replace_head()
        use_fast_linear(self.module)
        if self.is_fast:
            use_lean_layers(self.module.get_submodule(spec.language_model), spec.text_config.hidden_act)
        self.parameters: dict[str, nn.Parameter] = {}
        """Those that training changes, whether or not this copy is the one trained. The rest stay as loaded."""
        self.masters: dict[str, Tensor] = {}
        """float32 weights for the optimizer: the parameters themselves, unless they are of a narrower type."""
        self._recomputes = False
        if trainable:
            _cast_frozen(self.module, spec.dtype)
        self._place(trainable)

    def _replace_head(self) -> None:
        """For a model that predicts something other than tokens."""

    def _place(self, trainable: bool) -> None:
        """Put the model on its device, and fill `parameters` and `masters`."""
        self.module.to(self.spec.device)
        self.parameters.update(trained_parameters(self.module))
        if not trainable:
            self.module.requires_grad_(False)
        elif self.spec.dtype is torch.float32:
            self.masters.update(self.parameters)
            sum_in_place(self.parameters.values())
        else:
            for name, parameter in self.parameters.items():
                self.masters[name] = master = parameter.data
                # Not module.to(dtype), which would round the rotary frequencies too.
                parameter.data = master.to(self.spec.dtype)
                parameter.register_post_accumulate_grad_hook(partial(_accumulate_in_float32, master))

    @property
    def shapes(self) -> dict[str, tuple[int, ...]]:
        return {name: tuple(parameter.shape) for name, parameter in self.parameters.items()}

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
        return [*self.module.parameters(), *self.masters.values(), *self.module.buffers()]

    def layers(self) -> list[nn.Module]:
        """The language model's and the encoders'."""
        return layers_of(self.module)

    def recompute_layers(self) -> None:
        """Keep only each layer's input for the backward pass. transformers' own switch needs training mode."""
        if self._recomputes:
            return
        self._recomputes = True
        for layer in self.layers():
            layer.forward = partial(_recomputed, layer.forward)


def trained_parameters(module: nn.Module) -> dict[str, nn.Parameter]:
    return {name: parameter for name, parameter in module.named_parameters() if parameter.requires_grad}


def layers_of(module: nn.Module) -> list[nn.Module]:
    return [layer for layer in module.modules() if isinstance(layer, GradientCheckpointingLayer)]


def _cast_frozen(module: nn.Module, dtype: torch.dtype) -> None:
    for parameter in module.parameters():
        if not parameter.requires_grad:
            parameter.data = parameter.data.to(dtype)


def _accumulate_in_float32(master: Tensor, parameter: Tensor) -> None:
    assert parameter.grad is not None
    master.grad = parameter.grad.float() if master.grad is None else master.grad.add_(parameter.grad)
    parameter.grad = None


def _recomputed(forward: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    if not torch.is_grad_enabled():
        return forward(*args, **kwargs)
    return checkpoint(partial(forward, **kwargs), *args, use_reentrant=False, preserve_rng_state=False)
