# The quickstart's task, trained through low-rank adapters:
#   train-llm --config recipes/lora.yaml --save runs/lora --save-hf runs/lora/adapter
hf_checkpoint: HuggingFaceTB/SmolLM2-135M-Instruct
lora_rank: 8

prompt_data: builtin:sums
eval_prompt_data:
  heldout: builtin:sums/heldout
apply_chat_template: true
rm_type: gsm8k

num_rollout: 20
rollout_batch_size: 8
n_samples_per_prompt: 8
rollout_max_response_len: 16
# Adapters want a higher rate than whole weights do.
lr: 3.0e-4
# With the optimizer's state gone, activations and the engine's cache are the largest things left.
max_tokens_per_gpu: 128
gradient_checkpointing: true
max_running_requests: 32
max_prefill_tokens: 256

eval_interval: 10
keep_checkpoints: 1
