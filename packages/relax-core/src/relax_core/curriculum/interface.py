"""What a prompt sampler implements."""

from collections.abc import Sequence
from typing import Any, Protocol

from relax_core.curriculum.memory import SamplerMemory
from relax_core.sample import Prompt, Sample


class PromptSampler(Protocol):
    """Prompts come to it in the uniform order, and it says which of them to skip."""

    def __init__(self, args: Any, memory: SamplerMemory) -> None:
        """`args` holds the run's settings. Only `memory` is saved: a resume or a restart builds a new sampler."""

    def skip(self, prompt: Prompt, step: int, coin: float) -> str | None:
        """The reason to skip the prompt this time, or None to sample it. `coin` is seeded and uniform in [0, 1)."""

    def observe(self, prompt: Prompt, step: int, samples: Sequence[Sample]) -> None:
        """Learn from a group, once its step has been sampled. `samples` are those of its samples with a reward."""
