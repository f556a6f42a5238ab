"""A loaded causal language model."""

from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint
from transformers import GradientCheckpointingLayer

from relax_backends.families.registry import BUILT_IN
from relax_backends.kernels.loading import load_kernels, load_matmuls
from relax_backends.kernels.reference import Kernels
from relax_backends.model.adapters import add_adapters
from relax_backends.model.backbone import Backbone
from relax_backends.model.family_check import require_same_outputs
from relax_backends.model.layout import use_parts
from relax_backends.model.linear import accumulate_in_place, use_fast_linear
from relax_backends.model.loading import load_module
from relax_backends.model.plain import keep_weights_as_loaded
from relax_backends.model.spec import ModelSpec
from relax_core import NamedTensors


class Policy:
    """The Hugging Face model of a spec. It stays in eval mode, so that dropout is off in training too."""

    rank, world_size = 0, 1

    def __init__(self, spec: ModelSpec, *, trainable: bool = False) -> None:
        self.spec = spec
        self.is_fast = spec.plain_path_reason is None
        self.kernels = load_kernels(spec, trains=trainable) if self.is_fast else Kernels()
        trained_dtype = torch.float32 if trainable else spec.dtype
        self.module = self._load(spec.dtype if spec.lora else trained_dtype)
        keep_weights_as_loaded(self.module)
        self.module.eval().requires_grad_(True)
        if self.is_fast and spec.family not in BUILT_IN:
            self._check_family()
        self.backbone = Backbone(spec, self.module, self.kernels)
        if spec.lora:
            add_adapters(spec, self.module, trained_dtype)
        self._replace_head()
        use_fast_linear(self.module, self.kernels if self.is_fast else load_matmuls(spec))
        if self.is_fast:
            use_parts(
                self.module.get_submodule(spec.language_model), spec.family, self.kernels, has_adapters=bool(spec.lora)
            )
        self.parameters: dict[str, nn.Parameter] = {}
        """The parameters that training changes, even if this copy only receives them. The rest stay as loaded."""
        self.masters: dict[str, Tensor] = {}
        """float32 weights for the optimizer: the parameters themselves, unless they are of a narrower type."""
        self._checkpointing = False
        if trainable:
            cast_frozen(self.module, spec.dtype)
        self._place(trainable)

    def _load(self, dtype: torch.dtype) -> Any:
        return load_module(self.spec, dtype)

    def _check_family(self) -> None:
        require_same_outputs(self.spec, self.module)

    def _replace_head(self) -> None:
        """A hook for subclasses that replace the LM head, such as the critic."""

    def _place(self, trainable: bool) -> None:
        """Put the model on its device, and fill `parameters` and `masters`."""
        self.module.to(self.spec.device)
        self.parameters.update(trained_parameters(self.module))
        if not trainable:
            self.module.requires_grad_(False)
            if self.is_fast:  # transformers loads some routers in float32, and they must route as the trainer's do.
                cast_frozen(self.module, self.spec.dtype)
        elif self.spec.dtype is torch.float32:
            self.masters.update(self.parameters)
            for parameter in self.parameters.values():
                accumulate_in_place(parameter)
        else:
            for name, parameter in self.parameters.items():
                self.masters[name] = master = parameter.data
                # Cast each parameter, because module.to(dtype) would also round the rotary frequencies.
                parameter.data = master.to(self.spec.dtype)
                parameter.register_post_accumulate_grad_hook(partial(_accumulate_in_float32, master))
                if self.kernels.name == "cuda":
                    accumulate_in_place(parameter, master)

    @property
    def shapes(self) -> dict[str, tuple[int, ...]]:
        return {name: tuple(parameter.shape) for name, parameter in self.parameters.items()}

    @property
    def rows(self) -> dict[str, slice]:
        """The rows of each trained parameter that this rank holds. As in `torch.chunk`, the last may get fewer."""
        sizes = {name: -(-shape[0] // self.world_size) if shape else 0 for name, shape in self.shapes.items()}
        return {name: slice(self.rank * size, (self.rank + 1) * size) for name, size in sizes.items()}

    @property
    def local_weights(self) -> Mapping[str, Tensor]:
        """This rank's rows of the trained weights that a forward pass reads."""
        return self.parameters

    def weights(self) -> Iterator[tuple[str, Tensor]]:
        return ((name, parameter.detach()) for name, parameter in self.parameters.items())

    @torch.no_grad()
    def load_weights(self, tensors: NamedTensors) -> None:
        """Copy tensors into the parameters, skipping any that already shares its parameter's memory."""
        self.backbone.weights_changed()
        parameters = dict(self.module.named_parameters(remove_duplicate=False))
        for name, tensor in tensors:
            if name not in parameters or parameters[name].shape != tensor.shape:
                raise ValueError(f"{self.spec.name} has no parameter {name} of shape {tuple(tensor.shape)}")
            if parameters[name].data_ptr() != tensor.data_ptr():
                parameters[name].copy_(tensor)

    def sync_from_masters(self) -> None:
        """Copy the master weights into the parameters that the model computes with."""
        self.load_weights(self.masters.items())

    def tensors(self) -> list[Tensor]:
        """Every tensor that the policy keeps on its device."""
        return [*self.module.parameters(), *self.masters.values(), *self.module.buffers()]

    def enable_checkpointing(self) -> None:
        """Turn on gradient checkpointing. transformers' own switch works only in training mode."""
        if self._checkpointing:
            return
        self._checkpointing = True
        for layer in layers_of(self.module):
            layer.forward = partial(_checkpointed, layer.forward)


def trained_parameters(module: nn.Module) -> dict[str, nn.Parameter]:
    return {name: parameter for name, parameter in module.named_parameters() if parameter.requires_grad}


def layers_of(module: nn.Module) -> list[nn.Module]:
    return [layer for layer in module.modules() if isinstance(layer, GradientCheckpointingLayer)]


def separable_layers(module: nn.Module) -> list[nn.Module]:
    """The layers that share no weight with the rest of the model, and so can be gathered one at a time."""

    def uses(part: nn.Module) -> Counter[Tensor]:
        return Counter(parameter for _, parameter in part.named_parameters(remove_duplicate=False))

    in_all = uses(module)
    return [layer for layer in layers_of(module) if all(in_all[each] == n for each, n in uses(layer).items())]


def cast_frozen(module: nn.Module, dtype: torch.dtype) -> None:
    """A loop in the caller would keep its last parameter alive, whole, while FSDP shards the model."""
    for parameter in module.parameters():
        if not parameter.requires_grad:
            parameter.data = parameter.data.to(dtype)


def _accumulate_in_float32(master: Tensor, parameter: Tensor) -> None:
    if parameter.grad is None:
        return
    master.grad = parameter.grad.float() if master.grad is None else master.grad.add_(parameter.grad)
    parameter.grad = None


def _checkpointed(forward: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    if not torch.is_grad_enabled():
        return forward(*args, **kwargs)
    return checkpoint(partial(forward, **kwargs), *args, use_reentrant=False, preserve_rng_state=False)
