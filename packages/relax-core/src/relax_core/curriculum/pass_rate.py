"""Give the samples to the prompts whose rewards are likely to differ."""

from collections import Counter
from collections.abc import Sequence
from math import sqrt

from relax_core.curriculum.config import PromptSamplerConfig
from relax_core.curriculum.memory import SamplerMemory
from relax_core.curriculum.predictor import Predictor
from relax_core.curriculum.retire import pass_rate, rewards_of
from relax_core.sample import Prompt, Sample

# No prompt is given up, so that one is noticed when it has become learnable or has been forgotten.
LEAST_CHANCE = 0.03
_SHARPNESS = 4
# In groups: what the prediction from other prompts is worth beside a prompt's own results.
_PREDICTION_WEIGHT = 1.0
# What a prompt's earlier groups are still worth each time that it gets a new one.
_DECAY = 0.7


class PassRateSampler:
    """A prompt's entry holds its last pass rate, and the decayed count and total worth of its groups."""

    def __init__(self, args: PromptSamplerConfig, memory: SamplerMemory) -> None:
        self._config, self._memory, self._predictor = args, memory, Predictor(memory)

    def skip(self, prompt: Prompt, step: int, coin: float) -> str | None:
        if coin < LEAST_CHANCE:
            return None
        rate, groups, total = self._memory.get(f"prompt/{prompt.id}", (0.0, 0.0, 0.0))
        if rate >= self._config.retire_pass_rate:
            return "solved"
        if not (predicted := self._predictor.predict(prompt)):
            return None
        expected = (total + _PREDICTION_WEIGHT * predicted.worth) / (groups + _PREDICTION_WEIGHT)
        if coin < (expected / predicted.good_worth) ** _SHARPNESS:
            return None
        return "easy" if (rate if groups else predicted.pass_rate) >= 0.5 else "hard"

    def observe(self, prompt: Prompt, step: int, samples: Sequence[Sample]) -> None:
        if len(rewards := rewards_of(samples)) < 2:
            return
        rate = pass_rate(rewards, prompt.source, self._config, self._memory)
        # Seven passes in eight have the spread of one in eight, but leave far less to learn.
        worth = 0.0 if rate >= self._config.retire_pass_rate else reward_spread(rewards) * (1 - rate)
        _, groups, total = self._memory.get(key := f"prompt/{prompt.id}", (0.0, 0.0, 0.0))
        self._memory[key] = rate, _DECAY * groups + 1, _DECAY * total + worth
        self._predictor.add(prompt, worth, rate)


def reward_spread(rewards: Sequence[float]) -> float:
    """From 0 for equal rewards to 1. For two values, of which one has share p, it is 2 sqrt(p (1 - p)).

    That is the mean size of GRPO's advantages. Like them, it does not depend on the rewards' scale.
    """
    equal_pairs = sum(count**2 for count in Counter(rewards).values()) / len(rewards) ** 2
    return sqrt(min(1.0, 2 * (1 - equal_pairs)))
