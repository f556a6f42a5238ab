# The whole stack on CPUs, after `make backends`: Ray Serve, TransferQueue, Megatron in two stages, DCS and SGLang.
# It shows that the parts work together. The quickstart is far faster on a CPU.
hf_checkpoint: HuggingFaceTB/SmolLM2-135M-Instruct

prompt_data: builtin:sums
apply_chat_template: true
# The share of digits in a response, which differs within nearly every group.
custom_rm_path: recipes/digit_share.py:reward

num_rollout: 3
rollout_batch_size: 4
n_samples_per_prompt: 4
rollout_max_response_len: 16
lr: 1.0e-5
keep_checkpoints: 1

resource: {actor: [2, 0], rollout: [1, 0]}
colocate: true

train_backend: megatron
megatron_python: .backends/megatron/bin/python
# The model's 9 attention heads rule out tensor parallelism of 2.
pipeline_model_parallel_size: 2

rollout_backend: sglang
sglang_python: .backends/sglang/bin/python
