"""The LM head on the plain path. It is taken out of the model's forward pass, so that logits come in chunks."""

from dataclasses import dataclass
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from relax_backends.model.linear import FastLinear
from relax_backends.model.policy import Policy
from relax_backends.trainer.chosen_logits import Cells
from relax_backends.trainer.head import chunk_rows, score_hidden, score_logits
from relax_backends.trainer.scoring import Extra, Scores
from relax_core import TokenSets

_TINY, _HUGE = 2.0**-10, 2.0**24


@dataclass(frozen=True)
class _Finish:
    """What a model does to its head's output: it keeps `size` logits, multiplies them, and may cap them softly."""

    size: int
    scale: float
    cap: float | None

    def __call__(self, logits: Tensor) -> Tensor:
        logits = logits[..., : self.size] * self.scale
        return logits if self.cap is None else torch.tanh(logits / self.cap) * self.cap


class PlainHead:
    """Each family names its scale and cap in its own way, so the first pass finds them by feeding known logits.

    A model that does anything else to them computes its own logits, at every position.
    """

    def __init__(self, policy: Policy) -> None:
        self._module, self._device = policy.module, policy.spec.device
        self._head = policy.module.get_output_embeddings()
        self._finish: _Finish | None = None
        self._is_separable = self._head is not None

    def inputs(self, tokens: Tensor) -> Tensor:
        """[rows, width, hidden]: what the head is given."""
        return self._without_head(tokens)[0][0]

    def features(self, tokens: Tensor) -> Tensor:
        """[rows, width, features] for `score`: the head's inputs, or else the model's logits."""
        if self._finish:
            return self.inputs(tokens)
        if self._is_separable:
            with self._head.register_forward_hook(lambda _, __, output: _known_logits(output)):
                given, logits = self._without_head(tokens)
            if len(given) == 1 and given[0].shape[:-1] == tokens.shape:
                self._finish = _fit(_known_logits(self._head.weight[:, 0]), logits.flatten().float())
            if self._finish:
                return given[0]
            self._is_separable = False
        return self._logits(tokens)

    def score(self, features: Tensor, targets: Tensor, temperature: float, extra: Extra = None) -> Scores:
        """`features` is [tokens, features], and `targets` is [tokens]."""
        head, finish = self._head, self._finish
        is_matmul = type(head) is FastLinear and head.bias is None
        if is_matmul and finish and finish.size == head.out_features:
            temperature, cap = temperature / finish.scale, (finish.cap or 0) / finish.scale
            hidden = features.to(head.weight.dtype)
            return score_hidden(head.kernels, hidden, head.weight, targets, temperature, cap, extra)[0]

        vocabulary = finish.size if finish else features.shape[1]
        rows = chunk_rows(vocabulary, "reference", self._device.type)
        wanted = Cells(extra, len(targets), vocabulary, rows, self._device) if isinstance(extra, TokenSets) else extra

        def score_chunk(index: int, chunk: Tensor, own: Tensor) -> Scores:
            logits = finish(head(chunk.to(head.weight.dtype))) if finish else chunk
            return score_logits(
                logits, own, temperature, wanted.chunks[index] if isinstance(wanted, Cells) else wanted
            )

        chunks = [
            checkpoint(score_chunk, index, *chunk, use_reentrant=False, preserve_rng_state=False)
            for index, chunk in enumerate(zip(features.split(rows), targets.split(rows), strict=True))
        ]
        scores = tuple(map(torch.cat, zip(*chunks, strict=True)))
        return (*scores[:2], wanted.entries(scores[2])) if isinstance(wanted, Cells) else scores

    def _without_head(self, tokens: Tensor) -> tuple[list[Tensor], Tensor]:
        """What the head was given in each call, and the model's logits when the head sees only the first token."""
        given: list[Tensor] = []

        def divert(_: nn.Module, inputs: tuple[Tensor, ...]) -> Any:
            given.append(inputs[0])
            return inputs[0][:1, :1].detach()

        with self._head.register_forward_pre_hook(divert):
            return given, self._logits(tokens)

    def _logits(self, tokens: Tensor) -> Tensor:
        logits: Tensor = self._module(input_ids=tokens, attention_mask=torch.ones_like(tokens), use_cache=False).logits
        return logits


_HEADS: WeakKeyDictionary[Policy, PlainHead] = WeakKeyDictionary()


def head_of(policy: Policy) -> PlainHead:
    if policy not in _HEADS:
        _HEADS[policy] = PlainHead(policy)
    return _HEADS[policy]


def _known_logits(like: Tensor) -> Tensor:
    """A tiny one shows the scale, a huge one the cap, and the rest whether those two explain the model."""
    known = torch.linspace(-30, 30, like.shape[-1], device=like.device)
    known[:2] = torch.tensor([_TINY, _HUGE])
    return known.expand(like.shape).clone()


def _fit(known: Tensor, logits: Tensor) -> _Finish | None:
    tiny, huge = logits[:2].tolist()
    finish = _Finish(len(logits), tiny / _TINY, huge if huge < tiny / _TINY * _HUGE / 2 else None)
    fits = finish.scale > 0 and len(logits) <= len(known) and torch.allclose(finish(known), logits, 1e-5, 1e-6)
    return finish if fits else None
