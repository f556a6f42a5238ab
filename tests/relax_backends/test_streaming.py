"""An update that is dealt to the ranks in rounds, against the same update made whole on one device."""

import pytest
import torch

from relax_backends import Policy, TorchTrainer, TrainerConfig
from relax_core import BUILT_IN
from streamed_steps import config_of, streamed_step, uneven_groups, whole_step
from trainer_ranks import RankedTrainer

# With plain SGD and no clipping, the change in the weights is the gradient.
SGD = TrainerConfig(optimizer="sgd", lr=1.0, clip_grad=0, weight_decay=0, max_tokens_per_gpu=48)
LOSSES = [
    *({"advantage_estimator": name} for name in BUILT_IN),
    *({"loss_aggregation": kind} for kind in ("token", "prompt", "constant")),
    {"loss_aggregation": "prompt", "mask_truncated_completions": True, "bus_sampler": "group"},
    {"kl_loss_coef": 0.1, "entropy_coef": 0.05, "use_tis": True, "bus_sampler": "sequential"},
    {"use_opsm": True, "use_rollout_logprobs": True},
    {"keep_sampling_mask": True, "rollout_top_k": 3},
    {"opd_teacher_load": "teacher", "opd_log_prob_top_k": 2},
    {"max_staleness": 1, "fully_async": True, "resource": {"actor": [1, 0], "rollout": [1, 0]}},
    {"loss_type": "sft", "n_samples_per_prompt": 1},
    {"loss_type": "sft", "n_samples_per_prompt": 1, "calculate_per_token_loss": False},
    {"loss_type": "dpo", "n_samples_per_prompt": 1},
]


def flat(trainer):
    return torch.cat([tensor.flatten() for _, tensor in sorted(trainer.weights())])


def test_streamed_update_at_staleness_0_is_the_same_bit_for_bit_whatever_the_order_of_arrival(spec_of):
    config, results = config_of(), []
    for order in (range(12), [5, 1, 0, 11, 2, 3, 9, 4, 8, 7, 6, 10]):
        trainer, groups = TorchTrainer(Policy(spec_of(), trainable=True), SGD), uneven_groups(config)
        streamed_step(trainer, config, [groups[index] for index in order])
        results.append(flat(trainer))
    assert torch.equal(*results)


@pytest.mark.parametrize("ranks", [1, 2, 4])
def test_streamed_gradient_equals_the_whole_steps_for_every_loss(spec_of, ranks, tmp_path):
    spec = spec_of()
    single = TorchTrainer(Policy(spec, trainable=True), SGD)
    streamed = RankedTrainer(spec, SGD, ranks=ranks) if ranks > 1 else TorchTrainer(Policy(spec, trainable=True), SGD)
    call = streamed.call if ranks > 1 else lambda function: function(streamed)
    single.save(tmp_path)
    start = flat(single)
    for index, settings in enumerate(LOSSES):
        config = config_of(**settings)
        groups, given_up = uneven_groups(config), 0 if config.is_offline else 6 * (index % 2)
        for trainer in (single, streamed):
            trainer.load(tmp_path)
        expected = whole_step(single, config, groups)
        metrics, early = call(lambda trainer: streamed_step(trainer, config, groups, given_up_after=given_up))  # noqa: B023
        gradient = start - flat(single)
        assert (start - flat(streamed) - gradient).norm() < 1e-4 * gradient.norm(), settings
        assert {name: metrics[name] for name in expected} == pytest.approx(expected, rel=1e-4, abs=1e-6), settings
        assert early >= (0 if config.is_offline else 2), settings
