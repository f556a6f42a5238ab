"""The settings of low-rank adapters."""

from pydantic import Field

from relax_core.settings import Settings


class LoraConfig(Settings):
    """LoRA"""

    lora_rank: int = Field(0, ge=0)
    """Train adapters of this rank, and leave the model's own weights alone. 0: train them all."""
