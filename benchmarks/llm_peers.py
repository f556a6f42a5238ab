"""GRPO as others run it: TRL's trainer, and a plain transformers loop for machines without TRL."""

from collections.abc import Callable
from copy import deepcopy
from importlib.util import find_spec
from tempfile import TemporaryDirectory

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer, PrinterCallback, TrainerCallback

from llm_workloads import GROUP, Setup, Workload
from relax_backends.doctor.limits import now

Reward = Callable[[list[str], list[str]], list[float]]
"""Questions and their responses to rewards."""
AfterStep = Callable[[torch.nn.Module, float, int, int], bool | None]
"""Gets the model, and the step's seconds, prompt tokens and response tokens. True ends the training."""


def train_with_trl(
    setup: Setup, work: Workload, reward: Reward, after_step: AfterStep, *, micro_batch: int, lr: float, seed: int = 42
) -> None:
    from datasets import Dataset
    from trl import GRPOConfig, GRPOTrainer

    class Clock(TrainerCallback):
        def on_step_begin(self, _, state, *__, **___):
            self.began, self.tokens_before = now(), state.num_input_tokens_seen

        def on_step_end(self, _, state, control, model, **__):
            tokens = state.num_input_tokens_seen - self.tokens_before
            control.should_training_stop |= bool(after_step(model, now() - self.began, tokens - self.new, self.new))

    def score(prompts, completions, completion_ids, **_):
        clock.new = sum(map(len, completion_ids))
        return reward(*([turns[0]["content"] for turns in side] for side in (prompts, completions)))

    clock = Clock()
    with TemporaryDirectory() as folder:
        settings = GRPOConfig(
            output_dir=folder,
            model_init_kwargs={"dtype": "float32"},
            use_cpu=setup.device == "cpu",
            bf16=setup.dtype == "bfloat16",
            gradient_checkpointing=False,
            per_device_train_batch_size=micro_batch,
            gradient_accumulation_steps=work.prompts_a_step * GROUP // micro_batch,
            num_generations=GROUP,
            max_completion_length=work.new_tokens,
            generation_kwargs={"min_new_tokens": work.new_tokens} if work.ignores_eos else None,
            max_steps=work.steps,
            learning_rate=lr,
            lr_scheduler_type="constant",
            optim="adamw_torch_fused",
            loss_type="grpo",
            shuffle_dataset=False,
            seed=seed,
            save_strategy="no",
            report_to="none",
            disable_tqdm=True,
        )
        rows = Dataset.from_list([{"prompt": [{"role": "user", "content": text}]} for text in work.questions])
        trainer = GRPOTrainer(setup.model, score, settings, train_dataset=rows, callbacks=[clock])
        trainer.remove_callback(PrinterCallback)
        trainer.train()


def train_plainly(
    setup: Setup, work: Workload, reward: Reward, after_step: AfterStep, *, micro_batch: int, lr: float, seed: int = 42
) -> None:
    """`generate`, then padded micro-batches with logits for the responses alone. Weights are float32, as ours are."""
    torch.manual_seed(seed)
    torch.backends.cuda.enable_cudnn_sdp(False)  # It would build a plan for each length of the cache.
    model = AutoModelForCausalLM.from_pretrained(setup.model, dtype=torch.float32).to(setup.device)
    tokenizer = AutoTokenizer.from_pretrained(setup.model)
    optimizer = torch.optim.AdamW(model.parameters(), lr, weight_decay=0, fused=True)
    narrow = torch.autocast(setup.device, torch.bfloat16, enabled=setup.dtype == "bfloat16")
    for start in range(0, work.steps * work.prompts_a_step, work.prompts_a_step):
        began = now()
        questions = [text for text in work.questions[start : start + work.prompts_a_step] for _ in range(GROUP)]
        prompts = padded_prompts(tokenizer, questions).to(setup.device)
        tokens = generate(model, prompts, work, setup, tokenizer.pad_token_id)
        responses = tokens[:, prompts.input_ids.shape[1] :]
        ends = responses == tokenizer.eos_token_id
        sampled = ends.cumsum(1) - ends.long() == 0
        texts = tokenizer.batch_decode(responses, skip_special_tokens=True)
        rewards = torch.tensor(reward(questions, texts), device=setup.device).view(-1, GROUP)
        advantages = ((rewards - rewards.mean(1, keepdim=True)) / (rewards.std(1, keepdim=True) + 1e-6)).flatten()
        mask = torch.cat([prompts.attention_mask, sampled], dim=1)
        for rows in torch.arange(len(tokens), device=setup.device).split(micro_batch):
            with narrow:
                inputs = {"input_ids": tokens[rows, :-1], "attention_mask": mask[rows, :-1]}
                output = model(**inputs, logits_to_keep=responses.shape[1], use_cache=False)
            logits = output.logits.flatten(0, 1).float()
            surprise = torch.nn.functional.cross_entropy(logits, responses[rows].flatten(), reduction="none")
            means = (surprise.view(len(rows), -1) * sampled[rows]).sum(1) / sampled[rows].sum(1)
            (means @ advantages[rows] / len(tokens)).backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
        if after_step(model, now() - began, int(prompts.attention_mask.sum()), int(sampled.sum())):
            return


def generate(model, prompts, work: Workload, setup: Setup, pad: int) -> torch.Tensor:
    """On a GPU, from a bfloat16 copy of the model, in as few equal batches as have room for their cache."""
    settings = sampling(work.new_tokens) | {"pad_token_id": pad, "min_new_tokens": work.new_tokens * work.ignores_eos}
    if setup.device == "cpu":
        return model.generate(**prompts, **settings)
    model, config = deepcopy(model).bfloat16(), model.config
    rows, length = prompts.input_ids.shape[0], prompts.input_ids.shape[1] + work.new_tokens
    needed = 4 * config.num_hidden_layers * config.num_key_value_heads * config.head_dim * rows * length
    torch.cuda.empty_cache()
    batches = 1 + int(needed / (0.75 * torch.cuda.mem_get_info()[0]))
    parts = zip(prompts.input_ids.chunk(batches), prompts.attention_mask.chunk(batches), strict=True)
    outputs = [model.generate(tokens, attention_mask=mask, **settings) for tokens, mask in parts]
    return torch.cat([torch.nn.functional.pad(part, (0, length - part.shape[1]), value=pad) for part in outputs])


def padded_prompts(tokenizer, questions: list[str]):
    chats = [[{"role": "user", "content": text}] for text in questions]
    tokenizer.padding_side = "left"
    return tokenizer.apply_chat_template(chats, add_generation_prompt=True, padding=True, return_tensors="pt")


def sampling(new_tokens: int) -> dict[str, object]:
    return {"do_sample": True, "temperature": 1.0, "top_k": 0, "top_p": 1.0, "max_new_tokens": new_tokens}


PEERS = {"TRL": train_with_trl, "plain": train_plainly}
USUAL_PEER = "TRL" if find_spec("trl") else "plain"
