# The quickstart: GRPO on two-digit sums. It runs on a laptop's CPU.
hf_checkpoint: HuggingFaceTB/SmolLM2-135M-Instruct

prompt_data: builtin:sums
eval_prompt_data:
  heldout: builtin:sums/heldout
apply_chat_template: true
rm_type: gsm8k

num_rollout: 20
rollout_batch_size: 8
n_samples_per_prompt: 8
rollout_max_response_len: 16
lr: 1.0e-5

eval_interval: 10
keep_checkpoints: 1
