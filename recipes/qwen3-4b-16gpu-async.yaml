# NOT RUN. Qwen3-4B on two nodes of 8 GPUs with 80 GB each. One samples the next step while the other trains.
# GSM8K stands in for your own, harder problems. See docs/llm/guides/gpu-cluster.md.
hf_checkpoint: Qwen/Qwen3-4B

prompt_data: hf:openai/gsm8k:main
input_key: question
label_key: answer
apply_chat_template: true
rm_type: gsm8k

num_rollout: 200
rollout_batch_size: 32
n_samples_per_prompt: 8
rollout_max_prompt_len: 1024
rollout_max_response_len: 8192
lr: 1.0e-6
save_interval: 20
keep_checkpoints: 2
service_start_timeout: 1800

resource: {actor: [1, 8], rollout: [1, 8]}
fully_async: true
max_staleness: 1

train_backend: megatron
megatron_python: .backends/megatron/bin/python
tensor_model_parallel_size: 2
sequence_parallel: true
use_distributed_optimizer: true
recompute_granularity: full
max_tokens_per_gpu: 9216

rollout_backend: sglang
sglang_python: .backends/sglang/bin/python
rollout_num_gpus_per_engine: 1
