import pytest

from relax_core import AlgorithmConfig, RolloutConfig


@pytest.mark.parametrize(
    ("config", "settings", "message"),
    [
        (RolloutConfig, {"global_batch_size": 30}, "does not divide.*Try 32"),
        (RolloutConfig, {"global_batch_size": 128}, "Try 64"),
        (RolloutConfig, {"over_sampling_batch_size": 4}, "smaller than rollout_batch_size"),
        (RolloutConfig, {"rollout_stop": [""]}, "empty string"),
        (AlgorithmConfig, {"kl_coef": 0.1, "kl_loss_coef": 0.1}, "KL twice"),
        (AlgorithmConfig, {"use_tis": True, "use_rollout_logprobs": True}, "nothing to correct"),
        (AlgorithmConfig, {"tis_clip_low": 3}, "above tis_clip"),
        (AlgorithmConfig, {"entropy_coef": float("nan")}, "finite"),
    ],
)
def test_config_refuses_settings_that_cannot_work(config, settings, message):
    with pytest.raises(ValueError, match=message):
        config(**settings)
