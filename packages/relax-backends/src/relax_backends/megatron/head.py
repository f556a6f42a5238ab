"""Vocabulary-parallel log-probs and entropy. The logits are never gathered across the tensor-parallel ranks."""

import torch
from torch import Tensor
from torch.distributed import ProcessGroup

from relax_backends.kernels.reference import Kernels
from relax_backends.megatron.library import tensor_parallel
from relax_backends.megatron.micro_batch import MicroBatch
from relax_backends.trainer.head import score_hidden


def score_vocab_parallel(
    hidden: Tensor, weight: Tensor, targets: Tensor, temperature: float, vocabulary: int, group: ProcessGroup
) -> tuple[Tensor, Tensor]:
    """`score_hidden` with this rank's rows of the head. The ranks' gradients of `hidden` must then be summed."""
    if group.size() == 1:
        log_probs, entropy, _ = score_hidden(Kernels(), hidden, weight, targets, temperature)
        return log_probs, entropy
    first = group.rank() * len(weight)
    if first + len(weight) > vocabulary:
        weight = weight[: vocabulary - first]
    local = (targets - first).clamp(0, len(weight) - 1)
    # Each rank scores as if its rows were the whole vocabulary, and the log-sum-exps give each shard's probability.
    log_probs, entropy, logsumexps = (
        _all_gather(values, group) for values in score_hidden(Kernels(), hidden, weight, local, temperature)
    )
    log_mass = logsumexps.log_softmax(0)
    owners = targets // -(-vocabulary // group.size())
    return (log_probs + log_mass).gather(0, owners[None])[0], (log_mass.exp() * (entropy - log_mass)).sum(0)


def gather_context_parallel(values: Tensor, batch: MicroBatch, context: ProcessGroup) -> Tensor:
    """Gather the values of this context-parallel rank's targets into one for each trained token of the micro-batch."""
    if context.size() == 1:
        return values
    return _all_reduce(values.new_zeros(batch.trained).index_copy(0, batch.target_indices, values), context)


def _all_gather(values: Tensor, group: ProcessGroup) -> Tensor:
    rows = [values if rank == group.rank() else torch.zeros_like(values) for rank in range(group.size())]
    return _all_reduce(torch.stack(rows), group)


def _all_reduce(values: Tensor, group: ProcessGroup) -> Tensor:
    """Every rank goes on to compute the same loss, so each keeps the gradient of its own term and sends none."""
    total: Tensor = tensor_parallel.reduce_from_tensor_model_parallel_region(values, group=group)
    return total
