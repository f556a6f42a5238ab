"""The settings of the objective."""

from typing import Literal, Self

from pydantic import Field, model_validator

from relax_core.settings import Settings

KlEstimator = Literal["k1", "k2", "k3", "low_var_kl"]


class AlgorithmConfig(Settings):
    """Algorithm"""

    advantage_estimator: str = "grpo"
    """grpo, dapo, gspo, sapo, or a name that one of --plugins registers."""
    plugins: tuple[str, ...] = ()
    """Modules or .py files that every worker imports first, to register algorithms."""
    algorithm_options: dict[str, float] = Field(default_factory=dict)
    """Numbers that your own algorithm reads, as a JSON object."""
    disable_grpo_std_normalization: bool = False
    """Subtract the group's mean reward without dividing by its deviation."""
    eps_clip: float = Field(0.2, ge=0)
    """How far below 1 the probability ratio may go before it is clipped."""
    eps_clip_high: float | None = Field(None, ge=0)
    """How far above 1 it may go. Unset: --eps-clip."""
    eps_clip_c: float | None = Field(None, gt=1)
    """Dual clip: the largest ratio that counts against a negative advantage."""
    sapo_tau_pos: float = Field(1.0, gt=0)
    """SAPO's gate temperature for positive advantages."""
    sapo_tau_neg: float = Field(1.05, gt=0)
    """SAPO's gate temperature for negative advantages."""
    calculate_per_token_loss: bool = False
    """Average the loss over all the step's tokens, not over each sample and then over samples."""
    overlong_penalty_factor: float = Field(0.0, ge=0)
    """DAPO's length penalty at the response limit. It rises from 0 across --overlong-buffer-len."""
    overlong_buffer_len: int | None = Field(None, gt=0)
    """Tokens before the response limit at which the length penalty starts. Unset: a fifth of the limit."""
    use_kl_loss: bool = False
    """Measure the KL to the reference model even while --kl-loss-coef is 0."""
    kl_loss_coef: float = Field(0.0, ge=0)
    """Weight of the KL to the reference model in the loss."""
    kl_coef: float = Field(0.0, ge=0)
    """Weight of a response's summed KL, subtracted from its reward."""
    kl_loss_type: KlEstimator = "k1"
    """The KL estimator."""
    use_unbiased_kl: bool = False
    """Multiply the KL term by the probability ratio."""
    entropy_coef: float = 0.0
    """Weight of the entropy bonus."""
    use_rollout_logprobs: bool = False
    """Take the engine's log-probs as the old policy's instead of the trainer's own."""
    use_tis: bool = False
    """Truncated importance sampling: correct for the gap between engine and trainer."""
    tis_clip: float = Field(2.0, gt=0)
    """The largest importance weight."""
    tis_clip_low: float = Field(0.0, ge=0)
    """The smallest importance weight."""

    @property
    def has_kl_term(self) -> bool:
        return self.use_kl_loss or self.kl_loss_coef > 0

    @model_validator(mode="after")
    def _check_objective(self) -> Self:
        if self.kl_coef and self.kl_loss_coef:
            raise ValueError("kl_coef and kl_loss_coef would count the KL twice. Set one of them.")
        if self.use_tis and self.use_rollout_logprobs:
            raise ValueError("use_tis has nothing to correct under use_rollout_logprobs. Set one of them.")
        if self.tis_clip_low > self.tis_clip:
            raise ValueError(f"tis_clip_low ({self.tis_clip_low}) is above tis_clip ({self.tis_clip}).")
        return self
