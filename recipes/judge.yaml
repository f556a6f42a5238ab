# Two-digit sums, with a larger model's verdicts as the only training reward. It runs on a laptop's CPU.
# A judge this small accepts most wrong answers, so its reward stays far above eval/heldout. Set a stronger
# genrm_model_path if you can, and measure it first with benchmarks/judge_accuracy.py.
hf_checkpoint: HuggingFaceTB/SmolLM2-135M-Instruct

prompt_data:
  - {path: "builtin:sums", rm_type: genrm}
apply_chat_template: true

# Evaluation checks the answers exactly, so fooling the judge does not raise it.
eval_prompt_data:
  heldout: builtin:sums/heldout
rm_type: gsm8k

# Asked for a bare yes or no, this small judge said no to everything. The examples have it subtract first.
# Without the two that give no answer, it accepts rambling, and the policy learns to ramble.
genrm_model_path: HuggingFaceTB/SmolLM2-360M-Instruct
genrm_template:
  - {role: system, content: "You subtract the answer key from the response's final answer."}
  - {role: user, content: "Key: 64\nResponse: 23 + 41 = 64"}
  - {role: assistant, content: "64 - 64 = 0. Verdict: yes"}
  - {role: user, content: "Key: 75\nResponse: 58 + 17 = 65"}
  - {role: assistant, content: "65 - 75 = -10. Verdict: no"}
  - {role: user, content: "Key: 122\nResponse: The sum of 77 and 45 is 122."}
  - {role: assistant, content: "122 - 122 = 0. Verdict: yes"}
  - {role: user, content: "Key: 51\nResponse: To find 12 + 39, we first add the"}
  - {role: assistant, content: "No answer is given. Verdict: no"}
  - {role: user, content: "Key: 126\nResponse: 127"}
  - {role: assistant, content: "127 - 126 = 1. Verdict: no"}
  - {role: user, content: "Key: 83\nResponse: To add 27 and 56, follow these steps:"}
  - {role: assistant, content: "No answer is given. Verdict: no"}
  - {role: user, content: "Key: 97\nResponse: 45 + 52 = 97."}
  - {role: assistant, content: "97 - 97 = 0. Verdict: yes"}
  - {role: user, content: "Key: {{ label }}\nResponse: {{ response }}"}
genrm_max_response_len: 24

num_rollout: 10
rollout_batch_size: 4
n_samples_per_prompt: 8
rollout_max_response_len: 16
lr: 1.0e-5

keep_checkpoints: 1
