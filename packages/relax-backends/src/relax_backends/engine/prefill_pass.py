"""A prefill: one pass over the tree of several jobs' new tokens, which fills the caches."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from relax_backends.engine.routed_experts import RoutedExperts
from relax_backends.engine.scheduler import Job
from relax_backends.kernels.chains import Chains
from relax_backends.kernels.tables import KeysAndValues, KvCache, StateCache, to_device
from relax_backends.layers.forward_pass import AttentionLayer, LatentLayer
from relax_backends.layers.recurrent import ChainedPass
from relax_backends.model.media_tokens import rotary_positions
from relax_backends.model.policy import Policy
from relax_backends.model.prefix_tree import PrefixTree
from relax_core import Integers


@dataclass
class Span:
    """The tokens of a job from `start` to the end of `keys`. Those that are in the KV cache are not written again."""

    job: Job
    keys: Integers
    start: int
    source: int = -1
    """The row of the state cache that holds the state before them, unless they start at 0."""
    target: int = -1
    """The row that gets the state after them."""


class PrefillPass(ChainedPass):
    def __init__(self, policy: Policy, cache: KvCache, states: StateCache, spans: Sequence[Span]) -> None:
        self._policy, self._kernels, self._cache, self._states, self._spans = (
            policy,
            policy.kernels,
            cache,
            states,
            spans,
        )
        spec, kernels = policy.spec, policy.kernels
        self._tree = tree = PrefixTree([span.keys for span in spans], bidirectional_media=spec.has_bidirectional_media)
        slots, (is_new, is_computed) = np.empty(len(tree), dtype=np.int64), np.zeros((2, len(tree)), dtype=np.bool_)
        for span, path in zip(spans, tree.paths, strict=True):
            slots[path] = span.job.slots[: len(path)]
            is_new[path[span.job.cached :]] = is_computed[path[span.start :]] = True
        self._queries = queries = np.flatnonzero(is_computed)
        self.last_rows = np.searchsorted(queries, [path[-1] for path in tree.paths])
        """Each span's last row."""
        written = np.full(kernels.padded(len(queries)), cache.discard_slot)
        written[: len(queries)] = np.where(is_new, slots, cache.discard_slot)[queries]
        self._written, self.write_slots = written, to_device(written, spec.device)
        self._chosen: Tensor | None = None
        if any(shape.latent_size for shape in spec.layout.cached):
            # Latent layers expand the whole tree's keys, which are then in the order of the nodes.
            self._read_slots = to_device(
                np.pad(slots, (0, kernels.padded(len(slots)) - len(slots)), "edge"), spec.device
            )
        self._attention = {
            (window, is_latent): kernels.prefill_attention(
                tree.mask(queries, window), np.arange(len(tree)) if is_latent else slots, spec.device, spec.dtype
            )
            for window, is_latent in {(shape.window, bool(shape.latent_size)) for shape in spec.layout.cached}
        }
        if spec.layout.recurrent:
            self._link_states(is_computed)

    def run(self, experts: RoutedExperts | None = None) -> Tensor:
        """The rows' hidden states. `experts` gets those that the new tokens go to."""
        spec, tree, jobs = self._policy.spec, self._tree, [span.job for span in self._spans]
        positions = tree.merge([rotary_positions(spec, job.tokens, job.request.media) for job in jobs])
        media = [item for job in jobs for item in job.request.media]
        self._chosen = experts.for_prefill(len(self._written)) if experts else None
        hidden = self._policy.backbone.hidden_states(
            tree.tokens[self._queries], positions[:, self._queries], self, media
        )
        if experts and self._chosen is not None:
            experts.store(self._written, self._chosen)
        return hidden

    def route(self, layer: int, chosen: Tensor) -> Tensor:
        if self._chosen is not None:
            self._chosen[:, layer] = chosen
        return chosen

    def attend(self, layer: AttentionLayer, query: Tensor, own: KeysAndValues | None, sinks: Tensor | None) -> Tensor:
        if own is not None:
            self._kernels.store(*own, self._cache, layer.index, self.write_slots)
        return self._attention[layer.shape.window, False](layer.shape, query, self._cache.layers[layer.index], sinks)

    def attend_latent(self, layer: LatentLayer, query: Tensor, latent: Tensor) -> Tensor:
        self._kernels.store(latent, latent, self._cache, layer.index, self.write_slots)
        expanded = layer.expand(self._cache.layers[layer.index][0].index_select(0, self._read_slots))
        return self._attention[layer.shape.window, True](layer.shape, query, expanded, None)

    def _link_states(self, is_computed: np.ndarray) -> None:
        """Initial state 0 is zero. A span needs its own only if no other span computes the token before it."""
        tree, queries, device = self._tree, self._queries, self._policy.spec.device
        before = tree.ancestors(1)[queries]
        parents, sources = np.where(before < 0, -1, np.searchsorted(queries, before)), {-1: 0}
        for span, path in zip(self._spans, tree.paths, strict=True):
            if span.start and not is_computed[path[span.start - 1]]:
                parents[np.searchsorted(queries, path[span.start])] = -1 - sources.setdefault(
                    span.source, len(sources)
                )
        targets = dict(zip((span.target for span in self._spans), self.last_rows, strict=True))
        self._chains = Chains(parents, np.array(list(targets.values())), len(self.write_slots), device, len(sources))
        self._sources, self._targets = (
            to_device(np.array(rows, dtype=np.int64), device) for rows in (list(sources)[1:], list(targets))
        )

    def _initial(self, index: int) -> Tensor:
        stored = self._states.layer(index).index_select(0, self._sources)
        return torch.cat([stored.new_zeros((1, *stored.shape[1:])), stored])

    def _keep(self, index: int, finals: Tensor) -> None:
        self._states.layer(index).index_copy_(0, self._targets, finals.float())
