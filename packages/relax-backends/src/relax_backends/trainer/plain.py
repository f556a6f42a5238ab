"""The trainer's micro-batches on the plain path: rows padded on the right, where no causal model can see it."""

from collections.abc import Callable, Sequence

import numpy as np
import torch
from torch import Tensor

from relax_backends.kernels.tables import to_device
from relax_backends.model.plain import short_rope_length
from relax_backends.model.policy import Policy
from relax_backends.model.spec import ModelSpec
from relax_backends.plain_memory import row_tokens
from relax_backends.trainer.packing import Agree, deal_to_ranks, inseparable, model_input, predicting
from relax_backends.trainer.plain_head import head_of
from relax_backends.trainer.scoring import Extra, Scores
from relax_core import Sample


def pack_for_ranks(
    spec: ModelSpec,
    samples: Sequence[Sample],
    ranks: int,
    token_budget: int,
    max_samples: int | None,
    *,
    agree: Agree = int,
) -> list[list[list[Sample]]]:
    """Each rank's micro-batches, of samples with similar lengths. All have equally many, so some may be empty.

    Padding counts against the budget, and takes at most a quarter of it. A longer sample or pair goes alone.
    """
    sizes = {sample: row_tokens(spec, len(model_input(sample))) for sample in samples}
    longest_first = sorted(inseparable(samples), key=lambda unit: -max(map(sizes.__getitem__, unit)))

    def fill(budget: int) -> list[list[Sample]]:
        batches: list[list[Sample]] = []
        width = padding = 0
        for unit in longest_first:
            own = [sizes[sample] for sample in unit]
            padding += width * len(unit) - sum(own)
            rows = len(batches[-1]) + len(unit) if batches else 0
            if rows and rows <= (max_samples or rows) and rows * width <= budget and padding <= token_budget // 4:
                batches[-1] += unit
            else:
                batches.append(list(unit))
                width, padding = max(own), max(own) * len(unit) - sum(own)
        return batches

    return deal_to_ranks(fill, ranks, token_budget, agree)


def score(policy: Policy, samples: Sequence[Sample], temperature: float, extra: Extra = None) -> Scores:
    head = head_of(policy)
    features = _at_trained_tokens(policy, samples, head.features)
    targets = to_device(np.concatenate([sample.tokens[sample.loss_mask] for sample in samples]), policy.spec.device)
    return head.score(features, targets, temperature, extra)


def head_inputs(policy: Policy, samples: Sequence[Sample]) -> Tensor:
    """[trained tokens, hidden]: what the head predicts each from."""
    return _at_trained_tokens(policy, samples, head_of(policy).inputs)


def _at_trained_tokens(policy: Policy, samples: Sequence[Sample], run: Callable[[Tensor], Tensor]) -> Tensor:
    """[trained tokens, features], from `run`, which takes [rows, width] to [rows, width, features].

    Each token is predicted as it was sampled. So under longrope, those within the short length get a pass that ends
    there, and the later ones another.
    """
    spec, short = policy.spec, short_rope_length(policy.spec)
    positions = [predicting(sample) for sample in samples]
    owners, columns = np.repeat(np.arange(len(samples)), [len(each) for each in positions]), np.concatenate(positions)
    passes = [columns < short, columns >= short] if short < spec.context_length else [columns >= 0]
    found = []
    for chosen in passes:
        if not chosen.any() and policy.world_size == 1:  # Under FSDP, every rank must make every pass.
            continue
        members, rows = np.unique(owners[chosen], return_inverse=True)
        width = columns[chosen].max(initial=0) + 1
        inputs = [samples[member].tokens[:width] for member in members] or [samples[0].tokens[:1]]
        tokens = np.stack([np.pad(row, (0, width - len(row)), "edge") for row in inputs])
        features = run(to_device(tokens, spec.device)).flatten(0, 1)
        found.append(features.index_select(0, to_device(rows * width + columns[chosen], spec.device)))
    if len(found) == 1:
        return found[0]
    order = np.argsort(np.concatenate([np.flatnonzero(chosen) for chosen in passes]))
    return torch.cat(found).index_select(0, to_device(order, spec.device))
