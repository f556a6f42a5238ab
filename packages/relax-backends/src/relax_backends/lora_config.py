"""The settings of low-rank adapters."""

from typing import Literal

from pydantic import Field

from relax_core import Settings


class LoraConfig(Settings):
    """LoRA"""

    lora_rank: int = Field(0, ge=0, le=4096)
    """Train adapters of this rank, and leave the model's own weights alone. 0: train them all."""
    lora_alpha: float | None = Field(None, gt=0)
    """An adapter's output is scaled by alpha / rank. Unset: twice the rank."""
    lora_target_modules: tuple[str, ...] = ()
    """Which linear layers get adapters, by the ends of their names, such as q_proj. Unset: the language model's."""
    lora_export: Literal["adapter", "merged"] = "adapter"
    """What --save-hf writes: an adapter for peft, or a whole model with the adapters added to its weights."""

    @property
    def adapter_alpha(self) -> float:
        return self.lora_alpha or 2.0 * self.lora_rank
