"""An update that Megatron's ranks get in rounds, against the same update made whole by the torch trainer."""

import pytest

from backends.megatron_checks import EP, FOUR, PP, TP, megatron, single, weights_of, worst_error
from relax_backends import TrainerConfig
from streamed_steps import config_of, streamed_step, uneven_groups, whole_step

pytestmark = pytest.mark.backends

SGD = TrainerConfig(optimizer="sgd", lr=0.5, clip_grad=0, weight_decay=0, max_tokens_per_gpu=48)


@pytest.mark.parametrize(
    ("family", "layout"),
    [
        pytest.param("qwen3", {"ranks": 1}, id="one"),
        pytest.param("qwen3", {"megatron_options": {"overlap_grad_reduce": True}}, id="dp-overlapped"),
        pytest.param("qwen3_moe", EP, id="ep"),
        pytest.param("qwen3", TP | FOUR, id="tp-dp"),
        pytest.param("qwen3", PP, id="pp"),
    ],
)
def test_megatron_streamed_gradient_equals_the_whole_steps(tiny_model, family, layout):
    folder = tiny_model(family, tie_word_embeddings=True)
    streamed, whole = megatron(folder, SGD, **layout), single(folder, SGD)
    for settings in ({"kl_loss_coef": 0.1, "loss_aggregation": "prompt"}, {"advantage_estimator": "gspo"}):
        config, start = config_of(**settings), weights_of(whole)
        groups = uneven_groups(config)
        for sample in (sample for group in groups[-3:] for sample in group.samples):
            sample.advantages *= 0  # With no KL term, the last round then has nothing to train.
        expected = whole_step(whole, config, groups)
        metrics, early = streamed.call(lambda trainer: streamed_step(trainer, config, groups, given_up_after=6))  # noqa: B023
        changes = [{name: new - start[name] for name, new in trainer.weights()} for trainer in (streamed, whole)]
        assert worst_error(*changes) < 1e-3
        assert {name: metrics[name] for name in expected} == pytest.approx(expected, rel=1e-3, abs=1e-5)
        assert early >= 2
