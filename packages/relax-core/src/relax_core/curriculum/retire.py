"""Retire solved prompts for good (Khatri et al., 2025, "The Art of Scaling Reinforcement Learning Compute")."""

from collections.abc import Sequence
from statistics import fmean

from relax_core.curriculum.config import PromptSamplerConfig
from relax_core.curriculum.memory import SamplerMemory
from relax_core.sample import Prompt, Sample


class RetireSampler:
    def __init__(self, args: PromptSamplerConfig, memory: SamplerMemory) -> None:
        self._config, self._memory = args, memory

    def skip(self, prompt: Prompt, step: int, coin: float) -> str | None:
        (rate,) = self._memory.get(f"prompt/{prompt.id}", (0.0,))
        return "solved" if rate >= self._config.retire_pass_rate else None

    def observe(self, prompt: Prompt, step: int, samples: Sequence[Sample]) -> None:
        if len(rewards := rewards_of(samples)) > 1:
            self._memory[f"prompt/{prompt.id}"] = [pass_rate(rewards, prompt.source, self._config, self._memory)]


def rewards_of(samples: Sequence[Sample]) -> list[float]:
    return [sample.reward for sample in samples if sample.reward is not None]


def pass_rate(rewards: Sequence[float], source: str, config: PromptSamplerConfig, memory: SamplerMemory) -> float:
    """The share of the rewards that pass. With no `pass_reward`, `memory` keeps each source's highest reward."""
    if (least := config.pass_reward) is None:
        least = max(*rewards, *memory.get(f"best/{source}", (1.0,)))
        memory[f"best/{source}"] = [least]
    return fmean(reward >= least for reward in rewards)
