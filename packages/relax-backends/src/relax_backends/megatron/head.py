"""Log-probs and entropy over a vocabulary that the tensor-parallel ranks share. Logits never leave their rank."""

import torch
from torch import Tensor
from torch.distributed import ProcessGroup

from relax_backends.megatron.library import tensor_parallel
from relax_backends.megatron.micro_batch import MicroBatch
from relax_backends.trainer.head import score_hidden, score_with_normaliser


def score_shared(
    hidden: Tensor, weight: Tensor, targets: Tensor, temperature: float, vocabulary: int, group: ProcessGroup
) -> tuple[Tensor, Tensor]:
    """`score_hidden` with this rank's rows of the head. The gradient of `hidden` is this rank's term of a sum."""
    if group.size() == 1:
        return score_hidden(hidden, weight, targets, temperature)
    first = group.rank() * len(weight)
    if first + len(weight) > vocabulary:
        weight = weight[: vocabulary - first]
    local = (targets - first).clamp(0, len(weight) - 1)
    # Each rank scores as if its rows were the whole vocabulary, and the normalisers give each part's probability.
    log_probs, entropy, normalisers = (
        _stacked(values, group) for values in score_with_normaliser(hidden, weight, local, temperature)
    )
    log_mass = normalisers.log_softmax(0)
    holders = targets // -(-vocabulary // group.size())
    return (log_probs + log_mass).gather(0, holders[None])[0], (log_mass.exp() * (entropy - log_mass)).sum(0)


def whole_samples(values: Tensor, batch: MicroBatch, context: ProcessGroup) -> Tensor:
    """From a value for each of this rank's targets to one for each trained token of the micro-batch."""
    if context.size() == 1:
        return values
    return _summed(values.new_zeros(batch.trained).index_copy(0, batch.places, values), context)


def _stacked(values: Tensor, group: ProcessGroup) -> Tensor:
    rows = [values if rank == group.rank() else torch.zeros_like(values) for rank in range(group.size())]
    return _summed(torch.stack(rows), group)


def _summed(values: Tensor, group: ProcessGroup) -> Tensor:
    """Every rank goes on to compute the same loss, so each keeps the gradient of its own term and sends none."""
    total: Tensor = tensor_parallel.reduce_from_tensor_model_parallel_region(values, group=group)
    return total
