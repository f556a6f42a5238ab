# Four of reasoning-gym's generators, made easy enough for a small model. Needs the extra reasoning-gym.
# Most of what it gains is the format of a bare answer. docs/llm/guides/task-libraries.md has the figures.
hf_checkpoint: HuggingFaceTB/SmolLM2-135M-Instruct

prompt_data:
  - reasoning-gym:chain_sum?max_terms=2&max_digits=1
  - reasoning-gym:products?max_digits=1
  - reasoning-gym:gcd?max_value=40
  - reasoning-gym:needle_haystack?min_num_statements=2&max_num_statements=3
eval_prompt_data:
  chain_sum: reasoning-gym:chain_sum/heldout?max_terms=2&max_digits=1
  products: reasoning-gym:products/heldout?max_digits=1
  gcd: reasoning-gym:gcd/heldout?max_value=40
  needle_haystack: reasoning-gym:needle_haystack/heldout?min_num_statements=2&max_num_statements=3
system_prompt: Reply with the answer only.

num_rollout: 100
rollout_batch_size: 8
n_samples_per_prompt: 8
# Too short to repeat the question, which would earn partial credit.
rollout_max_response_len: 5
lr: 1.0e-5

eval_interval: 50
save_interval: 50
eval_max_prompts: 100
keep_checkpoints: 1
