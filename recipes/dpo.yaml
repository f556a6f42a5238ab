# DPO on pairs of a right sum and a near miss of the same length, so only arithmetic tells them apart.
hf_checkpoint: HuggingFaceTB/SmolLM2-135M-Instruct
loss_type: dpo

prompt_data: builtin:sums/pairs
eval_prompt_data:
  heldout: builtin:sums/pairs/heldout

num_rollout: 40
rollout_batch_size: 16
dpo_beta: 0.1
lr: 1.0e-5

eval_interval: 20
save_interval: 20
keep_checkpoints: 1
