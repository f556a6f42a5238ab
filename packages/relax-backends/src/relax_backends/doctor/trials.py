"""Short GRPO runs on the real engine and trainer: one to see a model learn, and one to time."""

import asyncio
from collections.abc import Callable, Sequence
from dataclasses import replace
from statistics import fmean

import numpy as np
import torch

from relax_backends.config import EngineConfig, TrainerConfig
from relax_backends.doctor.config import Finding
from relax_backends.doctor.limits import least_seconds, measure_machine, now
from relax_backends.engine.engine import EmbeddedEngine
from relax_backends.hardware import free_gpu_memory, total_memory
from relax_backends.memory import Workload, trainer_estimate
from relax_backends.memory_plan import fit_cache, fit_trainer
from relax_backends.model.policy import Policy
from relax_backends.model.spec import ModelSpec
from relax_backends.trainer.trainer import TorchTrainer
from relax_core import AlgorithmConfig, Prompt, Request, Sample, SamplingParams, StepLoss, group_advantage, on_device

GROUP = 8
_SYMBOLS, _LEARNING_STEPS, _LEARNED = range(3, 8), 60, 0.9
# Below these shares of the limit, something is probably slowing the machine down.
_USUAL_SHARE = 0.2


class _Run:
    def __init__(self, spec: ModelSpec, trainer: TrainerConfig, engine: EngineConfig) -> None:
        policy = Policy(replace(spec, stop_token_ids=frozenset()), trainable=True)
        self.engine, self._trainer = EmbeddedEngine(policy, engine), TorchTrainer(policy, trainer)
        self._requests = self._version = 0

    async def sample(self, prompts: Sequence[list[int]], sampling: SamplingParams, each: int = GROUP) -> list[Sample]:
        async def one(prompt: list[int], number: int) -> Sample:
            reply = await self.engine.generate(Request(id=str(number), tokens=prompt, sampling=sampling, seed=number))
            sample = Sample.from_prompt(Prompt(tokens=prompt), trajectory_id=number)
            sample.append_sampled(reply.tokens, reply.log_probs, reply.versions)
            return sample

        first, self._requests = self._requests, self._requests + each * len(prompts)
        return await asyncio.gather(*(one(prompts[(n - first) // each], n) for n in range(first, self._requests)))

    async def train(self, samples: list[Sample], reward: Callable[[Sample], float]) -> dict[str, float]:
        algorithm = AlgorithmConfig(use_tis=True)
        for start in range(0, len(samples), GROUP):
            group = samples[start : start + GROUP]
            rewards = torch.tensor([reward(sample) for sample in group], dtype=torch.float32)
            for sample, own, advantage in zip(
                group, rewards, group_advantage(rewards, algorithm).numpy(), strict=True
            ):
                sample.reward, sample.advantages = float(own), sample.loss_mask * advantage
        loss = StepLoss(samples, algorithm, temperature=1.0)
        await self.engine.sleep()
        metrics = await on_device(self._trainer.step, loss.forwarded, loss) if loss.forwarded else {}
        self._version += 1
        await self.engine.update_weights(self._version, self._trainer.weights())
        await self.engine.wake()
        return metrics


async def learning(spec: ModelSpec) -> Finding:
    """The task is to repeat a prompt's first token, which takes attention. It is judged on unseen prompts."""

    def repeats(sample: Sample) -> float:
        return float((sample.tokens[sample.loss_mask] == sample.tokens[0]).mean())

    async def held_out_score() -> float:
        return fmean(map(repeats, await run.sample(held_out, replace(sampling, temperature=0), each=1)))

    rng, sampling = np.random.default_rng(0), SamplingParams(max_new_tokens=3)
    everything = np.array(np.meshgrid(*[_SYMBOLS] * 4)).reshape(4, -1).T
    shuffled = rng.permutation(everything).tolist()
    held_out, seen = shuffled[:64], shuffled[64:]
    run = _Run(spec, TrainerConfig(lr=1e-3), EngineConfig(kv_cache_gib=0.01, max_running_requests=128))
    score = before = await held_out_score()
    gap, steps = 0.0, 0
    while steps < _LEARNING_STEPS and score < _LEARNED:
        samples = await run.sample([seen[index] for index in rng.choice(len(seen), 16)], sampling)
        gap = max(gap, (await run.train(samples, repeats)).get("logprob_gap", 0))
        steps += 1
        score = await held_out_score()
    await run.engine.close()
    agrees = gap < (1e-4 if spec.dtype is torch.float32 else 0.05)
    return Finding(
        "ok" if score >= _LEARNED and agrees else "fault",
        "Learning",
        f"{spec.architecture.model_type} in {str(spec.dtype).removeprefix('torch.')}: a held-out score went from "
        f"{before:.2f} to {score:.2f} in {steps} steps; the engine's and the trainer's log-probs differ by {gap:.1g}",
    )


async def speed(spec: ModelSpec, prompts: int, response: int) -> list[Finding]:
    """One step of `prompts` x 8 responses, after a short one in which the kernels are compiled."""
    machine = await on_device(measure_machine, spec.device.type, spec.dtype)
    available = total_memory(spec.device) if spec.device.type == "cpu" else free_gpu_memory(spec.device)
    questions = np.random.default_rng(0).integers(spec.text_config.vocab_size, size=(prompts, 64)).tolist()
    work = Workload(longest_trained=64 + response, longest_generated=64 + response, samples_per_step=prompts * GROUP)
    trainer = fit_trainer(spec, TrainerConfig(), work, available)
    engine = fit_cache(spec, EngineConfig(), work, trainer_estimate(spec, trainer, work).resident, available)
    run = _Run(spec, trainer, engine)
    for asked, tokens in ((questions[:1], 2), (questions, response)):
        began = now()
        samples = await run.sample(asked, SamplingParams(max_new_tokens=tokens))
        sampled = now()
        await run.train(samples, lambda sample: sample.trajectory_id % 2)
        trained = now()
    await run.engine.close()
    least = least_seconds(spec, samples, machine)
    findings = [
        Finding(
            "ok",
            "Hardware",
            f"{machine.flops / 1e12:,.3g} TFLOP/s, and {machine.bandwidth / 1e9:,.0f} GB/s of memory bandwidth",
        )
    ]
    for subject, spent, limit in (
        ("Generation", sampled - began, least["prefill"] + least["decode"]),
        ("Training", trained - sampled, least["backward"] + least["optimizer"]),
    ):
        detail = (
            f"{len(samples) * response / spent:,.0f} tokens a second for {spec.parameter_count / 1e6:,.0f}M parameters"
        )
        detail += f", which is {limit / spent:.2f} of what the hardware allows"
        if limit / spent < _USUAL_SHARE:
            findings.append(Finding("note", subject, f"{detail}. Is something else using the machine?"))
        else:
            findings.append(Finding("ok", subject, detail))
    return findings
