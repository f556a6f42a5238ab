"""One forward pass over a prefix tree, whose first tokens an earlier pass may have computed."""

from collections.abc import Mapping, Sequence

import numpy as np
import torch
from torch import Tensor

from relax_backends.model.media_tokens import rotary_positions
from relax_backends.model.policy import Policy
from relax_backends.model.prefix_tree import PrefixTree
from relax_backends.model.sparse_attention import SparseAttention
from relax_backends.model.tree_attention import TreeAttention, to_device
from relax_backends.trainer.packing import input_keys
from relax_core import Floats, Integers, Sample


class Prefix:
    """Each layer's keys and values of the first `length` tokens, as [tokens, 2 x heads, head size].

    Later passes read `states`, which are detached leaves and so accumulate those passes' gradients.
    """

    def __init__(self, length: int, computed: Mapping[int, Tensor]) -> None:
        self.length = length
        self._computed = computed
        self.states = {
            layer: states.detach().float().requires_grad_(states.requires_grad) for layer, states in computed.items()
        }

    def backward(self) -> None:
        """Backpropagate the accumulated gradients to the weights, and to any shorter prefix."""
        if gradients := {layer: states.grad for layer, states in self.states.items() if states.grad is not None}:
            torch.autograd.backward([self._computed[layer] for layer in gradients], list(gradients.values()))
        # Free the activations now: the caller still holds a reference.
        self._computed, self.states = {}, {}


ROOT = Prefix(0, {})


class TreePass:
    def __init__(self, policy: Policy, *, sparse: bool) -> None:
        self._policy = policy
        self._sparse = sparse

    def extend(self, prefix: Prefix, sample: Sample, length: int) -> Prefix:
        computed: dict[int, Tensor] = {}
        self.states(prefix, PrefixTree([input_keys(sample)[:length]]), [sample], computed)
        return Prefix(length, computed)

    def states(
        self, prefix: Prefix, tree: PrefixTree, samples: Sequence[Sample], kept: dict[int, Tensor] | None = None
    ) -> Tensor:
        """[nodes after the prefix, hidden] for the tree of `samples`. Keys and values are stored in `kept`."""
        spec, new = self._policy.spec, np.arange(prefix.length, len(tree))
        attention = (
            SparseAttention(tree, prefix.length, spec.device)
            if self._sparse
            else TreeAttention(tree.tiles(new), spec.device, spec.dtype)
        )
        key_nodes = to_device(attention.key_nodes, spec.device)

        def attend(layer: int, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
            states = torch.cat([key.transpose(0, 1), value.transpose(0, 1)], dim=1)
            if prefix.length:
                states = torch.cat([prefix.states[layer].to(states.dtype), states])
            if kept is not None:
                kept.setdefault(layer, states)  # Gradient checkpointing calls this again.
            return attention(query, *states.index_select(0, key_nodes).transpose(0, 1).chunk(2))

        positions: Integers | Floats = tree.positions
        if media := [item for sample in samples for item in sample.media]:
            positions = tree.merge([rotary_positions(spec, sample.tokens, sample.media) for sample in samples])
        return self._policy.body.hidden_states(tree.tokens[new], positions.take(new, axis=-1), attend, media)
