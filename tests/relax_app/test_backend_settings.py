import pytest

from relax_app.config import TrainConfig
from relax_backends import model_for, unused_settings

GPUS = {"resource": {"actor": (1, 2), "rollout": (1, 2)}}
MEGATRON = {**GPUS, "train_backend": "megatron"}


@pytest.mark.parametrize(
    ("name", "used", "unused"),
    [
        ("kernels", MEGATRON, {**MEGATRON, "rollout_backend": "sglang"}),
        ("kernels", {"family": "gpt2"}, {**MEGATRON, "rollout_backend": "sglang"}),
        ("kv_cache_gib", {"rollout_backend": "sglang"}, {"rollout_backend": "sglang", "sglang_urls": ["http://a"]}),
        ("sequence_parallel", {**MEGATRON, "tensor_model_parallel_size": 2}, MEGATRON),
        ("recompute_num_layers", {**MEGATRON, "recompute_granularity": "full"}, MEGATRON),
    ],
)
def test_backends_tell_a_setting_that_has_no_effect(tiny_model, name, used, unused):
    def is_unused(family="llama", **settings):
        config = TrainConfig.model_construct(hf_checkpoint=str(tiny_model(family)), device="cpu", **settings)
        return name in unused_settings(config, model_for("actor", config))

    assert not is_unused(**used)
    assert is_unused(**unused)
