# ScaleRL (Khatri et al., 2025, arXiv 2510.13786) on the quickstart's sums.
# The paper also samples ahead of training: add --resource, --fully-async and --max-staleness 8.
hf_checkpoint: HuggingFaceTB/SmolLM2-135M-Instruct

prompt_data: builtin:sums
eval_prompt_data:
  heldout: builtin:sums/heldout
apply_chat_template: true
rm_type: gsm8k

# CISPO on the ratio of trainer to engine, averaged by prompt.
advantage_estimator: cispo
use_rollout_logprobs: true
loss_aggregation: prompt

# One deviation for the whole step, in place of each group's.
disable_grpo_std_normalization: true
batch_std_normalization: true

# Groups with equal rewards are dropped, and not replaced.
dynamic_sampling: true
max_sampling_rounds: 1

# A prompt that is solved is not sampled again.
prompt_sampler: retire
retire_pass_rate: 0.9

num_rollout: 20
rollout_batch_size: 8
n_samples_per_prompt: 8
rollout_max_response_len: 16
lr: 1.0e-5

eval_interval: 10
keep_checkpoints: 1
