"""The whole loss of an optimizer step: the algorithm's term, KL, entropy, and the normalisers."""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence
from functools import partial
from typing import TYPE_CHECKING

import numpy as np

from relax_core.algorithms.config import AlgorithmConfig
from relax_core.algorithms.corrections import importance_weights, off_policy_mask
from relax_core.algorithms.interface import Algorithm, LossInputs, TokenLoss
from relax_core.algorithms.kl import kl_loss
from relax_core.algorithms.ppo import clipped_value_loss
from relax_core.algorithms.registry import get_algorithm
from relax_core.algorithms.set_terms import SetTerms, wanted_sets
from relax_core.config import RolloutConfig
from relax_core.errors import RunError
from relax_core.sample import Sample, Status, sampled_values
from relax_core.token_sets import TokenSets

if TYPE_CHECKING:
    from torch import Tensor


def has_gradient(sample: Sample, algorithm: Algorithm, config: AlgorithmConfig) -> bool:
    """False when every term of the loss is known to give the sample zero gradient."""
    if not sample.trainable or (config.mask_truncated_completions and sample.status is Status.TRUNCATED):
        return False
    if config.kl_loss_coef or config.entropy_coef or not algorithm.skip_zero_advantage:
        return True
    if config.opd_log_prob_top_k and config.opd_kl_coef:
        return True
    return sample.advantages is not None and bool(sample.advantages.any())


def _without_truncated(samples: Sequence[Sample]) -> list[Sample]:
    truncated = {(s.group_id, s.trajectory_id) for s in samples if s.status is Status.TRUNCATED}
    return [sample for sample in samples if (sample.group_id, sample.trajectory_id) not in truncated]


def _trajectory_weights(
    samples: Sequence[Sample], config: AlgorithmConfig
) -> tuple[dict[tuple[int, int], float], int]:
    """The weight of each token of a trajectory in the update's loss, by group and trajectory id, and a count.

    A weight times the count depends only on the trajectory's own group.
    """
    tokens: Counter[tuple[int, int]] = Counter()
    group_tokens: Counter[int] = Counter()
    for sample in samples:
        tokens[sample.group_id, sample.trajectory_id] += sample.response_length
        group_tokens[sample.group_id] += sample.response_length
    aggregation = "token" if config.calculate_per_token_loss else config.loss_aggregation or "sample"
    if aggregation == "sample":
        return {key: 1 / (count * len(tokens)) for key, count in tokens.items()}, len(tokens)
    if aggregation == "prompt":
        return {key: 1 / (group_tokens[key[0]] * len(group_tokens)) for key in tokens}, len(group_tokens)
    # Any constant serves, so a config that knows no response limit leaves the sums as they are.
    limit = config.rollout_max_response_len if isinstance(config, RolloutConfig) else 1
    total = tokens.total() if aggregation == "token" else limit * len(tokens)
    return dict.fromkeys(tokens, 1 / max(1, total)), total


class _Reduction:
    """From the losses of some of an update's tokens to their share of its loss and diagnostics.

    A forwarded sample that is not among `samples` counts only in the diagnostics.
    """

    def __init__(self, samples: Sequence[Sample], forwarded: Sequence[Sample], config: AlgorithmConfig) -> None:
        self.forwarded_tokens = sum(sample.response_length for sample in forwarded)
        self._weights, self.count = _trajectory_weights(samples, config)

    def __call__(self, samples: Sequence[Sample], terms: TokenLoss) -> tuple[Tensor, dict[str, Tensor]]:
        of_samples = [self._weights.get((sample.group_id, sample.trajectory_id), 0.0) for sample in samples]
        weights = np.repeat(of_samples, [sample.response_length for sample in samples])
        loss = (terms.loss * _tensor(weights).to(terms.loss, non_blocking=True)).sum()
        return loss, {name: value.detach().sum() / self.forwarded_tokens for name, value in terms.diagnostics.items()}


class ValueLoss:
    """Implements `Loss` for a critic, which passes its values where a policy has log-probs."""

    temperature = 1.0

    def __init__(self, samples: Sequence[Sample], config: AlgorithmConfig) -> None:
        self._config = config
        self._reduce = _Reduction(samples, samples, config)

    def __call__(
        self, samples: Sequence[Sample], log_probs: Tensor, entropy: Tensor
    ) -> tuple[Tensor, dict[str, Tensor]]:
        old_values, returns = (_column(samples, field, log_probs) for field in ("values", "returns"))
        return self._reduce(samples, clipped_value_loss(log_probs, old_values, returns, self._config))


class StepLoss:
    """Implements `Loss` for one step's trainable samples, of which only `forwarded` need to reach the trainer.

    Each sample has sampled tokens, a `reward` and `advantages`. `temperature` is the one that they were sampled at.
    """

    def __init__(self, samples: Sequence[Sample], config: AlgorithmConfig, temperature: float) -> None:
        self.temperature = temperature
        self._config = config
        self._algorithm = get_algorithm(config.advantage_estimator, config.plugins)
        trained = _without_truncated(samples) if config.mask_truncated_completions else samples
        self.with_gradient = [sample for sample in trained if has_gradient(sample, self._algorithm, config)]
        # One sample always goes through, to measure the gap between engine and trainer.
        self.forwarded = self.with_gradient or [samples[0]]
        self._reduce = _Reduction(trained, self.forwarded, config)
        self.count, self.diagnostic_count = self._reduce.count, self._reduce.forwarded_tokens
        """What the loss and the diagnostics are means of."""

    def token_sets(self, samples: Sequence[Sample]) -> TokenSets | None:
        return wanted_sets(samples, self._config)

    def __call__(
        self, samples: Sequence[Sample], log_probs: Tensor, entropy: Tensor, set_log_probs: Tensor | None = None
    ) -> tuple[Tensor, dict[str, Tensor]]:
        sets = SetTerms.of(samples, set_log_probs, self._config)
        inputs = sets.with_reference(self._gather(samples, sets.renormalised(log_probs), entropy))
        return self._reduce(samples, self._token_loss(inputs, sets))

    def _token_loss(self, inputs: LossInputs, sets: SetTerms) -> TokenLoss:
        config = self._config
        policy = self._algorithm.loss(inputs, config)
        _check_terms(policy, inputs.log_probs, config.advantage_estimator)
        loss = policy.loss
        diagnostics = {
            **policy.diagnostics,
            "entropy": inputs.entropy,
            "logprob_gap": (inputs.log_probs - inputs.rollout_log_probs).abs(),
        }
        if config.use_tis:
            weights, outside = importance_weights(inputs, config)
            diagnostics |= {"tis_weight": weights, "tis_clip_fraction": outside.float()}
            loss = loss * weights
        if config.use_opsm:
            dropped = off_policy_mask(inputs, config)
            diagnostics["opsm_fraction"] = dropped.float()
            loss = loss.masked_fill(dropped, 0)
        if config.has_kl_term:
            diagnostics["kl"] = kl_loss(sets.for_kl(inputs), config)
            loss = loss + config.kl_loss_coef * diagnostics["kl"]
        if sets.divergence is not None:
            diagnostics["teacher_top_k_divergence"] = sets.divergence
            loss = loss + config.opd_kl_coef * sets.divergence
        if config.entropy_coef:
            loss = loss - config.entropy_coef * inputs.entropy
        if inputs.log_probs.requires_grad and not loss.requires_grad:
            raise RunError(
                f"The loss of '{config.advantage_estimator}' has no gradient. "
                "Compute it from inputs.log_probs or inputs.log_ratio, without detaching them."
            )
        return TokenLoss(loss, diagnostics)

    def _gather(self, samples: Sequence[Sample], log_probs: Tensor, entropy: Tensor) -> LossInputs:
        column = partial(_column, samples, like=log_probs)
        rollout_log_probs = column("sampler_log_probs")
        if self._config.use_rollout_logprobs or self._algorithm.ratio_to_engine:
            old_log_probs = rollout_log_probs
        elif samples[0].log_probs is not None:
            old_log_probs = column("log_probs")
        else:
            # On-policy: the weights have not moved since sampling, so this pass is the old policy's too.
            old_log_probs = log_probs.detach()
        sample_index = np.repeat(np.arange(len(samples)), [sample.response_length for sample in samples])
        return LossInputs(
            log_probs=log_probs,
            old_log_probs=old_log_probs,
            rollout_log_probs=rollout_log_probs,
            ref_log_probs=None if samples[0].ref_log_probs is None else column("ref_log_probs"),
            entropy=entropy,
            advantages=column("advantages"),
            sample_index=_tensor(sample_index).to(log_probs.device, non_blocking=True),
            samples=samples,
        )


def _check_terms(terms: object, log_probs: Tensor, algorithm: str) -> None:
    from torch import Tensor

    if not isinstance(terms, TokenLoss):
        raise RunError(f"The loss of '{algorithm}' returned a {type(terms).__name__}. Return TokenLoss(loss).")
    if taken := terms.diagnostics.keys() & {"loss", "grad_norm", "lr"}:
        raise RunError(f"The trainer logs '{taken.pop()}' itself. Give that diagnostic of '{algorithm}' another name.")
    for name, values in {"loss": terms.loss, **terms.diagnostics}.items():
        # Any other shape would broadcast, and make the result depend on the micro-batches.
        if not isinstance(values, Tensor) or values.shape != log_probs.shape:
            found = (
                f"has shape {list(values.shape)}" if isinstance(values, Tensor) else f"is a {type(values).__name__}"
            )
            raise RunError(
                f"The {name if name == 'loss' else f'diagnostic {name!r}'} of '{algorithm}' {found}. "
                f"Return a tensor with one value a token, {list(log_probs.shape)}, without reducing it."
            )


def _tensor(array: np.ndarray) -> Tensor:
    import torch

    return torch.from_numpy(array)


def _column(samples: Sequence[Sample], field: str, like: Tensor) -> Tensor:
    return _tensor(sampled_values(samples, field)).to(like, non_blocking=True)
