"""A trainable model whose weights are split among ranks by FSDP2."""

from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed import ProcessGroup
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.distributed.tensor import DTensor

from relax_backends.model.policy import Policy, layers_of, trained_parameters
from relax_backends.model.spec import ModelSpec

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
    """`parameters` are float32 DTensors, split by rows. `masters` are this rank's rows of them, as plain tensors."""

    def __init__(self, spec: ModelSpec, group: ProcessGroup) -> None:
        self._group, self.rank, self.world_size = group, group.rank(), group.size()
        self._gathered = False
        super().__init__(spec, trainable=True)

    def _place(self, trainable: bool) -> None:
        """The model is on the host, and FSDP moves one layer at a time to the device and keeps its shard."""
        spec = self.spec
        root: Any = _Root(self.module)
        self._root = root
        mesh = DeviceMesh.from_group(self._group, spec.device.type)
        precision = MixedPrecisionPolicy(spec.dtype, reduce_dtype=torch.float32, cast_forward_inputs=False)
        # FSDP needs inner modules first. The root takes the embeddings and the head, so tied ones stay one parameter.
        # It also takes the encoders, since ranks call them unequally often and so could not gather them together.
        language_model = self.module.get_decoder() if spec.wrapper else self.module
        for module in (*reversed(layers_of(language_model)), root):
            unit: Any = fully_shard(module, mesh=mesh, mp_policy=precision)
            # Sum the gradients rather than average them, since the loss is already normalised over the whole step.
            unit.set_gradient_divide_factor(1.0)
            unit.set_force_sum_reduction_for_comms(True)
        # An expert that only some ranks' tokens reach must still be in every rank's reduction.
        root.set_reduce_scatter_unused_params(True)
        self.parameters.update(trained_parameters(self.module))
        self.masters.update({name: _local(parameter) for name, parameter in self.parameters.items()})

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


def _local(tensor: Tensor) -> Tensor:
    assert isinstance(tensor, DTensor)
    return tensor.to_local().detach()
