"""The settings of the prompt samplers."""

from pydantic import Field

from relax_core.settings import Settings

UNIFORM = "uniform"


class PromptSamplerConfig(Settings):
    """Prompt sampler"""

    prompt_sampler: str = Field(UNIFORM, min_length=1)
    """Which prompts get samples. uniform: all in turn. pass-rate: mostly those whose rewards are likely to differ.
    retire: all that have not reached --retire-pass-rate. Or a class of your own, as package.module.Class or
    file.py:Class."""
    retire_pass_rate: float = Field(0.9, gt=0, le=1)
    """A prompt is solved once this share of its group passes."""
    pass_reward: float | None = None
    """The least reward that the prompt sampler counts as a pass. Unset: the highest that the prompt's source has
    given so far, and at least 1."""
