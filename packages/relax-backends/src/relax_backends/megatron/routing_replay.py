"""Routing replay in Megatron's routers."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from torch import Tensor, nn

from relax_backends.megatron.micro_batch import MicroBatch
from relax_backends.trainer.packing import model_input
from relax_backends.trainer.routing_replay import Routes, RoutingReplay, Span


def routes_for(replay: RoutingReplay, batch: MicroBatch, layers: Sequence[Any]) -> Routes:
    """Make this rank's layers take the experts that the micro-batch's samples name."""
    spans, start = [], 0
    for sample, length in zip(batch.samples, batch.packing.host_lengths, strict=False):
        positions = batch.routed - start
        rows = np.flatnonzero((positions >= 0) & (positions < len(model_input(sample))))
        spans.append(Span(sample, positions[rows], rows))
        start += length
    for layer in layers:
        if layer.is_moe_layer and layer.mlp.router.router_replay is None:
            layer.mlp.router.router_replay = _TopK(
                layer.mlp.router, replay.routing.layers.index(layer.layer_number - 1)
            )
    # Several micro-batches are in flight in a pipeline. Megatron hands each one's packing to every recomputation.
    routes = batch.packing.routes = replay.routes(spans, len(batch.routed))
    return routes


class _TopK:
    """Takes the place of Megatron's `RouterReplay`, which cannot leave some tokens free or report its own choice."""

    def __init__(self, router: nn.Module, index: int) -> None:
        self._index = index
        self._routes: Routes | None = None
        router.register_forward_pre_hook(self._find_routes, with_kwargs=True)

    def _find_routes(self, _router: nn.Module, _arguments: Any, keywords: dict[str, Any]) -> None:
        self._routes = getattr(keywords["packed_seq_params"], "routes", None)

    def get_replay_topk(
        self, scores: Tensor, top_k: int, groups: int | None, top_groups: int | None, choose: Callable[..., Any]
    ) -> tuple[Tensor, Tensor]:
        routes, self._routes = self._routes, None
        _, experts = choose(scores, top_k, num_groups=groups, group_topk=top_groups)
        if routes:
            experts = routes.route(self._index, experts)
        return scores.gather(1, experts), experts
