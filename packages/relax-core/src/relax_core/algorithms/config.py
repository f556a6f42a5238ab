"""The settings of the objective."""

from typing import Literal, Self

from pydantic import Field, model_validator

from relax_core.settings import Settings

KlEstimator = Literal["k1", "k2", "k3", "low_var_kl"]
Divergence = Literal["reverse_kl", "forward_kl", "jsd"]
CRITIC_SETTINGS = ("gamma", "lambd", "value_clip", "critic_load", "critic_lr", "num_critic_only_steps")


class AlgorithmConfig(Settings):
    """Algorithm"""

    advantage_estimator: str = "grpo"
    """grpo, dapo, dr_grpo, gspo, sapo, cispo, dppo, gdpo, rloo, reinforce_plus_plus, reinforce_plus_plus_baseline,
    ppo, or a name that one of --plugins registers."""
    plugins: tuple[str, ...] = ()
    """Modules or .py files that every worker imports first, to register algorithms, roles or backends."""
    algorithm_options: dict[str, float] = Field(default_factory=dict)
    """Numbers that your own algorithm reads, as a JSON object."""
    disable_grpo_std_normalization: bool = False
    """Subtract the group's mean reward without dividing by its standard deviation."""
    batch_std_normalization: bool = False
    """Divide the advantages by their standard deviation over the step, in which each response counts once."""
    normalize_advantages: bool = False
    """Bring the advantages of a step's tokens to mean 0 and standard deviation 1."""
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
    dppo_mask_low: float = Field(0.2, ge=0)
    """DPPO drops a token with a negative advantage once its probability has fallen by more than this."""
    dppo_mask_high: float = Field(0.2, ge=0)
    """DPPO drops a token with a positive advantage once its probability has risen by more than this."""
    dppo_kl_coef: float = Field(1e-3, ge=0)
    """Weight of DPPO's squared log-ratio to the engine."""
    loss_aggregation: Literal["sample", "prompt", "token", "constant"] | None = None
    """Average the tokens' losses within each sample, within each prompt's group, or all at once. constant divides
    each sample's sum by --rollout-max-response-len. Unset: the estimator's way, which for most is sample."""
    calculate_per_token_loss: bool = False
    """Average the loss over all the step's tokens: --loss-aggregation token, whatever the estimator's default."""
    mask_truncated_completions: bool = False
    """Leave responses that hit a length limit out of the loss. Their rewards still count in the baseline."""
    overlong_penalty_factor: float = Field(0.0, ge=0)
    """DAPO's length penalty at the response limit. It rises from 0 across --overlong-buffer-len."""
    overlong_buffer_len: int | None = Field(None, gt=0)
    """Tokens before the response limit at which the length penalty starts. Unset: a fifth of the limit."""
    use_kl_loss: bool = False
    """Measure the KL to the reference model even while --kl-loss-coef is 0."""
    kl_loss_coef: float = Field(0.0, ge=0)
    """Weight of the KL to the reference model in the loss."""
    kl_coef: float = Field(0.0, ge=0)
    """Weight of a response's summed KL, by the k1 estimator, subtracted from its reward."""
    kl_loss_type: KlEstimator = "k1"
    """The estimator of the KL in the loss and in train/kl."""
    use_unbiased_kl: bool = False
    """Multiply the KL term by the probability ratio."""
    ref_update_interval: int | None = Field(None, gt=0)
    """The reference model takes the policy's weights after every this many steps. Unset: it never changes."""
    entropy_coef: float = 0.0
    """Weight of the entropy bonus."""
    use_rollout_logprobs: bool = False
    """Take the engine's log-probs as the old policy's instead of the trainer's own."""
    use_tis: bool = False
    """Truncated importance sampling: correct for the gap between engine and trainer. On in bfloat16, and with
    --max-staleness."""
    tis_clip: float = Field(2.0, gt=0)
    """The largest importance weight."""
    tis_clip_low: float = Field(0.0, ge=0)
    """The smallest importance weight."""
    tis_level: Literal["token", "sequence", "geometric"] = "token"
    """The importance weight is each token's own ratio, the product of a sample's, or their geometric mean."""
    tis_mode: Literal["clip", "mask"] = "clip"
    """An importance weight beyond --tis-clip-low or --tis-clip is set to that bound, or to 0."""
    use_opsm: bool = False
    """Off-policy sequence masking: drop a response with a negative advantage once it has become much less likely."""
    opsm_delta: float = Field(1e-4, ge=0)
    """How far its mean log-prob may fall below the old policy's."""
    use_routing_replay: bool = False
    """Mixture of experts: in all of a step's updates, send each token to the experts that the old policy chose."""
    use_rollout_routing_replay: bool = False
    """Mixture of experts: send each token to the experts that the engine chose, in the old policy's pass too."""
    gamma: float = Field(1.0, ge=0, le=1)
    """The discount for each sampled token, in PPO and REINFORCE++."""
    lambd: float = Field(1.0, ge=0, le=1)
    """GAE's lambda. Lower values trust the critic more."""
    value_clip: float = Field(0.2, gt=0)
    """How far a step's updates may move a value before its loss is clipped."""
    critic_load: str | None = None
    """The model that the critic begins as, under a new value head. Unset: --hf-checkpoint."""
    critic_lr: float | None = Field(None, ge=0)
    """The critic's peak learning rate. Unset: --lr."""
    num_critic_only_steps: int = Field(0, ge=0)
    """Steps at the start in which only the critic learns."""
    use_opd: bool = False
    """On-policy distillation. Naming a teacher turns it on."""
    opd_teacher_load: str | None = None
    """The teacher: a model with the policy's tokenizer, by its name on the hub or its folder."""
    opd_teacher_url: str | None = Field(None, pattern=r"^https?://\S+$")
    """A running SGLang server as the teacher."""
    opd_kl_coef: float = Field(1.0, ge=0)
    """Weight of each token's KL to the teacher, subtracted from its advantage, or added to its loss with top-k."""
    opd_log_prob_top_k: int = Field(0, ge=0)
    """Compare the two models on the teacher's k likeliest tokens, and on the rest as one. 0: on the sampled token."""
    opd_kl_type: Divergence = "reverse_kl"
    """The divergence of top-k distillation. reverse_kl is KL(policy || teacher)."""
    opd_only_reward: bool = False
    """Learn from the teacher alone. A reward, if there is one, is only logged."""

    @property
    def distills(self) -> bool:
        return bool(self.opd_teacher_load or self.opd_teacher_url)

    @property
    def clip_range(self) -> tuple[float, float]:
        return 1 - self.eps_clip, 1 + (self.eps_clip if self.eps_clip_high is None else self.eps_clip_high)

    @property
    def has_kl_term(self) -> bool:
        return self.use_kl_loss or self.kl_loss_coef > 0 or self.kl_coef > 0

    @model_validator(mode="after")
    def _check_objective(self) -> Self:
        if self.kl_coef and self.kl_loss_coef:
            raise ValueError("kl_coef and kl_loss_coef would count the KL twice. Set one of them.")
        if self.use_tis and self.use_rollout_logprobs:
            raise ValueError("use_tis has nothing to correct under use_rollout_logprobs. Set one of them.")
        if self.opd_teacher_load and self.opd_teacher_url:
            raise ValueError("opd_teacher_load and opd_teacher_url name two teachers. Set one of them.")
        if self.opd_kl_type != "reverse_kl" and not self.opd_log_prob_top_k:
            raise ValueError(f"opd_kl_type {self.opd_kl_type} needs --opd-log-prob-top-k, such as 32.")
        wants_teacher = self.use_opd or self.opd_only_reward or self.opd_kl_coef != 1 or self.opd_log_prob_top_k
        if wants_teacher and not self.distills:
            raise ValueError("Distillation needs a teacher. Set --opd-teacher-load or --opd-teacher-url.")
        if self.tis_clip_low > self.tis_clip:
            raise ValueError(f"tis_clip_low ({self.tis_clip_low}) is above tis_clip ({self.tis_clip}).")
        return self
