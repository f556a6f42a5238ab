"""The settings of SFT and DPO."""

from collections.abc import Mapping
from typing import Any, Literal

from pydantic import Field

from relax_core.settings import Settings


class OfflineConfig(Settings):
    """SFT and DPO"""

    loss_type: Literal["policy_loss", "sft", "dpo"] = "policy_loss"
    """policy_loss is reinforcement learning. sft learns the responses in the data, and dpo its preferences."""
    dpo_beta: float = Field(0.1, gt=0)
    """DPO's beta. Higher values keep the policy closer to the reference model."""

    @property
    def is_offline(self) -> bool:
        return self.loss_type != "policy_loss"


def offline_defaults(given: Mapping[str, Any]) -> dict[str, Any]:
    """A row is one sample, and a step is one update unless the user sizes both."""
    implied: dict[str, Any] = {"n_samples_per_prompt": 1, "rollout_batch_size": given.get("global_batch_size") or 16}
    return implied | ({"calculate_per_token_loss": True} if given["loss_type"] != "dpo" else {})
