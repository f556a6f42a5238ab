# SFT on 32 worked examples teaches a method that the model lacks. after-warm-start.yaml goes on from this run.
hf_checkpoint: HuggingFaceTB/SmolLM2-135M-Instruct
loss_type: sft

prompt_data: builtin:digit-sums/worked
eval_prompt_data:
  heldout: builtin:digit-sums/heldout
rm_type: gsm8k
rollout_max_response_len: 40

num_epoch: 8
rollout_batch_size: 8
lr: 1.0e-4
lr_decay_style: linear

save: runs/warm-start
save_interval: 100
