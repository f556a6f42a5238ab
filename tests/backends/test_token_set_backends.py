"""Sampling masks and top-k distillation in Megatron, against transformers' whole logits."""

import pytest

from backends.megatron_checks import CP, FOUR, PP, SGD, SP, TP, log_prob_error, megatron, spec_in, worst_error
from relax_backends import Policy
from relax_backends.trainer.forward import TorchForward
from tiny_models import VOCAB_SIZE
from token_set_checks import (
    assert_gives_its_top_k,
    assert_log_probs_follow_masks,
    expected,
    loss_of,
    samples_with_sets,
)

pytestmark = pytest.mark.backends


@pytest.mark.parametrize(
    "layout", [pytest.param(TP | SP | CP | FOUR, id="tp-cp"), pytest.param(PP | FOUR, id="pp-dp")]
)
def test_megatron_scores_token_sets_across_its_ranks(tiny_model, layout):
    # Two ranks must pad an odd vocabulary.
    folder, teacher = tiny_model("qwen3", vocab_size=VOCAB_SIZE + 1), tiny_model("qwen3", seed=1)
    trainer, samples = megatron(folder, SGD, **layout), samples_with_sets(teacher)
    for some, kind in ((samples, "reverse_kl"), (samples[:1], "jsd")):
        found, totals = trainer.gradient(some, loss_of(some, kind))
        wanted, value = expected(folder, teacher, some, kind)
        assert totals["loss"] == value
        assert worst_error(found, wanted) < 1e-3
    assert_log_probs_follow_masks(trainer, folder, samples)
    frozen = megatron(folder, SGD, frozen=True, **layout)
    assert log_prob_error(frozen, TorchForward(Policy(spec_in(folder)), SGD), samples) < 1e-4
    for k in (5, VOCAB_SIZE - 3):  # The second is more than one rank holds.
        assert_gives_its_top_k(_FirstRank(frozen), folder, samples, k)


class _FirstRank:
    def __init__(self, model):
        self.top_log_probs = lambda *arguments: model.each(lambda own: own.top_log_probs(*arguments))[0]
