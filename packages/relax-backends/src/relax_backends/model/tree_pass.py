"""A training pass over a prefix tree, and the states that a shared prefix hands to the passes that continue it."""

from collections.abc import Mapping
from typing import TYPE_CHECKING

import numpy as np
import torch
from torch import Tensor

from relax_backends.kernels.chains import Chains
from relax_backends.kernels.reference import Kernels
from relax_backends.kernels.tables import KeysAndValues
from relax_backends.layers.forward_pass import AttentionLayer, LatentLayer
from relax_backends.layers.recurrent import ChainedPass
from relax_backends.model.prefix_tree import PrefixTree
from relax_backends.model.spec import ModelSpec

if TYPE_CHECKING:
    from relax_backends.trainer.routing_replay import Routes

Name = tuple[str, int]
"""One of "keys", "values" and "state", and a layer's index."""


class Prefix:
    """Each layer's keys and values of the first `length` tokens, or its recurrent state after them.

    Later passes read `states`, which are detached leaves. Their gradients are summed here, in float32.
    """

    def __init__(self, length: int, computed: Mapping[Name, Tensor]) -> None:
        self.length = length
        self._gradients: dict[Tensor, Tensor] = {}
        self.states = {name: self._leaf(state) for name, state in computed.items()}

    def backward(self) -> None:
        """Backpropagate the accumulated gradients to the weights, and to any shorter prefix."""
        self.states = {}  # The caller still holds a reference, so free the activations here.
        if self._gradients:
            torch.autograd.backward(list(self._gradients), list(self._gradients.values()))
            self._gradients.clear()

    def _leaf(self, computed: Tensor) -> Tensor:
        gradients, leaf = self._gradients, computed.detach()

        def accumulate(leaf: Tensor) -> None:
            assert leaf.grad is not None
            gradients[computed] = gradients[computed].add_(leaf.grad) if computed in gradients else leaf.grad.float()
            leaf.grad = None

        if computed.requires_grad:
            leaf.requires_grad_().register_post_accumulate_grad_hook(accumulate)
        return leaf


ROOT = Prefix(0, {})


class TreePass(ChainedPass):
    """Its rows are the tree's nodes after the prefix. With `keeps_states`, the tree is a longer prefix."""

    def __init__(
        self, spec: ModelSpec, kernels: Kernels, tree: PrefixTree, prefix: Prefix, *, keeps_states: bool = False
    ) -> None:
        self.tree, self.nodes = tree, np.arange(prefix.length, len(tree))
        self._kernels, self._spec, self._prefix = kernels, spec, prefix
        layout = self._spec.layout
        self._attention = {
            window: self._kernels.tree_attention(tree.mask(self.nodes, window), self._spec.device, self._spec.dtype)
            for window in {shape.window for shape in layout.cached}
        }
        self._shared: dict[int, KeysAndValues | None] = dict.fromkeys(layout.shared)
        self._kept: dict[Name, Tensor] | None = {} if keeps_states else None
        self.routes: Routes | None = None
        if layout.recurrent:
            parents = (tree.ancestors(1)[self.nodes] - prefix.length).clip(min=-1)
            kept = np.array([len(parents) - 1] * keeps_states, dtype=np.int64)
            self._chains = Chains(parents, kept, kernels.padded(len(parents)), spec.device)

    def take_states(self) -> dict[Name, Tensor]:
        """Call this after the forward pass. Layers that gradient checkpointing runs again keep nothing."""
        kept, self._kept = self._kept, None
        assert kept is not None
        return kept

    def attend(self, layer: AttentionLayer, query: Tensor, own: KeysAndValues | None, sinks: Tensor | None) -> Tensor:
        names, states = (("keys", layer.index), ("values", layer.index)), self._prefix.states
        earlier = (states[names[0]], states[names[1]]) if self._prefix.length else None
        if own is None:
            own = self._shared[layer.index]
        elif self._shared.get(layer.index, ()) is None:
            self._shared[layer.index] = own
        assert own is not None
        if self._kept is not None and names[0] not in self._kept:
            for name, new in zip(names, own, strict=True):
                self._kept[name] = (
                    torch.cat([states[name], new[: len(self.nodes)]]) if earlier else new[: len(self.nodes)]
                )
        return self._attention[layer.shape.window](layer.shape, query, own, earlier, sinks)

    def attend_latent(self, layer: LatentLayer, query: Tensor, latent: Tensor) -> Tensor:
        return self.attend(layer, query, layer.expand(latent), None)

    def route(self, layer: int, chosen: Tensor) -> Tensor:
        return self.routes.route(layer, chosen) if self.routes else chosen

    def _initial(self, index: int) -> Tensor:
        if self._prefix.length:
            return self._prefix.states["state", index]
        return torch.zeros((1, *self._spec.layout.recurrent[index].state), device=self._spec.device)

    def _keep(self, index: int, finals: Tensor) -> None:
        if self._kept is not None:
            self._kept["state", index] = finals
