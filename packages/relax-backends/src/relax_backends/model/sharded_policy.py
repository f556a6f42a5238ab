"""A model whose weights are split among ranks by FSDP2."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from functools import partial
from typing import Any

import torch
from torch import Tensor, distributed, nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.distributed.tensor import DTensor

from relax_backends.model.adapters import given_adapter_merger, is_adapter
from relax_backends.model.family_check import require_same_outputs
from relax_backends.model.policy import Policy, cast_frozen, layers_of, separable_layers, trained_parameters
from relax_backends.model.spec import ModelSpec
from relax_backends.model.stored_model import StoredModel
from relax_core import RunError

Computation = Callable[[], tuple[Tensor, ...]]


class _Root(nn.Module):
    """A root module for FSDP to hook into, since the fast path never calls the model's own `forward`."""

    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.model = model

    def forward(self, compute: Computation) -> tuple[Tensor, ...]:
        # FSDP warns of outputs that are views.
        return tuple(output.clone() for output in compute())


class ShardedPolicy(Policy):
    """`parameters` are float32 DTensors, split by rows. `masters` are this rank's rows of them, as plain tensors.

    The model is built and sharded on the meta device, over torch.distributed's default group, and each rank then reads
    its own rows from the files. One that is not trainable has no `parameters`, and keeps its rows in the spec's dtype.
    """

    def __init__(self, spec: ModelSpec, *, trainable: bool = False) -> None:
        if (group := distributed.group.WORLD) is None:
            raise RunError("A sharded model needs a process group. Call torch.distributed.init_process_group first.")
        self.group, self.rank, self.world_size = group, group.rank(), group.size()
        self._gathered = False
        super().__init__(spec, trainable=trainable)

    def _load(self, dtype: torch.dtype) -> Any:
        spec, self._loaded_dtype = self.spec, dtype
        self._stored = StoredModel(spec, dtype)
        merges = spec.adapter and not spec.continues_adapter
        self._merge = given_adapter_merger(spec, self._stored.module) if merges else None
        return self._stored.module

    def _check_family(self) -> None:
        require_same_outputs(self.spec, _with_layers_on_demand(self.spec, self._loaded_dtype))

    def _place(self, trainable: bool) -> None:
        spec = self.spec
        if not trainable:
            cast_frozen(self.module.requires_grad_(False), spec.dtype)
        # FSDP cannot split a scalar, so every rank keeps the frozen ones.
        scalars = {each for each in self.module.parameters() if not (each.ndim or each.requires_grad)}
        root: Any = _Root(self.module)
        self._root = root
        mesh = DeviceMesh.from_group(self.group, spec.device.type)
        precision = MixedPrecisionPolicy(spec.dtype, reduce_dtype=torch.float32, cast_forward_inputs=False)
        # FSDP needs inner modules first. The root takes the embeddings and the head, so tied ones stay one parameter.
        # It also takes the encoders, since ranks call them unequally often and so could not gather them together.
        language_model = self.module.get_decoder() if spec.wrapper else self.module
        for module in (*reversed(separable_layers(language_model)), root):
            unit: Any = fully_shard(module, mesh=mesh, mp_policy=precision, ignored_params=scalars)
            # Sum the gradients rather than average them, since the loss is already normalised over the whole step.
            unit.set_gradient_divide_factor(1.0)
            unit.set_force_sum_reduction_for_comms(True)
        # An expert that only some ranks' tokens reach must still be in every rank's reduction.
        root.set_reduce_scatter_unused_params(True)
        # As `to_empty` does, but the buffers and the adapters already have their values.
        root._apply(lambda tensor: torch.empty_like(tensor, device=spec.device) if tensor.is_meta else tensor)
        self._read_own_rows()
        self.parameters.update(trained_parameters(self.module))
        self.masters.update({name: _local(parameter) for name, parameter in self.parameters.items()})

    def _read_own_rows(self) -> None:
        for name, parameter in self.module.named_parameters():
            if is_adapter(name):
                continue
            size = -(-len(parameter) // self.world_size) if parameter.ndim else 0
            stored_name, rows = name.replace(".base_layer.", "."), slice(self.rank * size, (self.rank + 1) * size)
            values = self._stored.read(stored_name, rows)
            if self._merge:
                values = self._merge(stored_name, rows, values.to(self._loaded_dtype))
            _local(parameter).copy_(values)
        del self._stored, self._merge  # This unmaps the files.

    def run(self, compute: Computation) -> tuple[Tensor, ...]:
        """Call `compute` while FSDP gathers the weights that it uses. This and its backward pass are collectives."""
        self._gathered = True
        outputs: tuple[Tensor, ...] = self._root(compute)
        return outputs

    def finish(self) -> None:
        """End a series of `run`s: free the gathered weights, and add any gradients to the masters'."""
        if self._gathered:
            # After a pass with no backward, the root would keep its weights, and miss the next update or load.
            self._root.reset_iter_state()
            self._gathered = False
        for name, parameter in self.parameters.items():
            if parameter.grad is not None:
                master, gradient, parameter.grad = self.masters[name], _local(parameter.grad), None
                master.grad = gradient if master.grad is None else master.grad.add_(gradient)

    @property
    def local_weights(self) -> Mapping[str, Tensor]:
        return self.masters

    def weights(self) -> Iterator[tuple[str, Tensor]]:
        return ((name, shard.to(self.spec.dtype)) for name, shard in super().weights())

    def sync_from_masters(self) -> None:
        """There is nothing to copy, as each gather casts from the masters."""
        self.backbone.weights_changed()

    def tensors(self) -> list[Tensor]:
        return [*map(_local, self.module.parameters()), *self.module.buffers()]


def _with_layers_on_demand(spec: ModelSpec, dtype: torch.dtype) -> Any:
    """The model on the host, for forward passes. A layer has its weights only while it runs."""
    stored = StoredModel(spec, dtype)
    module, layers = stored.module.eval(), layers_of(stored.module)
    for _, parameter in module.named_parameters():
        torch.utils.swap_tensors(parameter, nn.Parameter(torch.zeros((), dtype=dtype).expand(parameter.shape)))
    names = {parameter: name for name, parameter in module.named_parameters()}

    def fill(parameters: Iterable[Tensor], *_: Any) -> None:
        for parameter in parameters:
            parameter.data = stored.read(names[parameter]).to(dtype)

    def free(parameters: Iterable[Tensor], *_: Any) -> None:
        for parameter in parameters:
            parameter.data = parameter.new_zeros(()).expand(parameter.shape)

    fill(names.keys() - {parameter for layer in layers for parameter in layer.parameters()})
    for layer in layers:
        layer.register_forward_pre_hook(partial(fill, list(layer.parameters())))
        layer.register_forward_hook(partial(free, list(layer.parameters())))
    return module


def _local(tensor: Tensor) -> Tensor:
    return (tensor.to_local() if isinstance(tensor, DTensor) else tensor).detach()
