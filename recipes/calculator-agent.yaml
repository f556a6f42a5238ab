# Six-digit sums, which this model gets right only by calling a calculator and reporting its result.
# Run it from the repository's root.
hf_checkpoint: HuggingFaceTB/SmolLM2-135M-Instruct
chat_template: recipes/calculator.jinja

prompt_data: builtin:long-sums
eval_prompt_data:
  heldout: builtin:long-sums/heldout
apply_chat_template: true
rm_type: gsm8k

agent_tools: [builtin:calculator]
tool_call_parser: recipes/calculator_calls.py:parse
max_turns: 2
rollout_max_response_len: 48
rollout_max_context_len: 256

num_rollout: 10
rollout_batch_size: 8
n_samples_per_prompt: 8
lr: 1.0e-5

eval_interval: 5
keep_checkpoints: 1
