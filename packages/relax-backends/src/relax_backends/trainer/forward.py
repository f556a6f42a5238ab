"""The torch forward pass: log-probs and entropies of each sample's trained tokens."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from relax_backends.config import TrainerConfig
from relax_backends.kernels.tables import to_device
from relax_backends.model.media_tokens import media_problem, rotary_positions
from relax_backends.model.policy import Policy
from relax_backends.model.prefix_tree import PrefixTree
from relax_backends.model.spec import ModelSpec
from relax_backends.model.tree_pass import ROOT, Prefix, TreePass
from relax_backends.trainer import packing, plain
from relax_backends.trainer.head import score_hidden
from relax_backends.trainer.offload import Offload
from relax_backends.trainer.packing import Part, SharedPrefix, input_keys, predicting
from relax_backends.trainer.routing_replay import RoutingReplay, Span
from relax_backends.trainer.scoring import Extra, Scores, Scoring, aligned, aligned_with_top
from relax_core import Experts, Floats, InputError, Integers, Sample, TokenSets, TopLogProbs


class TorchForward:
    """Implements `LogProbModel`."""

    _is_policy = False
    """Only the policy follows its samples' experts and sampling masks. Any other model ignores them."""

    def __init__(self, policy: Policy, config: TrainerConfig) -> None:
        self._policy = policy
        self._device = policy.spec.device
        self._token_budget = config.token_budget(self._device.type)
        self._max_samples = config.micro_batch_size
        self._offload = Offload()

    def log_probs(self, samples: Sequence[Sample], temperature: float) -> list[Floats]:
        return self._log_probs(samples, temperature, self._replay(samples))

    def log_probs_and_experts(
        self, samples: Sequence[Sample], temperature: float
    ) -> tuple[list[Floats], list[Experts]]:
        replay = RoutingReplay(self._policy.spec, samples, None, records=True)
        return self._log_probs(samples, temperature, replay), replay.experts(samples)

    def top_log_probs(
        self, samples: Sequence[Sample], temperature: float, k: int
    ) -> tuple[list[Floats], list[TopLogProbs]]:
        return aligned_with_top(samples, self._results(samples, Scoring(temperature, top_k=k), self._replay(samples)))

    def _replay(self, samples: Sequence[Sample]) -> RoutingReplay | None:
        return RoutingReplay.if_recorded(self._policy.spec, samples, None) if self._is_policy else None

    def _log_probs(self, samples: Sequence[Sample], temperature: float, replay: RoutingReplay | None) -> list[Floats]:
        scoring = Scoring.for_log_probs(temperature, is_policy=self._is_policy)
        return aligned(samples, self._results(samples, scoring, replay))

    @torch.no_grad()
    def _results(self, samples: Sequence[Sample], scoring: Scoring, replay: RoutingReplay | None) -> list[Floats]:
        scored = self.micro_batches(samples, scoring, replay)
        found = scoring.by_sample(samples, [(batch, scoring.result(batch, own)) for batch, own in scored if batch])
        return [found[sample] for sample in samples]

    def micro_batches(
        self, samples: Sequence[Sample], scoring: Scoring, replay: RoutingReplay | None = None
    ) -> Iterator[tuple[list[Sample], Scores]]:
        """Each micro-batch's samples, with the scores of their trained tokens.

        To train, run each backward pass before taking the next micro-batch, and exhaust the iterator: the backward
        pass of a shared prefix runs after the last micro-batch that uses it.
        """
        self._offload.require_awake()
        scored, limits = scored_samples(self._policy.spec, samples), (self._token_budget, self._max_samples)
        if not self._policy.is_fast:
            return self._run(plain.pack_for_ranks(self._policy.spec, scored, 1, *limits)[0], scoring, ROOT)
        parts = packing.pack_with_shared_prefixes(scored, *limits, replay.keys if replay else input_keys)
        return self._run(parts, scoring, ROOT, replay)

    def _run(
        self, parts: Sequence[Part], scoring: Scoring, prefix: Prefix, replay: RoutingReplay | None = None
    ) -> Iterator[tuple[list[Sample], Scores]]:
        for part in parts:
            if isinstance(part, SharedPrefix):
                longer = self._extend(prefix, part, replay)
                yield from self._run(part.parts, scoring, longer, replay)
                longer.backward()
            else:
                yield part, self._score(part, scoring.temperature, scoring.extra(part), prefix, replay)

    def _extend(self, prefix: Prefix, part: SharedPrefix, replay: RoutingReplay | None) -> Prefix:
        tree = self._tree([input_keys(part.sample)[: part.length]])
        forward_pass = TreePass(self._policy.spec, self._policy.kernels, tree, prefix, keeps_states=True)
        with self._replaying(replay, forward_pass, dict.fromkeys(part.samples, tree.paths[0])):
            self._hidden_states(forward_pass, [part.sample])
        return Prefix(part.length, forward_pass.take_states())

    def _tree(self, sequences: Sequence[Integers], keys: Sequence[NDArray[Any]] | None = None) -> PrefixTree:
        return PrefixTree(sequences, bidirectional_media=self._policy.spec.has_bidirectional_media, keys=keys)

    @contextmanager
    def _replaying(
        self, replay: RoutingReplay | None, forward_pass: TreePass, paths: Mapping[Sample, Integers]
    ) -> Iterator[None]:
        """Around a forward pass. `paths` has the node of each of a sample's tokens, those of the prefix included."""
        if replay is None:
            yield
            return
        start = int(forward_pass.nodes[0])
        spans = [Span(sample, np.arange(start, len(path)), path[start:] - start) for sample, path in paths.items()]
        forward_pass.routes = routes = replay.routes(spans, self._policy.kernels.padded(len(forward_pass.nodes)))
        yield
        replay.collect(routes)

    def _score(
        self,
        samples: list[Sample],
        temperature: float,
        extra: Extra,
        prefix: Prefix = ROOT,
        replay: RoutingReplay | None = None,
    ) -> Scores:
        # Greedy log-probs are unscaled, as in the engine.
        if self._policy.is_fast:
            return self._score_tree(samples, temperature or 1.0, extra, prefix, replay)
        return self._score_plain(samples, temperature or 1.0, extra)

    def _score_tree(
        self, samples: list[Sample], temperature: float, extra: Extra, prefix: Prefix, replay: RoutingReplay | None
    ) -> Scores:
        tree = self._tree(list(map(input_keys, samples)), list(map(replay.keys, samples)) if replay else None)
        forward_pass = TreePass(self._policy.spec, self._policy.kernels, tree, prefix)
        with self._replaying(replay, forward_pass, dict(zip(samples, tree.paths, strict=True))):
            hidden = self._hidden_states(forward_pass, samples)
        nodes = np.concatenate([path[predicting(sample)] for sample, path in zip(samples, tree.paths, strict=True)])
        targets = np.concatenate([sample.tokens[sample.loss_mask] for sample in samples])
        # Samples with a shared prefix repeat some (node, target) pairs, and each pair is scored only once.
        pairs, pair_of_token = np.unique(np.stack([nodes, targets]), axis=1, return_inverse=True)
        padding = (0, self._policy.kernels.padded(pairs.shape[1]) - pairs.shape[1])
        rows, wanted = (self._tensor(np.pad(part, padding)) for part in (pairs[0] - prefix.length, pairs[1]))
        if isinstance(extra, TokenSets):
            extra = extra._replace(rows=pair_of_token.ravel()[extra.rows])
        scores = self._head(hidden.index_select(0, rows), wanted, temperature, extra)
        spread, by_pair = self._tensor(pair_of_token.ravel()), 2 if isinstance(extra, TokenSets) else len(scores)
        return *(values.index_select(0, spread) for values in scores[:by_pair]), *scores[by_pair:]

    def _hidden_states(self, forward_pass: TreePass, samples: Sequence[Sample]) -> Tensor:
        """[nodes after the prefix, hidden] for the tree of `samples`."""
        spec, tree, new = self._policy.spec, forward_pass.tree, forward_pass.nodes
        positions: Integers | Floats = tree.positions
        if media := [item for sample in samples for item in sample.media]:
            positions = tree.merge([rotary_positions(spec, sample.tokens, sample.media) for sample in samples])
        return self._policy.backbone.hidden_states(tree.tokens[new], positions.take(new, axis=-1), forward_pass, media)

    def _head(self, hidden: Tensor, targets: Tensor, temperature: float, extra: Extra) -> Scores:
        policy, weight = self._policy, self._policy.module.lm_head.weight
        return score_hidden(policy.kernels, hidden, weight, targets, temperature, policy.spec.logit_cap, extra)[0]

    def _score_plain(self, samples: list[Sample], temperature: float, extra: Extra) -> Scores:
        return plain.score(self._policy, samples, temperature, extra)

    def _tensor(self, array: Integers) -> Tensor:
        return to_device(np.ascontiguousarray(array), self._device)


def scored_samples(spec: ModelSpec, samples: Sequence[Sample]) -> list[Sample]:
    """Validate the samples, and return those that have a trained token."""
    for sample in samples:
        if problem := media_problem(spec, len(sample.tokens), sample.media):
            raise InputError(f"A sample of group {sample.group_id} {problem}.")
    scored = [sample for sample in samples if sample.response_length]
    if any(sample.loss_mask[0] for sample in scored):
        raise ValueError("A sample's first token is masked in, but no token comes before it to predict it from.")
    return scored
