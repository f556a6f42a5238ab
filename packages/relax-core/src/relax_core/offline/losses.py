"""The losses of SFT and DPO, for an update or for held-out rows."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING

import numpy as np

from relax_core.errors import RunError
from relax_core.metrics import Metrics
from relax_core.sample import Floats, Sample, sampled_values

if TYPE_CHECKING:
    from torch import Tensor

    from relax_core.job_config import JobConfig

CHOSEN, REJECTED = 0, 1
"""The `trajectory_id` of a pair's sides."""


class SftLoss:
    """Implements `Loss`: cross-entropy, averaged over all of the update's tokens, or else over each row first."""

    temperature = 1.0

    def __init__(self, samples: Sequence[Sample], *, per_token: bool) -> None:
        self._row_tokens: Counter[int] = Counter()
        for sample in samples:
            self._row_tokens[sample.group_id] += sample.response_length
        self._per_token, self.diagnostic_count = per_token, self._row_tokens.total()
        self.count = self.diagnostic_count if per_token else len(self._row_tokens)
        """What the loss is a mean of."""

    def __call__(
        self, samples: Sequence[Sample], log_probs: Tensor, entropy: Tensor
    ) -> tuple[Tensor, dict[str, Tensor]]:
        weights = [1 if self._per_token else 1 / self._row_tokens[sample.group_id] for sample in samples]
        loss = -(log_probs * _for_tokens(samples, weights, log_probs).to(log_probs.dtype)).sum() / self.count
        return loss, {"entropy": entropy.detach().sum() / self.diagnostic_count}


class DpoLoss:
    """Implements `Loss`: DPO (Rafailov et al., 2023), averaged over the update's pairs.

    A side's implicit reward is beta times its summed log-ratio to the reference. A micro-batch holds whole pairs.
    """

    temperature = 1.0

    def __init__(self, samples: Sequence[Sample], *, beta: float) -> None:
        self._beta, self._sizes = beta, Counter(sample.group_id for sample in samples)
        self.count = self.diagnostic_count = len(self._sizes)

    def __call__(
        self, samples: Sequence[Sample], log_probs: Tensor, entropy: Tensor
    ) -> tuple[Tensor, dict[str, Tensor]]:
        import torch

        present = Counter(sample.group_id for sample in samples)
        if any(size != self._sizes[pair] for pair, size in present.items()):
            raise RunError("DPO needs a trainer that puts the samples of one `pair_id` in the same micro-batch.")
        rows = {pair: row for row, pair in enumerate(present)}
        sides = _for_tokens(samples, [2 * rows[s.group_id] + s.trajectory_id for s in samples], log_probs)
        reference = torch.from_numpy(sampled_values(samples, "ref_log_probs")).to(log_probs, non_blocking=True)
        rewards = self._beta * log_probs.new_zeros(2 * len(rows)).index_add(0, sides, log_probs - reference)
        chosen, rejected = rewards[CHOSEN::2], rewards[REJECTED::2]
        margin = chosen - rejected
        # A tie counts as half, so a policy that is still the reference scores 0.5.
        accuracy = (margin.sign() + 1) / 2
        diagnostics = {"accuracy": accuracy, "margin": margin, "chosen_reward": chosen, "rejected_reward": rejected}
        loss = -torch.nn.functional.logsigmoid(margin).sum() / self.count
        return loss, {name: values.detach().sum() / self.count for name, values in diagnostics.items()}


def offline_loss(samples: Sequence[Sample], config: JobConfig, *, held_out: bool = False) -> SftLoss | DpoLoss:
    if config.loss_type == "dpo":
        return DpoLoss(samples, beta=config.dpo_beta)
    return SftLoss(samples, per_token=held_out or config.calculate_per_token_loss)


def held_out_sums(samples: Sequence[Sample], log_probs: Sequence[Floats], config: JobConfig) -> Metrics:
    """Totals that add up over batches, for `held_out_means`."""
    import torch

    loss = offline_loss(samples, config, held_out=True)
    trained = torch.from_numpy(np.concatenate([own[s.loss_mask] for s, own in zip(samples, log_probs, strict=True)]))
    value, diagnostics = loss(samples, trained, torch.zeros_like(trained))
    diagnostics.pop("entropy", None)  # A forward pass does not return it.
    sums = {name: float(mean) * loss.count for name, mean in {"loss": value, **diagnostics}.items()}
    return sums | {"count": loss.count}


def held_out_means(sums: Mapping[str, float]) -> Metrics:
    means = {name: total / sums["count"] for name, total in sums.items() if name != "count"}
    return means if "accuracy" in means else means | {"perplexity": math.exp(min(means["loss"], 700))}


def _for_tokens(samples: Sequence[Sample], values: Sequence[float], like: Tensor) -> Tensor:
    """Each sample's value, once for each of its trained tokens."""
    import torch

    repeated = np.repeat(values, [sample.response_length for sample in samples])
    return torch.from_numpy(repeated).to(like.device, non_blocking=True)
