"""Routing replay (Zheng et al., 2025; Ma et al., 2025): tokens go to the experts that their samples name.

Only the choice is forced. A layer still weighs the experts by its router's present scores, so the router learns.
"""

import hashlib
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from relax_backends.kernels.tables import to_device
from relax_backends.model.routing import Routing
from relax_backends.model.spec import ModelSpec
from relax_backends.trainer.packing import input_keys
from relax_backends.trainer.ranks import Ranks
from relax_core import Experts, InputError, Integers, Sample

_MISMATCH = "routing_mismatch"


@dataclass(frozen=True)
class Span:
    """The sample's tokens at `positions` are in these `rows` of a forward pass."""

    sample: Sample
    positions: Integers
    rows: Integers


def recorded_experts(sample: Sample) -> Experts | None:
    return sample.routed_experts if sample.routed_experts is not None and sample.routed_experts.size else None


class Routes:
    """The experts of one forward pass. It outlives the pass, so that recomputation takes the same ones."""

    def __init__(self, routing: Routing, spans: Sequence[Span], rows: int, device: torch.device) -> None:
        forced = routing.unknown(rows)
        for span in spans:
            if (experts := recorded_experts(span.sample)) is not None:
                forced[span.rows] = experts[span.positions]
        self.spans = spans
        self.experts = to_device(forced, device)
        """[rows, layers, top k]. Once a layer has run, it has the router's choice where none was forced."""
        self.differs = torch.zeros(rows, dtype=torch.bool, device=device)
        """For each row, whether the router of some layer would have chosen other experts."""

    def route(self, router: int, chosen: Tensor) -> Tensor:
        """From the own choice of the model's router number `router`, [rows, top k], to the experts to use."""
        own, forced = chosen.sort().values, self.experts[:, router].to(chosen.dtype)
        used = torch.where(forced < 0, own, forced)
        self.experts[:, router] = used
        self.differs |= (used.sort().values != own).any(1)
        return used


class RoutingReplay:
    """The forward passes of one call on one rank. `counts` and `experts` are collectives over `ranks`.

    Those are the ranks that split one copy of the model, and so have the same samples.
    """

    def __init__(self, spec: ModelSpec, samples: Sequence[Sample], ranks: Ranks | None, *, records: bool) -> None:
        if (routing := spec.routing) is None:
            raise InputError(f"{spec.name} cannot replay routing, as {spec.no_routing_reason}.")
        for sample in samples:
            _check(sample, routing)
        self.routing, self._spec, self._ranks = routing, spec, ranks
        self._samples = dict.fromkeys(samples)
        self._differences: list[tuple[Sequence[Span], Tensor]] = []
        self._recorded = {sample: routing.unknown(len(sample.tokens)) for sample in samples if records}

    @classmethod
    def if_recorded(cls, spec: ModelSpec, samples: Sequence[Sample], ranks: Ranks | None) -> Self | None:
        """None if no sample names its experts."""
        named = any(recorded_experts(sample) is not None for sample in samples)
        return cls(spec, samples, ranks, records=False) if named else None

    def keys(self, sample: Sample) -> NDArray[np.bytes_]:
        """`input_keys`, each joined to its token's experts, so that samples share a prefix only while those agree."""
        keys, experts = input_keys(sample).astype(np.int64), self.routing.unknown(len(sample.tokens))
        if (recorded := recorded_experts(sample)) is not None:
            experts[:] = recorded
        for item in sample.media if self._spec.has_bidirectional_media else ():
            # An image's tokens all see each other, so samples may part only before the first.
            digest = hashlib.blake2b(item.digest.encode() + experts[item.positions].tobytes(), digest_size=8)
            keys[item.positions[item.positions < len(keys)]] = int.from_bytes(digest.digest(), signed=True)
        rows = np.hstack([part.reshape(len(keys), -1).view(np.uint8) for part in (keys, experts[: len(keys)])])
        return rows.view(f"S{rows.shape[1]}")[:, 0]

    def routes(self, spans: Sequence[Span], rows: int) -> Routes:
        """For a pass of so many rows. Padding routes freely: the rows in no span, or in that of some other sample."""
        return Routes(self.routing, [span for span in spans if span.sample in self._samples], rows, self._spec.device)

    def collect(self, routes: Routes) -> None:
        """Call this after the forward pass."""
        self._differences.append((routes.spans, routes.differs))
        if self._recorded:
            experts = routes.experts.cpu().numpy()
            for span in routes.spans:
                self._recorded[span.sample][span.positions] = experts[span.rows]

    def counts(self) -> dict[str, Tensor]:
        """The number of trained tokens whose prediction some router would have sent to other experts."""
        differs = {sample: np.zeros(len(sample.tokens), dtype=np.int8) for sample in self._samples}
        for spans, rows in self._differences:
            on_host = rows.cpu().numpy()
            for span in spans:
                differs[span.sample][span.positions] |= on_host[span.rows]
        trained = np.concatenate([own[:-1][sample.loss_mask[1:]] for sample, own in differs.items()])
        return {_MISMATCH: torch.tensor(float(self._from_all_ranks(trained).sum()))}

    def experts(self, samples: Sequence[Sample]) -> list[Experts]:
        """The experts that each sample's tokens went to. Those after the last prediction were not run, and have -1."""
        whole = {sample: self._from_all_ranks(own) for sample, own in self._recorded.items()}
        return [whole[sample] for sample in samples]

    def _from_all_ranks(self, mine: Experts) -> Experts:
        """A rank has the lowest value for the tokens and layers that it did not compute."""
        if self._ranks is None:
            return mine
        # NCCL has no 16-bit integers.
        return self._ranks.maximum(torch.from_numpy(mine).int()).cpu().numpy().astype(mine.dtype)


def with_mismatch_share(totals: dict[str, Tensor], samples: Sequence[Sample]) -> dict[str, Tensor]:
    """`totals`, in which any count of `RoutingReplay.counts` has become a share of these samples' trained tokens."""
    if _MISMATCH not in totals:
        return totals
    tokens = sum(sample.response_length for sample in set(samples))
    return totals | {_MISMATCH: totals[_MISMATCH] / max(1, tokens)}


def _check(sample: Sample, routing: Routing) -> None:
    if (experts := recorded_experts(sample)) is None:
        return
    shape = (len(sample.tokens), len(routing.layers), routing.top_k)
    if experts.shape != shape:
        problem = f"has shape {list(experts.shape)}, not {list(shape)} (tokens, layers with experts, top k)"
    elif experts.min() < -1 or experts.max() >= routing.experts:
        problem = f"names an expert outside the model's {routing.experts}"
    else:
        return
    raise InputError(f"The routed_experts of a sample of group {sample.group_id} {problem}.")
