"""SFT and DPO steps beside TRL's SFTTrainer and DPOTrainer: uv run benchmarks/llm_offline.py

Both sides start from the same weights and take the same rows in the same order, with one AdamW update a step, in
float32 or on a GPU in bfloat16. Responses have 32 to 160 tokens. In sft and dpo, the rows share a system prompt of
200 tokens. In sft_unshared, each row has a prompt of 200 tokens of its own, and no template.
Each trial is a process of its own, and the first step is not timed. The benchmark fails if the losses differ.
"""

import asyncio
import json
import random
from dataclasses import dataclass
from pathlib import Path
from statistics import fmean, median
from tempfile import TemporaryDirectory

from llm_workloads import Setup, alone, parser_with_model, setup_of
from relax_backends.doctor.limits import now
from relax_rollout.data.tasks import generate_rows

STEPS = 3
SYSTEM_TOKENS = 200
LEARNING_RATE = {"sft": 1e-5, "dpo": 1e-6}
TOLERANCE = {"float32": 1e-3, "bfloat16": 5e-2}


@dataclass(frozen=True)
class Workload:
    loss_type: str
    rows: list[dict]
    """Each has a `prompt`, as messages or as plain text, and its responses as text."""

    @property
    def batch(self) -> int:
        return len(self.rows) // STEPS


@dataclass(frozen=True)
class Trial:
    seconds: float
    losses: list[float]


def workloads(setup: Setup) -> dict[str, Workload]:
    from transformers import AutoTokenizer

    tokenizer, rng, sums = AutoTokenizer.from_pretrained(setup.model), random.Random(0), generate_rows("sums")

    def text(tokens: int) -> str:
        worked = " ".join(f"{row['input']} It is {row['label']}." for row in rng.sample(sums, tokens))
        return tokenizer.decode(tokenizer.encode(worked, add_special_tokens=False, verbose=False)[:tokens]).strip()

    def response() -> str:
        return text(rng.randint(32, 160))

    def chat() -> list[dict]:
        return [{"role": "system", "content": system}, {"role": "user", "content": text(rng.randint(12, 36))}]

    system, rows = text(SYSTEM_TOKENS), STEPS * (16 if setup.device == "cpu" else 256)
    # Each of these begins with a word of its own, so that not even the first token is shared.
    words = rng.sample(
        sorted(word for word in tokenizer.get_vocab() if word.isascii() and word.isalnum()), rows // STEPS
    )
    apart = [f"{words[row % len(words)]} {text(SYSTEM_TOKENS - 2)}\n" for row in range(rows)]
    return {
        "sft": Workload("sft", [{"prompt": chat(), "completion": response()} for _ in range(rows)]),
        "dpo": Workload(
            "dpo", [{"prompt": chat(), "chosen": response(), "rejected": response()} for _ in range(rows // 2)]
        ),
        "sft_unshared": Workload("sft", [{"prompt": prompt, "completion": response()} for prompt in apart]),
    }


def run_ours(setup: Setup, work: Workload) -> Trial:
    from relax_app import TrainConfig
    from relax_app.plan import make_plan
    from relax_core import RunState

    async def steps(plan) -> Trial:
        state, seconds, losses = RunState(), [], []
        async with plan.job.running() as controller:
            for _ in range(STEPS):
                began = now()
                state, metrics, _ = await controller.step(state, STEPS)
                seconds.append(now() - began)
                losses.append(metrics["train/loss"])
        return Trial(fmean(seconds[1:]), losses)

    with TemporaryDirectory() as folder:
        (data := Path(folder, "rows.json")).write_text(json.dumps(work.rows))
        config = TrainConfig(
            hf_checkpoint=setup.model,
            loss_type=work.loss_type,
            prompt_data=str(data),
            apply_chat_template=not isinstance(work.rows[0]["prompt"], str),
            rollout_shuffle=False,
            rollout_batch_size=work.batch,
            n_samples_per_prompt=1,
            calculate_per_token_loss=work.loss_type == "sft",
            lr=LEARNING_RATE[work.loss_type],
            device=setup.device,
            **setup.settings,
        )
        return asyncio.run(steps(make_plan(config)))


def run_trl(setup: Setup, work: Workload, micro_batch: int) -> Trial:
    from datasets import Dataset
    from transformers import AutoTokenizer, PrinterCallback, TrainerCallback
    from trl import DPOConfig, DPOTrainer, SFTConfig, SFTTrainer

    seconds, tokenizer = [], AutoTokenizer.from_pretrained(setup.model)

    class Clock(TrainerCallback):
        def on_step_begin(self, *_, **__):
            self.began = now()

        def on_step_end(self, *_, **__):
            seconds.append(now() - self.began)

    def as_text(prompt) -> str:
        """Given messages, TRL would also train on the line break that the template writes after the end of turn."""
        is_text = isinstance(prompt, str)
        return prompt if is_text else tokenizer.apply_chat_template(prompt, add_generation_prompt=True, tokenize=False)

    config, kind = (SFTConfig, SFTTrainer) if work.loss_type == "sft" else (DPOConfig, DPOTrainer)
    with TemporaryDirectory() as folder:
        settings = config(
            output_dir=folder,
            model_init_kwargs={"dtype": "float32"},
            use_cpu=setup.device == "cpu",
            bf16=setup.dtype == "bfloat16",
            gradient_checkpointing=False,
            per_device_train_batch_size=micro_batch,
            gradient_accumulation_steps=work.batch // micro_batch,
            max_length=None,
            pad_to_multiple_of=None if setup.device == "cpu" else "auto",
            max_steps=STEPS,
            learning_rate=LEARNING_RATE[work.loss_type],
            lr_scheduler_type="constant",
            optim="adamw_torch_fused",
            train_sampling_strategy="sequential",
            logging_steps=1,
            save_strategy="no",
            report_to="none",
            disable_tqdm=True,
        )
        rows = Dataset.from_list([row | {"prompt": as_text(row["prompt"])} for row in work.rows])
        trainer = kind(model=setup.model, args=settings, train_dataset=rows, callbacks=[Clock()])
        trainer.remove_callback(PrinterCallback)
        trainer.train()
    return Trial(fmean(seconds[1:]), [entry["loss"] for entry in trainer.state.log_history if "loss" in entry])


def shown(name: str, side: str, trial: Trial) -> Trial:
    print(f"{name:<14}{side:<22}{trial.seconds:>9.2f}   " + "  ".join(f"{x:.5f}" for x in trial.losses), flush=True)
    return trial


def compare(name: str, setup: Setup, work: Workload) -> float:
    """The sides take turns. TRL's micro-batch is halved and doubled until both are slower."""
    ours: list[Trial] = []
    theirs: dict[int, Trial] = {}
    best = 2 if setup.device == "cpu" else 16
    while untried := [size for size in (best, best // 2, best * 2) if size not in theirs and 1 <= size <= work.batch]:
        ours.append(shown(name, "ours", alone(run_ours, setup, work)))
        theirs[untried[0]] = shown(name, f"TRL, micro-batch {untried[0]}", alone(run_trl, setup, work, untried[0]))
        best = min(theirs, key=lambda size: theirs[size].seconds)
    gap = max(abs(one / other - 1) for one, other in zip(ours[0].losses, theirs[best].losses, strict=True))
    if gap > TOLERANCE[setup.dtype]:
        raise SystemExit(f"{name}: the losses differ by a share of {gap:.1e}.")
    print(f"{name:<14}the losses agree within a share of {gap:.1e}")
    return theirs[best].seconds / median(trial.seconds for trial in ours)


def main() -> None:
    parser = parser_with_model(__doc__)
    parser.add_argument("--only", nargs="+", choices=["sft", "dpo", "sft_unshared"])
    args = parser.parse_args()
    with setup_of(args) as setup:
        chosen = {name: work for name, work in workloads(setup).items() if name in (args.only or [name])}
        print(f"{'workload':<14}{'side':<22}{'s a step':>9}   loss of each step")
        ratios = {name: round(compare(name, setup, work), 2) for name, work in chosen.items()}
    print(json.dumps({"ratios": ratios}))


if __name__ == "__main__":
    main()
