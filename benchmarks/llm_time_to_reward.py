"""Training seconds until the quickstart scores 0.6 held out, beside TRL: uv run benchmarks/llm_time_to_reward.py

For each seed both sides take the same prompts in the same order, with the quickstart's batch, rate and reward. The
200 held-out sums are answered greedily after every step. That and loading are not timed. The ratio is of the totals.
"""

import argparse
import asyncio
import json
import random
from pathlib import Path
from tempfile import TemporaryDirectory

from transformers import AutoTokenizer

from llm_peers import PEERS, USUAL_PEER, padded_prompts
from llm_workloads import Setup, Workload, alone
from relax_app import TrainConfig
from relax_app.layering import compose
from relax_rollout.data.tasks import generate_rows
from relax_rollout.rewards.rules import RULES
from runkit import Layer

GOAL, MOST_STEPS = 0.6, 40
Progress = list[tuple[float, float]]
"""Each step's seconds, and the held-out score after it."""


def run_ours(config: TrainConfig, rows: list[dict], _: int) -> Progress:
    from relax_app.plan import make_plan
    from relax_core import RunState

    async def steps(plan) -> Progress:
        state, progress = RunState(), []
        async with plan.job.running() as controller:
            while len(progress) < MOST_STEPS and not (progress and progress[-1][1] >= GOAL):
                state, metrics, _ = await controller.step(state)
                progress.append((metrics["perf/step_seconds"], (await controller.evaluate())["eval/heldout"]))
        return progress

    with TemporaryDirectory() as folder:
        (data := Path(folder, "prompts.json")).write_text(json.dumps(rows))
        return asyncio.run(steps(make_plan(config.model_copy(update={"prompt_data": str(data)}))))


def run_peer(config: TrainConfig, rows: list[dict], micro_batch: int) -> Progress:
    held_out, progress = generate_rows("sums/heldout"), []
    labels = {row["input"]: [row["label"]] for row in rows + held_out}
    tokenizer = AutoTokenizer.from_pretrained(config.hf_checkpoint)
    tests = [row["input"] for row in held_out]
    prompts = padded_prompts(tokenizer, tests).to(config.device)

    def reward(questions: list[str], responses: list[str]) -> list[float]:
        rule, pairs = RULES["gsm8k"], zip(questions, responses, strict=True)
        return [rule.credit(rule.read(asked, text), labels[asked]) for asked, text in pairs]

    def evaluate(model, seconds: float, *_) -> bool:
        limits = {"max_new_tokens": config.rollout_max_response_len, "pad_token_id": tokenizer.pad_token_id}
        tokens = model.generate(**prompts, do_sample=False, use_cache=True, **limits)[:, prompts.input_ids.shape[1] :]
        progress.append(
            (seconds, sum(reward(tests, tokenizer.batch_decode(tokens, skip_special_tokens=True))) / len(tests))
        )
        return progress[-1][1] >= GOAL

    setup = Setup(config.hf_checkpoint, config.device, {})
    work = Workload([row["input"] for row in rows], config.rollout_batch_size, config.rollout_max_response_len)
    PEERS[USUAL_PEER](setup, work, reward, evaluate, micro_batch=micro_batch, lr=config.lr, seed=config.seed)
    return progress


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cpu")
    parser.add_argument("--seeds", type=int, nargs="+", default=[0, 1, 2])
    parser.add_argument("--micro-batch", type=int, default=8, help="The peer's: its fastest on llm_step.py's `short`.")
    args = parser.parse_args()

    totals = {"ours": 0.0, USUAL_PEER: 0.0}
    print(f"{'seed':<6}{'side':<12}{'steps':>6}{'seconds':>9}{'held out':>10}")
    for seed in args.seeds:
        config = compose(None, Layer({"seed": seed, "device": args.device, "rollout_shuffle": False}, "the benchmark"))
        rows = random.Random(seed).sample(generate_rows("sums"), MOST_STEPS * config.rollout_batch_size)
        for side, run in (("ours", run_ours), (USUAL_PEER, run_peer)):
            seconds, scores = zip(*alone(run, config, rows, args.micro_batch), strict=True)
            totals[side] += sum(seconds)
            note = "" if scores[-1] >= GOAL else "  never reached it, so its time is a lower bound"
            print(f"{seed:<6}{side:<12}{len(scores):>6}{sum(seconds):>9.0f}{scores[-1]:>10.3f}{note}", flush=True)
    print(json.dumps({"ratios": {"time_to_reward": round(totals[USUAL_PEER] / totals["ours"], 2)}}))


if __name__ == "__main__":
    main()
