"""Images, video and audio in the Megatron trainer, against plain transformers and the torch trainer."""

from dataclasses import replace
from functools import cache

import numpy as np
import pytest
import torch

from backends.family_models import WRAPPERS
from backends.media_rows import model_folder, qwen3_vl_with_experts, rows
from backends.megatron_checks import (
    ADAM,
    CP,
    EP,
    FOUR,
    PP,
    SGD,
    SP,
    SPLIT,
    TP,
    assert_identical,
    compare,
    log_prob_error,
    losses,
    make_samples,
    megatron,
    single,
    spec_in,
    weights_of,
)
from relax_backends import Policy, TorchTrainer
from relax_backends.megatron.config import MegatronConfig
from relax_backends.megatron.families import unsupported_reason
from relax_backends.megatron.layout import ParallelLayout
from relax_core import InputError
from trainer_ranks import RankedMegatron, saved_weights

VL, OMNI, SMOL = "qwen3_vl", "qwen3_omni_moe", "smolvlm"
RECOMPUTED = {"recompute_granularity": "full"}


@cache
def samples_of(family):
    """The first has no media, and two share theirs. One response holds a placeholder's id, as a plain token."""
    samples = make_samples([row.prompt for row in (*rows(family), rows(family)[1])])
    samples[2].tokens[-5] = spec_in(model_folder(family)).architecture.image_token_id
    return samples


@pytest.mark.backends
@pytest.mark.parametrize("name", [VL, OMNI, SMOL, "qwen3_5", "mistral3", *WRAPPERS])
def test_megatron_media_match_transformers_and_the_torch_trainer_at_tp_2(name, record_property):
    family, make = WRAPPERS.get(name, (name, lambda: model_folder(name)))
    folder, samples = make(), samples_of(family)
    trainer, gaps = megatron(folder, SGD, **TP), []
    for row, sample, found in zip(rows(family), samples, trainer.log_probs(samples, 1.0), strict=False):
        start = len(row.prompt.tokens)
        expected = row.expected(folder, sample.tokens[start:]) * sample.loss_mask[start:]
        gaps.append(np.abs(found[start:] - expected).max())
    assert max(gaps) < 1e-4
    record_property("errors", compare(trainer, single(folder, SGD), samples) | {"transformers": float(max(gaps))})


@pytest.mark.backends
def test_megatron_reads_qwen3_vl_with_experts():
    folder = qwen3_vl_with_experts()
    compare(megatron(folder, SGD, **TP), single(folder, SGD), samples_of(VL))


@pytest.mark.backends
def test_megatron_frozen_encoders_stay_out_of_streams_and_checkpoints(tmp_path):
    spec, samples = replace(spec_in(model_folder(OMNI)), freeze_encoders=True), samples_of(OMNI)
    ours = RankedMegatron(spec, ADAM, **TP, megatron_options={"overlap_grad_reduce": True})
    theirs = TorchTrainer(Policy(spec, trainable=True), ADAM)
    compare(ours, theirs, samples)
    ours.save(tmp_path)
    assert saved_weights(tmp_path).keys() == weights_of(ours).keys()
    assert not any("visual" in name or "audio" in name for name in weights_of(ours))
    theirs.load(tmp_path)
    ours.load(tmp_path)
    compare(ours, theirs, samples)
    with pytest.raises(InputError, match="with --freeze-encoders"):
        megatron(model_folder(OMNI), **TP).load(tmp_path)


@pytest.mark.backends
def test_megatron_forward_reads_media_and_refuses_what_its_model_cannot():
    reference = megatron(model_folder(VL), frozen=True, **TP)
    for _ in range(2):
        assert log_prob_error(reference, single(model_folder(VL)), samples_of(VL)) < 1e-4
    with pytest.raises(InputError, match="not audio"):
        reference.log_probs(samples_of(OMNI), 1.0)


@pytest.mark.backends
def test_megatron_encoders_compute_in_bfloat16_and_keep_float32_masters(tmp_path):
    folder, samples = model_folder(OMNI), samples_of(OMNI)
    trainer, exact = megatron(folder, dtype="bfloat16", **TP), single(folder)
    trainer.save(tmp_path)
    assert_identical(saved_weights(tmp_path), weights_of(exact))
    actual, expected = (np.concatenate(each.log_probs(samples, 1.0)) for each in (trainer, exact))
    assert 1e-4 < np.abs(actual - expected)[expected != 0].mean() < 0.1
    trainer.step(samples, losses(samples)[0])
    trainer.save(tmp_path)
    assert_identical(weights_of(trainer), {name: each.bfloat16() for name, each in saved_weights(tmp_path).items()})


@pytest.mark.backends
@pytest.mark.parametrize(
    ("family", "architecture", "layout"),
    [
        pytest.param(VL, {"tie_word_embeddings": True}, TP | SP | RECOMPUTED, id="tp-sp-recomputed"),
        pytest.param(OMNI, {}, CP | EP | SPLIT, id="cp-ep"),
        pytest.param(OMNI, {"num_hidden_layers": 4}, PP | RECOMPUTED, id="pp-recomputed"),
        pytest.param(SMOL, {}, PP, id="pp"),
        pytest.param(VL, {}, TP | SP | CP | FOUR, id="tp-sp-cp"),
        pytest.param("qwen3_5", {"tie_word_embeddings": True}, CP | RECOMPUTED, id="qwen3_5-cp-recomputed"),
    ],
)
def test_megatron_media_under_each_kind_of_parallelism(family, architecture, layout, record_property):
    # Short rows share a pack. A text-only one then leaves some ranks' encoders idle.
    folder, config = model_folder(family, **architecture), ADAM.model_copy(update={"max_tokens_per_gpu": 96})
    record_property("errors", compare(megatron(folder, config, **layout), single(folder, config), samples_of(family)))


@pytest.mark.backends
def test_megatron_checkpoint_with_encoders_moves_to_and_from_the_torch_trainer(tmp_path):
    """The first step has no media, and gives the encoders no gradient."""
    folder, samples = model_folder(OMNI), samples_of(OMNI)
    unbroken, loss, saved = single(folder), losses(samples)[0], None
    for index, trainer in enumerate([single(folder), megatron(folder, **SPLIT), single(folder)]):
        if saved:
            trainer.load(saved)
        some = samples if index else samples[:1]
        assert trainer.step(some, loss) == pytest.approx(unbroken.step(some, loss), rel=1e-4)
        torch.testing.assert_close(weights_of(trainer), weights_of(unbroken), atol=1e-5, rtol=0)
        trainer.save(saved := tmp_path / str(index))


def test_megatron_refuses_before_launch_what_media_rule_out():
    spec = spec_in(model_folder(VL))
    layout = ParallelLayout.of(MegatronConfig(train_backend="megatron", **PP))
    with pytest.raises(InputError, match=r"fewer than the 2 layers.* has --pipeline-model-parallel-size 1"):
        layout.check(spec.architecture, 2)
    overlap = {"overlap_grad_reduce": True}
    assert "--freeze-encoders" in unsupported_reason(spec, overlap)
    assert unsupported_reason(replace(spec, freeze_encoders=True), overlap) is unsupported_reason(spec) is None
