"""Which roles a run needs follows from the fields that its loss reads."""

from relax_core.algorithms.config import AlgorithmConfig
from relax_core.algorithms.registry import get_algorithm
from relax_core.config import RolloutConfig
from relax_core.seams.bus import SampleField

# In the order in which they can run.
_WRITERS: dict[SampleField, str] = {
    "ref_log_probs": "reference",
    "teacher_log_probs": "teacher",
    "values": "critic",
    "advantages": "advantages",
    "log_probs": "actor_fwd",
}


def needed_fields(config: AlgorithmConfig, rollout: RolloutConfig) -> frozenset[SampleField]:
    fields: set[SampleField] = {"advantages", *get_algorithm(config.advantage_estimator, config.plugins).needs}
    if config.has_kl_term:
        fields.add("ref_log_probs")
    if config.distills:
        fields.add("teacher_log_probs")
    if rollout.updates_per_step > 1 and not config.use_rollout_logprobs:
        fields.add("log_probs")
    return frozenset(fields)


def needed_roles(config: AlgorithmConfig, rollout: RolloutConfig) -> list[str]:
    """Role names, in the order in which a sample meets them."""
    fields = needed_fields(config, rollout)
    return ["rollout", *(role for field, role in _WRITERS.items() if field in fields), "actor"]
