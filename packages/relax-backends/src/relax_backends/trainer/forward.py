"""The torch forward pass: log-probs and entropies of each sample's trained tokens."""

from collections.abc import Iterator, Mapping, Sequence

import numpy as np
import torch
from torch import Tensor

from relax_backends.config import TrainerConfig
from relax_backends.hardware import has_kernels
from relax_backends.model.media_tokens import media_problem, rotary_positions
from relax_backends.model.policy import Policy
from relax_backends.model.prefix_tree import PrefixTree
from relax_backends.model.spec import ModelSpec
from relax_backends.model.tree_attention import SparseAttention, TreeAttention, to_device
from relax_backends.trainer import packing
from relax_backends.trainer.head import score_hidden, score_logits
from relax_backends.trainer.offload import Offload
from relax_backends.trainer.packing import Part, SharedPrefix, input_keys, model_input, predicting
from relax_core import Floats, InputError, Integers, Sample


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


class TorchForward:
    """Implements `LogProbModel`."""

    def __init__(self, policy: Policy, config: TrainerConfig) -> None:
        self._policy = policy
        self._device = policy.spec.device
        self._token_budget = config.token_budget(self._device.type)
        self._max_samples = config.micro_batch_size if policy.is_fast else 1
        self._offload = Offload(pinned=config.pinned_offload and has_kernels(self._device))
        self._sparse = config.sparse_attention and has_kernels(self._device)

    @torch.no_grad()
    def log_probs(self, samples: Sequence[Sample], temperature: float) -> list[Floats]:
        batches = [(batch, log_probs) for batch, log_probs, _ in self.micro_batches(samples, temperature) if batch]
        return align_log_probs(samples, batches)

    def micro_batches(
        self, samples: Sequence[Sample], temperature: float
    ) -> Iterator[tuple[list[Sample], Tensor, Tensor]]:
        """Each micro-batch's samples, with the log-probs and entropies of their trained tokens.

        To train, run each backward pass before taking the next micro-batch, and exhaust the iterator: the backward
        pass of a shared prefix runs after the last micro-batch that uses it.
        """
        self._offload.require_awake()
        pack_samples = packing.pack_with_shared_prefixes if self._policy.is_fast else packing.pack
        parts = pack_samples(scored_samples(self._policy.spec, samples), self._token_budget, self._max_samples)
        return self._run(parts, temperature, ROOT)

    def _run(
        self, parts: Sequence[Part], temperature: float, prefix: Prefix
    ) -> Iterator[tuple[list[Sample], Tensor, Tensor]]:
        for part in parts:
            if isinstance(part, SharedPrefix):
                longer = self._extend(prefix, part)
                yield from self._run(part.parts, temperature, longer)
                longer.backward()
            else:
                yield part, *self._score(part, temperature, prefix)

    def _extend(self, prefix: Prefix, part: SharedPrefix) -> Prefix:
        computed: dict[int, Tensor] = {}
        self._hidden_states(prefix, PrefixTree([input_keys(part.sample)[: part.length]]), [part.sample], computed)
        return Prefix(part.length, computed)

    def _score(self, samples: list[Sample], temperature: float, prefix: Prefix = ROOT) -> tuple[Tensor, Tensor]:
        # Greedy log-probs are unscaled, as in the engine.
        if self._policy.is_fast:
            return self._score_tree(samples, temperature or 1.0, prefix)
        return self._score_plain(samples, temperature or 1.0)

    def _score_tree(self, samples: list[Sample], temperature: float, prefix: Prefix) -> tuple[Tensor, Tensor]:
        tree = PrefixTree([input_keys(sample) for sample in samples])
        hidden = self._hidden_states(prefix, tree, samples)
        nodes = np.concatenate([path[predicting(sample)] for sample, path in zip(samples, tree.paths, strict=True)])
        targets = np.concatenate([sample.tokens[sample.loss_mask] for sample in samples])
        # Samples with a shared prefix repeat some (node, target) pairs, and each pair is scored only once.
        pairs, pair_of_token = np.unique(np.stack([nodes, targets]), axis=1, return_inverse=True)
        rows = self._tensor(pairs[0] - prefix.length)
        log_probs, entropy = self._head(hidden.index_select(0, rows), self._tensor(pairs[1]), temperature)
        spread = self._tensor(pair_of_token.ravel())
        return log_probs.index_select(0, spread), entropy.index_select(0, spread)

    def _hidden_states(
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
        return self._policy.backbone.hidden_states(tree.tokens[new], positions.take(new, axis=-1), attend, media)

    def _head(self, hidden: Tensor, targets: Tensor, temperature: float) -> tuple[Tensor, Tensor]:
        return score_hidden(hidden, self._policy.module.lm_head.weight, targets, temperature)[:2]

    def _score_plain(self, samples: list[Sample], temperature: float) -> tuple[Tensor, Tensor]:
        # Use the model's own logits, since some families scale or cap them.
        (sample,) = samples
        tokens = self._tensor(model_input(sample))[None]
        logits = self._policy.module(input_ids=tokens, attention_mask=torch.ones_like(tokens), use_cache=False).logits
        targets = self._tensor(sample.tokens[sample.loss_mask])
        return score_logits(logits[0, self._tensor(predicting(sample))], targets, temperature)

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


def align_log_probs(samples: Sequence[Sample], batches: Sequence[tuple[list[Sample], Tensor]]) -> list[Floats]:
    """Scatter the micro-batches' log-probs to their samples' token positions. Other positions get zeros."""
    aligned = {sample: np.zeros(len(sample.tokens), dtype=np.float32) for sample in samples}
    for batch, log_probs in batches:
        parts = log_probs.cpu().split([sample.response_length for sample in batch])
        for sample, part in zip(batch, parts, strict=True):
            aligned[sample][sample.loss_mask] = part.numpy()
    return [aligned[sample] for sample in samples]
