"""Whole training steps beside TRL's GRPOTrainer: uv run benchmarks/llm_step.py --gsm8k train.jsonl

Both sides start from the same weights and take the same prompts, at temperature 1, with one AdamW update a step.
They compute in float32, or on a GPU in bfloat16. The reward differs within every group, so neither can skip a sample.
In gsm8k and long_response both ignore the end token, and so handle equally many tokens.
Each trial is a process of its own. Loading is not timed and nothing is evaluated.
With --peer plain, or where TRL is not installed, a plain transformers loop stands in for it.
"""

import asyncio
import json
import resource
import sys
from collections import Counter
from concurrent.futures.process import BrokenProcessPool
from dataclasses import dataclass, field
from pathlib import Path
from statistics import median
from tempfile import TemporaryDirectory

import torch

from llm_peers import PEERS, USUAL_PEER
from llm_phases import PHASES, time_phases
from llm_workloads import GROUP, Setup, Workload, alone, gsm8k_questions, instructed, parser_with_model, setup_of, sums
from relax_backends.doctor.limits import Machine, least_seconds, measure_machine, now

LEARNING_RATE = 1e-6
SEARCH_SECONDS = {"cpu": 600, "cuda": 0}
"""How long to go on trying other micro-batch sizes for the peer. On a GPU the first that fits is taken."""
FIRST_MICRO_BATCH = {"short": 8, "gsm8k": 4, "long_prompt": 2, "long_response": 2}
SHORT = Workload(sums(16), 8, 16)
"""Two steps, because only the second holds Adam's moments and activations at once."""
LIMITS = {"limit": "gsm8k", "decode_limit": "long_response", "train_limit": "long_response"}
"""The ratios to the least possible time, each with its workload."""


@dataclass(frozen=True)
class Trial:
    """Means over the steps, but for the peak."""

    seconds: float
    prompt_tokens: float
    response_tokens: float
    peak_gib: float
    spent: dict[str, float] = field(default_factory=dict)
    least: dict[str, float] = field(default_factory=dict)
    log_prob_gap: float = 0
    generating: float = 0
    """The whole rollout, with the scheduler and the prefill."""


def peak_gib(device: str) -> float:
    if device == "cuda":
        return torch.cuda.max_memory_allocated() / 2**30
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / (2**30 if sys.platform == "darwin" else 2**20)


def run_ours(setup: Setup, work: Workload, machine: Machine | None) -> Trial:
    """With no `machine`, the least possible times are not worked out."""
    from relax_app import TrainConfig
    from relax_app.plan import make_plan
    from relax_backends.engine import engine
    from relax_core import RunState, Status

    if work.ignores_eos:
        engine.finish_status = lambda job, _: Status.TRUNCATED if len(job.tokens) >= job.max_length else None

    async def reward(sample):
        return sample.trajectory_id % 2

    async def steps(plan) -> Trial:
        state, batches, spent, generating = RunState(), [], time_phases(), 0.0
        async with plan.job.running() as controller:
            began = now()
            for _ in range(work.steps):
                state, metrics, groups = await controller.step(state)
                assert metrics["train/samples_forwarded"] == work.prompts_a_step * GROUP
                generating += metrics["perf/rollout_seconds"]
                batches.append([sample for group in groups for sample in group.samples])
            seconds = now() - began
        responses = sum(sample.response_length for batch in batches for sample in batch)
        prompts = sum(len(sample.tokens) for batch in batches for sample in batch) - responses
        least = Counter()
        for batch in batches if machine else ():
            least.update(least_seconds(plan.models.policy, batch, machine))
        return Trial(
            *(total / work.steps for total in (seconds, prompts, responses)),
            peak_gib(setup.device),
            *({phase: totals[phase] / work.steps for phase in PHASES} for totals in (spent, least)),
            metrics["train/logprob_gap"],
            generating / work.steps,
        )

    with TemporaryDirectory() as folder:
        data = Path(folder, "prompts.json")
        data.write_text(json.dumps([{"input": question} for question in work.questions]))
        config = TrainConfig(
            hf_checkpoint=setup.model,
            prompt_data=str(data),
            apply_chat_template=True,
            rollout_shuffle=False,
            rollout_batch_size=work.prompts_a_step,
            n_samples_per_prompt=GROUP,
            rollout_max_response_len=work.new_tokens,
            lr=LEARNING_RATE,
            device=setup.device,
            **setup.settings,
        )
        return asyncio.run(steps(make_plan(config, reward)))


def run_peer(peer: str, setup: Setup, work: Workload, micro_batch: int) -> Trial:
    steps = []
    PEERS[peer](
        setup,
        work,
        lambda questions, _: [float(index % 2) for index in range(len(questions))],
        lambda _, *figures: steps.append(figures),
        micro_batch=micro_batch,
        lr=LEARNING_RATE,
    )
    return Trial(*(sum(column) / work.steps for column in zip(*steps, strict=True)), peak_gib(setup.device))


def show_header() -> None:
    print(f"{'workload':<15}{'side':<28}{'s a step':>9}{'prompt tokens':>15}{'response tokens':>17}{'peak GiB':>10}")


def shown(name: str, side: str, trial: Trial) -> Trial:
    print(
        f"{name:<15}{side:<28}{trial.seconds:>9.2f}{trial.prompt_tokens:>15.0f}"
        f"{trial.response_tokens:>17.0f}{trial.peak_gib:>10.2f}",
        flush=True,
    )
    return trial


def compare(
    name: str, peer: str, setup: Setup, work: Workload, machine: Machine | None, first_micro_batch: int
) -> tuple[list[Trial], Trial]:
    """Our trials and the peer's fastest, taking turns. Its micro-batch is halved and doubled until both are slower."""
    ours: list[Trial] = []
    theirs: dict[int, Trial | None] = {}
    best, began = first_micro_batch * (2 if setup.device == "cuda" else 1), now()
    while untried := [
        size for size in (best, best // 2, best * 2) if size not in theirs and 1 <= size <= work.prompts_a_step * GROUP
    ]:
        size, side = untried[0], f"{peer}, micro-batch {untried[0]}"
        if not ours or any(theirs.values()):
            ours.append(shown(name, "ours", alone(run_ours, setup, work, machine)))
        try:
            theirs[size] = shown(name, side, alone(run_peer, peer, setup, work, size))
        except (BrokenProcessPool, torch.OutOfMemoryError):
            print(f"{name:<15}{side} was ended, which is taken as not fitting in memory")
            theirs[size] = None
        fitting = {size: trial for size, trial in theirs.items() if trial}
        best = min(fitting, key=lambda size: fitting[size].seconds, default=best // 2)
        if fitting and now() - began > SEARCH_SECONDS[setup.device]:
            break
    return ours, fitting[best]


def show_limits(typical: dict[str, Trial], machine: Machine) -> None:
    print(f"\nSeconds spent / the least at {machine.flops / 1e9:,.0f} GFLOP/s and {machine.bandwidth / 1e9:,.0f} GB/s")
    print(f"{'workload':<15}" + "".join(f"{title:>16}" for title in (*PHASES, "whole step", "log-prob gap")))
    for name, trial in typical.items():
        pairs = [(trial.spent[phase], trial.least[phase]) for phase in PHASES]
        cells = [f"{spent:.2f} / {least:.2f}" for spent, least in [*pairs, (trial.seconds, sum(trial.least.values()))]]
        print(f"{name:<15}" + "".join(f"{cell:>16}" for cell in [*cells, f"{trial.log_prob_gap:.1e}"]))


def main() -> None:
    parser = parser_with_model(__doc__)
    parser.add_argument("--gsm8k", type=Path, help="GSM8K as JSON lines. Without it that workload is left out.")
    parser.add_argument("--only", nargs="+", choices=[*FIRST_MICRO_BATCH, "memory", *LIMITS])
    parser.add_argument("--peer", choices=PEERS, default=USUAL_PEER)
    args = parser.parse_args()

    with setup_of(args) as setup:
        machine = alone(measure_machine, setup.device, getattr(torch, setup.dtype))
        workloads = {"short": SHORT}
        if args.gsm8k:
            prompts, tokens = (4, 128) if setup.device == "cpu" else (32, 512)
            workloads["gsm8k"] = Workload(gsm8k_questions(args.gsm8k, prompts), prompts, tokens, ignores_eos=True)
        workloads["long_prompt"] = Workload(instructed(setup.model, 1000, 4), 4, 32)
        prompts, tokens = (1, 1024) if setup.device == "cpu" else (32, 2048)
        workloads["long_response"] = Workload(sums(prompts), prompts, tokens, ignores_eos=True)
        wanted = {(LIMITS | {"memory": "short"}).get(key, key) for key in args.only or workloads}
        if wanted - workloads.keys():
            parser.error("gsm8k and limit need --gsm8k")

        show_header()
        ratios, typical = {}, {}
        for name, work in workloads.items():
            if name not in wanted:
                continue
            ours, theirs = compare(name, args.peer, setup, work, machine, FIRST_MICRO_BATCH[name])
            typical[name] = sorted(ours, key=lambda trial: trial.seconds)[len(ours) // 2]
            ratios[name] = theirs.seconds / median(trial.seconds for trial in ours)
            if name == "short":
                ratios["memory"] = theirs.peak_gib / max(trial.peak_gib for trial in ours)
            if name == "gsm8k":
                ratios["limit"] = sum(typical[name].least.values()) / typical[name].seconds
            if name == "long_response":
                trial = typical[name]
                ratios["decode_limit"] = (trial.least["prefill"] + trial.least["decode"]) / trial.generating
                ratios["train_limit"] = trial.least["backward"] / (trial.spent["backward"] + trial.spent["optimizer"])
    show_limits(typical, machine)
    print(json.dumps({"ratios": {name: round(ratio, 2) for name, ratio in ratios.items()}}))


if __name__ == "__main__":
    main()
