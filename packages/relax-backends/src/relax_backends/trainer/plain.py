"""The trainer's forward pass on the plain path, through the model's own attention and head."""

from collections.abc import Sequence

import torch
from torch import Tensor

from relax_backends.kernels.tables import to_device
from relax_backends.model.policy import Policy
from relax_backends.model.spec import ModelSpec
from relax_backends.trainer import packing
from relax_backends.trainer.head import score_logits
from relax_backends.trainer.packing import model_input, predicting
from relax_core import Sample


def pack_for_ranks(
    spec: ModelSpec, samples: Sequence[Sample], ranks: int, token_budget: int, max_samples: int | None
) -> list[list[list[Sample]]]:
    """Each rank's micro-batches. All have equally many, so some may be empty."""
    return packing.pack_for_ranks(samples, ranks, token_budget, 1)


def score(policy: Policy, samples: Sequence[Sample], temperature: float) -> tuple[Tensor, Tensor]:
    """The log-probs and entropies of the trained tokens."""
    # Use the model's own logits, since some families scale or cap them.
    (sample,), device = samples, policy.spec.device
    tokens = to_device(model_input(sample), device)[None]
    logits = policy.module(input_ids=tokens, attention_mask=torch.ones_like(tokens), use_cache=False).logits
    targets = to_device(sample.tokens[sample.loss_mask], device)
    return score_logits(logits[0, to_device(predicting(sample), device)], targets, temperature)


def head_inputs(policy: Policy, samples: Sequence[Sample]) -> Tensor:
    """[trained tokens, hidden]: what the head predicts each from."""
    (sample,), device = samples, policy.spec.device
    tokens = to_device(model_input(sample), device)[None]
    found: list[Tensor] = []
    with policy.module.get_output_embeddings().register_forward_pre_hook(lambda _, inputs: found.extend(inputs)):
        policy.module(input_ids=tokens, attention_mask=torch.ones_like(tokens), use_cache=False)
    return found[0][0, to_device(predicting(sample), device)]
