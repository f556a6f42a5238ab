"""GSP-RL's config, as the attributes that its users read and set."""

from collections.abc import Mapping
from typing import Any

from gsp_agents.config import actor_config

_KEYS = (
    *("GAMMA", "TAU", "ALPHA", "BETA", "LR", "EPSILON", "EPS_MIN", "EPS_DEC", "NOISE", "WARMUP", "UPDATE_ACTOR_ITER"),
    *("BATCH_SIZE", "MEM_SIZE", "REPLACE_TARGET_COUNTER", "GSP_LEARNING_FREQUENCY", "GSP_BATCH_SIZE"),
)


class Hyperparameters:
    """Numbers may be strings, because PyYAML reads `3e-05` as one. Keys other than GSP-RL's 16 are ignored."""

    def __init__(self, config: Mapping[str, Any]) -> None:
        given = {key: value for key, value in config.items() if str(key).upper() in _KEYS}
        if missing := [key for key in _KEYS if key not in map(str.upper, given)]:
            raise KeyError(f"the config lacks {', '.join(missing)}")
        checked = actor_config(given)
        self.gamma, self.tau = checked.gamma, checked.tau
        self.lr, self.alpha, self.beta = checked.lr, checked.alpha, checked.beta
        self.epsilon, self.eps_min, self.eps_dec = checked.epsilon, checked.eps_min, checked.eps_dec
        self.noise, self.warmup = checked.noise, checked.warmup
        self.batch_size, self.mem_size = checked.batch_size, checked.mem_size
        self.replace_target_ctr, self.update_actor_iter = checked.replace_target_counter, checked.update_actor_iter
        self.gsp_learning_offset, self.gsp_batch_size = checked.gsp_learning_frequency, checked.gsp_batch_size
        self.time_step = 0  # Counts TD3's noisy actions, for its warm-up.
