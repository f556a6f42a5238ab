"""Vocabulary-parallel log-probs and entropy. The logits are never gathered across the tensor-parallel ranks."""

import math
from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor
from torch.distributed import ProcessGroup
from torch.nn import functional

from relax_backends.kernels.reference import Kernels
from relax_backends.kernels.tables import to_device
from relax_backends.megatron.library import tensor_parallel
from relax_backends.megatron.micro_batch import MicroBatch
from relax_backends.trainer.chosen_logits import likeliest
from relax_backends.trainer.head import score_hidden
from relax_backends.trainer.scoring import Extra, Scores
from relax_core import TokenSets


def score_vocab_parallel(
    hidden: Tensor,
    weight: Tensor,
    targets: Tensor,
    temperature: float,
    extra: Extra,
    vocabulary: int,
    group: ProcessGroup,
) -> Scores:
    """`score_hidden` with this rank's rows of the head. The ranks' gradients of `hidden` must then be summed."""
    if group.size() == 1:
        return score_hidden(Kernels(), hidden, weight, targets, temperature, extra=extra)[0]
    first, shard = group.rank() * len(weight), len(weight)
    if first + len(weight) > vocabulary:
        weight = weight[: vocabulary - first]
    local = (targets - first).clamp(0, len(weight) - 1)
    if isinstance(extra, TokenSets):
        wanted: Extra = extra._replace(tokens=extra.tokens - first)
    else:
        wanted = extra and min(extra, len(weight))
    # Each rank scores as if its rows were the whole vocabulary, and the log-sum-exps give each shard's probability.
    own, logsumexp = score_hidden(Kernels(), hidden, weight, local, temperature, extra=wanted)
    log_probs, entropy, logsumexps = (_all_gather(values, group) for values in (*own[:2], logsumexp))
    log_mass, owners = logsumexps.log_softmax(0), targets // shard
    scores = (log_probs + log_mass).gather(0, owners[None])[0], (log_mass.exp() * (entropy - log_mass)).sum(0)
    if isinstance(extra, TokenSets):
        rows, tokens = (to_device(part, hidden.device) for part in extra)
        owners = (tokens // shard).clamp(0, group.size() - 1)
        return *scores, _all_reduce(own[2].where(owners == group.rank(), 0), group) + log_mass[owners, rows]
    if extra:
        mine = likeliest(own[2][:, 0] + log_mass[group.rank(), :, None], own[2][:, 1] + first)
        mine = functional.pad(mine, (0, extra - mine.shape[2]), value=-math.inf)
        candidates, tokens = torch.cat(_all_gather(mine, group).unbind(), dim=2).unbind(1)
        best, chosen = candidates.topk(extra)
        return *scores, likeliest(best, tokens.gather(1, chosen))
    return scores


def score_context_parallel(
    score: Callable[[Extra], Scores], extra: Extra, batch: MicroBatch, context: ProcessGroup
) -> Scores:
    """From `score`, which covers this context-parallel rank's targets, to the scores of the whole micro-batch."""
    if context.size() == 1:
        return score(extra)
    places = [(batch.trained, batch.target_indices)] * 3
    if isinstance(extra, TokenSets):
        row_of_target = np.full(batch.trained, -1)
        row_of_target[batch.host_target_indices] = np.arange(len(batch.host_target_indices))
        mine = np.flatnonzero(row_of_target[extra.rows] >= 0)
        places[2] = len(extra.rows), to_device(mine, batch.targets.device)
        extra = TokenSets(row_of_target[extra.rows[mine]], extra.tokens[mine])
    return tuple(
        _all_reduce(values.new_zeros(total, *values.shape[1:]).index_copy(0, indices, values), context)
        for values, (total, indices) in zip(score(extra), places, strict=False)
    )


def _all_gather(values: Tensor, group: ProcessGroup) -> Tensor:
    rows = [values if rank == group.rank() else torch.zeros_like(values) for rank in range(group.size())]
    return _all_reduce(torch.stack(rows), group)


def _all_reduce(values: Tensor, group: ProcessGroup) -> Tensor:
    """Every rank goes on to compute the same loss, so each keeps the gradient of its own term and sends none."""
    total: Tensor = tensor_parallel.reduce_from_tensor_model_parallel_region(values, group=group)
    return total
