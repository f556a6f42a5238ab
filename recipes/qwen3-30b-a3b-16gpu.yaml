# NOT RUN. Qwen3-30B-A3B on two nodes of 8 GPUs with 80 GB each. Megatron and SGLang take turns on all of them.
# Each node needs about 400 GiB of host memory, mostly for whichever of the two is waiting.
# GSM8K stands in for your own, harder problems. See docs/llm/guides/gpu-cluster.md.
hf_checkpoint: Qwen/Qwen3-30B-A3B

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
# Engine and trainer may choose other experts for a token, which this corrects for.
use_tis: true
lr: 1.0e-6
save_interval: 20
keep_checkpoints: 2
service_start_timeout: 3600
sync_timeout: 1200

resource: {actor: [2, 8], rollout: [2, 8]}
colocate: true
offload_train: true

train_backend: megatron
megatron_python: .backends/megatron/bin/python
tensor_model_parallel_size: 4
pipeline_model_parallel_size: 2
expert_model_parallel_size: 8
expert_tensor_parallel_size: 1
sequence_parallel: true
use_distributed_optimizer: true
recompute_granularity: full
max_tokens_per_gpu: 9216

rollout_backend: sglang
sglang_python: .backends/sglang/bin/python
rollout_num_gpus_per_engine: 4
sglang_mem_fraction_static: 0.7
