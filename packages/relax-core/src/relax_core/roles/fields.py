"""The fields of a sample that the loss and the advantages are computed from."""

from relax_core.algorithms.config import AlgorithmConfig
from relax_core.algorithms.registry import get_algorithm
from relax_core.config import RolloutConfig
from relax_core.seams.bus import SampleField


def loss_fields(config: AlgorithmConfig, rollout: RolloutConfig) -> frozenset[SampleField]:
    fields: set[SampleField] = {"advantages", *get_algorithm(config.advantage_estimator, config.plugins).needs}
    if config.has_kl_term:
        fields.add("ref_log_probs")
    if config.distills:
        fields.add("teacher_log_probs")
    if rollout.updates_per_step > 1 and not config.use_rollout_logprobs:
        fields.add("log_probs")
    return frozenset(fields)


def advantage_fields(config: AlgorithmConfig) -> list[SampleField]:
    wanted: dict[SampleField, object] = {
        "ref_log_probs": config.kl_coef,
        "teacher_log_probs": config.distills,
        "values": "values" in get_algorithm(config.advantage_estimator, config.plugins).needs,
    }
    return [field for field, is_wanted in wanted.items() if is_wanted]
