# GRPO practises the method of warm-start.yaml, on questions that have an answer and no worked solution.
fine_tune: runs/warm-start

prompt_data: builtin:digit-sums
eval_prompt_data:
  heldout: builtin:digit-sums/heldout
rm_type: gsm8k

num_rollout: 80
rollout_batch_size: 8
n_samples_per_prompt: 8
rollout_max_response_len: 40
lr: 1.0e-5

eval_interval: 20
save_interval: 20
keep_checkpoints: 1
