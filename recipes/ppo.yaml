# PPO on two-digit sums: one response a prompt, and a critic in place of the group's mean.
hf_checkpoint: HuggingFaceTB/SmolLM2-135M-Instruct

prompt_data: builtin:sums
eval_prompt_data:
  heldout: builtin:sums/heldout
apply_chat_template: true
rm_type: gsm8k

advantage_estimator: ppo
num_critic_only_steps: 1
critic_lr: 1.0e-4
lambd: 0.95

num_rollout: 12
rollout_batch_size: 64
n_samples_per_prompt: 1
rollout_max_response_len: 16
lr: 1.0e-5

eval_interval: 6
keep_checkpoints: 1
