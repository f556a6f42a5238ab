"""Dr. GRPO (Liu et al., 2025, "Understanding R1-Zero-Like Training"): GRPO without its two divisions.

Dividing by the group's deviation favours the easiest and hardest prompts, and by the length, long wrong responses.
"""

from dataclasses import replace

from relax_core.algorithms.grpo import GRPO, centred_rewards

DR_GRPO = replace(GRPO, advantage=centred_rewards, defaults={"loss_aggregation": "constant"})
