"""The settings that roles and the controller share."""

from typing import Self

from pydantic import Field, model_validator

from relax_core.errors import nearest_divisor
from relax_core.seams.engine import SamplingParams
from relax_core.settings import Settings
from relax_core.token_sets import MAX_SAMPLING_MASK

# Top-p alone may leave most of a flat distribution, and every set has to be stored.
_TOP_K_FOR_MASKS = 512


class RolloutConfig(Settings):
    """Batches and sampling"""

    seed: int = Field(42, ge=0)
    """Decides the order of prompts and every sampled token."""
    rollout_batch_size: int = Field(8, gt=0)
    """Prompts a step."""
    n_samples_per_prompt: int = Field(8, gt=0)
    """Responses to each prompt: the size of a group."""
    global_batch_size: int | None = Field(None, gt=0)
    """Samples an optimizer step. Unset: all of a step's, so that training is on-policy."""
    over_sampling_batch_size: int | None = Field(None, gt=0)
    """Prompts generated at a time, for a filter or --partial-rollout to choose from. Unset: --rollout-batch-size."""
    max_sampling_rounds: int = Field(10, gt=0)
    """Rounds of generation that may fill a filtered batch. After them the step trains on what there is."""
    rollout_max_response_len: int = Field(512, gt=0)
    """The most tokens in a response. The model's context may end it sooner. If the chat template has the model
    think first, the default is 8192."""
    rollout_temperature: float = Field(1.0, gt=0)
    """Sampling temperature."""
    rollout_top_p: float = Field(1.0, gt=0, le=1)
    """Sample among the likeliest tokens that add up to this probability."""
    rollout_top_k: int = Field(-1, ge=-1)
    """Sample among this many likeliest tokens. -1: all, or 512 with --keep-sampling-mask."""
    keep_sampling_mask: bool = False
    """Renormalise the policy's log-probs over the tokens that top-p and top-k left. On with either of those."""
    rollout_stop: tuple[str, ...] = ()
    """Strings that end a response. They stay in it."""
    rollout_stop_token_ids: tuple[int, ...] = ()
    """Token ids that end a response, besides the model's own and the chat template's end of turn."""
    max_staleness: int = Field(0, ge=0, le=64)
    """The most steps by which the weights that sampled a token may lag the ones that train on it."""
    partial_rollout: bool = False
    """Train on the first groups to finish of --over-sampling-batch-size, and go on with the others next step."""
    max_reward_error_share: float = Field(0.5, ge=0, le=1)
    """The run stops when a larger share of a step's rewards fails."""

    @property
    def samples_per_step(self) -> int:
        return self.rollout_batch_size * self.n_samples_per_prompt

    @property
    def updates_per_step(self) -> int:
        return self.samples_per_step // (self.global_batch_size or self.samples_per_step)

    @property
    def sampling(self) -> SamplingParams:
        needs_bound = self.keep_sampling_mask and self.rollout_top_k < 1
        return SamplingParams(
            max_new_tokens=self.rollout_max_response_len,
            temperature=self.rollout_temperature,
            top_p=self.rollout_top_p,
            top_k=_TOP_K_FOR_MASKS if needs_bound else self.rollout_top_k,
            stop=self.rollout_stop,
            stop_token_ids=self.rollout_stop_token_ids,
        )

    @staticmethod
    def sampling_mask_problem(top_p: float, top_k: int) -> str | None:
        """Why a sampler with these settings cannot be trained with its mask, or None if it can."""
        if top_p == 1 and top_k < 1:
            return "it needs --rollout-top-p or --rollout-top-k"
        if top_k == 1:
            return "with --rollout-top-k 1 every log-prob would be 0, and have no gradient"
        return f"--rollout-top-k can be at most {MAX_SAMPLING_MASK}" if top_k > MAX_SAMPLING_MASK else None

    @model_validator(mode="after")
    def _check_sampling_mask(self) -> Self:
        if self.keep_sampling_mask and (problem := self.sampling_mask_problem(self.rollout_top_p, self.rollout_top_k)):
            raise ValueError(f"keep_sampling_mask: {problem}.")
        return self

    @model_validator(mode="after")
    def _check_batches(self) -> Self:
        total, wanted = self.samples_per_step, self.global_batch_size
        if wanted and total % wanted:
            nearest = nearest_divisor(total, wanted)
            raise ValueError(
                f"global_batch_size ({wanted}) does not divide rollout_batch_size x n_samples_per_prompt "
                f"({self.rollout_batch_size} x {self.n_samples_per_prompt} = {total}). Try {nearest}."
            )
        if self.over_sampling_batch_size and self.over_sampling_batch_size < self.rollout_batch_size:
            raise ValueError(
                f"over_sampling_batch_size ({self.over_sampling_batch_size}) is smaller than "
                f"rollout_batch_size ({self.rollout_batch_size})."
            )
        if self.partial_rollout and not (self.max_staleness and self.over_sampling_batch_size):
            raise ValueError("partial_rollout needs --over-sampling-batch-size, and --max-staleness of 1 or more.")
        if "" in self.rollout_stop:
            raise ValueError("rollout_stop holds an empty string, which would end every response at once.")
        return self


class EvalConfig(Settings):
    """Evaluation"""

    eval_interval: int | None = Field(None, gt=0)
    """Steps between evaluations. There is always one at the end."""
    skip_eval_before_train: bool = False
    """Leave out the evaluation before the first step."""
    n_samples_per_eval_prompt: int = Field(1, gt=0)
    """Responses to each evaluation prompt. More than one also gives pass@k."""
    eval_pass_reward: float = 1.0
    """The least reward that counts as a pass in pass@k."""
    eval_temperature: float | None = Field(None, ge=0)
    """0 is greedy. Unset: greedy for one response a prompt, and --rollout-temperature for more."""
    eval_top_p: float = Field(1.0, gt=0, le=1)
    """As --rollout-top-p, for evaluation."""
    eval_top_k: int = Field(-1, ge=-1)
    """As --rollout-top-k, for evaluation."""
    eval_max_response_len: int | None = Field(None, gt=0)
    """Unset: --rollout-max-response-len."""

    def eval_sampling(self, training: SamplingParams) -> SamplingParams:
        usual_temperature = 0.0 if self.n_samples_per_eval_prompt == 1 else training.temperature
        return SamplingParams(
            max_new_tokens=self.eval_max_response_len or training.max_new_tokens,
            temperature=usual_temperature if self.eval_temperature is None else self.eval_temperature,
            top_p=self.eval_top_p,
            top_k=self.eval_top_k,
            stop=training.stop,
            stop_token_ids=training.stop_token_ids,
        )
