# On-policy distillation of the quickstart's model into the untrained one. First make the teacher:
#   uv run apps/train_llm.py --save-hf runs/teacher
hf_checkpoint: HuggingFaceTB/SmolLM2-135M-Instruct
opd_teacher_load: runs/teacher
opd_only_reward: true

prompt_data: builtin:sums
eval_prompt_data:
  heldout: builtin:sums/heldout
apply_chat_template: true
rm_type: gsm8k  # It only measures: training sees no reward.

num_rollout: 12
rollout_batch_size: 16
n_samples_per_prompt: 2
rollout_max_response_len: 16
lr: 1.0e-5

eval_interval: 6
keep_checkpoints: 1
