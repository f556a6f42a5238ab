"""Whole training steps beside TRL's GRPOTrainer: uv run benchmarks/llm_step.py --gsm8k train.jsonl

Both sides start from the same weights and take the same prompts, in float32, at temperature 1, with one AdamW update
a step. The reward differs within every group, so neither can skip a sample. Each trial is a process of its own.
Loading is not timed and nothing is evaluated.
"""

import argparse
import asyncio
import json
import multiprocessing
import resource
import sys
import time
from concurrent.futures import ProcessPoolExecutor
from concurrent.futures.process import BrokenProcessPool
from dataclasses import dataclass
from itertools import islice, pairwise
from pathlib import Path
from statistics import median
from tempfile import TemporaryDirectory

from relax_rollout.data.tasks import generate_rows

GROUP = 8
LEARNING_RATE = 1e-6


@dataclass(frozen=True)
class Workload:
    model: str
    questions: list[str]
    prompts_a_step: int
    new_tokens: int

    @property
    def steps(self) -> int:
        return len(self.questions) // self.prompts_a_step


@dataclass(frozen=True)
class Trial:
    seconds: float
    prompt_tokens: float
    response_tokens: float
    peak_gib: float


def measured(work: Workload, seconds: float, prompt_tokens: float, response_tokens: float) -> Trial:
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / (2**30 if sys.platform == "darwin" else 2**20)
    return Trial(seconds / work.steps, prompt_tokens / work.steps, response_tokens / work.steps, peak)


def run_ours(work: Workload) -> Trial:
    from relax_app import TrainConfig
    from relax_app.plan import make_plan
    from relax_app.wiring import build_controller
    from relax_core.controller import RunState

    async def reward(sample):
        return sample.trajectory_id % 2

    async def steps(plan) -> Trial:
        controller, state, samples = build_controller(plan), RunState(), []
        async with controller.running():
            began = time.perf_counter()
            for _ in range(work.steps):
                state, metrics, groups = await controller.step(state)
                assert metrics["train/samples_forwarded"] == work.prompts_a_step * GROUP
                samples += [sample for group in groups for sample in group.samples]
            seconds = time.perf_counter() - began
        responses = sum(sample.response_length for sample in samples)
        return measured(work, seconds, sum(len(sample.tokens) for sample in samples) - responses, responses)

    with TemporaryDirectory() as folder:
        data = Path(folder, "prompts.json")
        data.write_text(json.dumps([{"input": question} for question in work.questions]))
        config = TrainConfig(
            hf_checkpoint=work.model,
            prompt_data=str(data),
            apply_chat_template=True,
            rollout_batch_size=work.prompts_a_step,
            n_samples_per_prompt=GROUP,
            rollout_max_response_len=work.new_tokens,
            lr=LEARNING_RATE,
            device="cpu",
        )
        return asyncio.run(steps(make_plan(config, reward)))


def run_trl(work: Workload, micro_batch: int) -> Trial:
    from datasets import Dataset
    from transformers import PrinterCallback, TrainerCallback
    from trl import GRPOConfig, GRPOTrainer

    marks, lengths = [], []

    class Clock(TrainerCallback):
        def on_step_begin(self, *_, **__):
            marks.append(time.perf_counter())

        on_step_end = on_step_begin

    def reward(completion_ids, **_):
        lengths.extend(map(len, completion_ids))
        return [float(index % 2) for index in range(len(completion_ids))]

    with TemporaryDirectory() as folder:
        settings = GRPOConfig(
            output_dir=folder,
            model_init_kwargs={"dtype": "float32"},
            use_cpu=True,
            bf16=False,
            gradient_checkpointing=False,
            per_device_train_batch_size=micro_batch,
            gradient_accumulation_steps=work.prompts_a_step * GROUP // micro_batch,
            num_generations=GROUP,
            max_completion_length=work.new_tokens,
            max_steps=work.steps,
            learning_rate=LEARNING_RATE,
            lr_scheduler_type="constant",
            optim="adamw_torch_fused",
            loss_type="grpo",
            shuffle_dataset=False,
            save_strategy="no",
            report_to="none",
            disable_tqdm=True,
        )
        rows = Dataset.from_list([{"prompt": [{"role": "user", "content": text}]} for text in work.questions])
        trainer = GRPOTrainer(work.model, reward, settings, train_dataset=rows, callbacks=[Clock()])
        trainer.remove_callback(PrinterCallback)
        trainer.train()
    seconds = sum(end - start for start, end in islice(pairwise(marks), 0, None, 2))
    return measured(work, seconds, trainer.state.num_input_tokens_seen - sum(lengths), sum(lengths))


def alone(name: str, side: str, function, *args) -> Trial:
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
        trial = process.submit(function, *args).result()
    print(
        f"{name:<9}{side:<21}{trial.seconds:>9.1f}{trial.prompt_tokens:>15.0f}"
        f"{trial.response_tokens:>17.0f}{trial.peak_gib:>10.2f}",
        flush=True,
    )
    return trial


def compare(name: str, work: Workload) -> tuple[list[Trial], Trial]:
    """Our trials and TRL's fastest, taking turns. Its micro-batch is doubled and halved until both are slower."""
    ours: list[Trial] = []
    theirs: dict[int, Trial | None] = {}
    best = 8
    while untried := [
        size for size in (best, best * 2, best // 2) if size not in theirs and 1 <= size <= work.prompts_a_step * GROUP
    ]:
        ours.append(alone(name, "ours", run_ours, work))
        try:
            theirs[untried[0]] = alone(name, f"TRL, micro-batch {untried[0]}", run_trl, work, untried[0])
        except BrokenProcessPool:
            print(f"{name:<9}TRL at micro-batch {untried[0]} was killed, which is taken as not fitting in memory")
            theirs[untried[0]] = None
        fitting = {size: trial for size, trial in theirs.items() if trial}
        best = min(fitting, key=lambda size: fitting[size].seconds, default=best // 2)
    return ours, fitting[best]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--gsm8k", type=Path, help="GSM8K as JSON lines. Without it that workload is left out.")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    args = parser.parse_args()

    # Two steps, because only the second holds Adam's moments and activations at once.
    workloads = {"short": Workload(args.model, [row["input"] for row in generate_rows("sums")[:16]], 8, 16)}
    if args.gsm8k:
        with args.gsm8k.open(encoding="utf-8") as lines:
            questions = [json.loads(line)["question"] for line in islice(lines, 4)]
        workloads["gsm8k"] = Workload(args.model, questions, 4, 128)

    print(f"{'workload':<9}{'side':<21}{'s a step':>9}{'prompt tokens':>15}{'response tokens':>17}{'peak GiB':>10}")
    ratios = {}
    for name, work in workloads.items():
        ours, theirs = compare(name, work)
        ratios[name] = theirs.seconds / median(trial.seconds for trial in ours)
        if name == "short":
            ratios["memory"] = theirs.peak_gib / max(trial.peak_gib for trial in ours)
    print(json.dumps({"ratios": {name: round(ratio, 2) for name, ratio in ratios.items()}}))


if __name__ == "__main__":
    main()
