# Where are the coloured shapes? A skill, not a format: the base model answers in one word, and is often wrong.
hf_checkpoint: HuggingFaceTB/SmolVLM-256M-Instruct
# One tile a picture, encoded once for the whole run.
processor_kwargs:
  do_image_splitting: false
freeze_encoders: true

# In file order, a picture's eight questions share a step, and so the computation of its tokens.
rollout_shuffle: false
prompt_data: builtin:pictures
eval_prompt_data:
  heldout: builtin:pictures/heldout
  shuffled: builtin:pictures/shuffled
apply_chat_template: true
rm_type: f1

num_rollout: 36
rollout_batch_size: 32
n_samples_per_prompt: 8
rollout_max_response_len: 3
# One-word answers soon all agree, which leaves a group nothing to learn from.
rollout_temperature: 1.3
lr: 1.0e-5

eval_interval: 18
keep_checkpoints: 1
