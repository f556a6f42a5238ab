"""Qwen3.5 and Mistral in the Megatron trainer, against plain transformers."""

from copy import deepcopy
from functools import cache

import numpy as np
import pytest
import torch
from safetensors.torch import load_file

from backends.family_models import DENSE, MISTRAL, MOE, folder_of
from backends.megatron_checks import (
    ADAM,
    CP,
    EP,
    FOUR,
    PP,
    SAMPLES,
    SGD,
    SP,
    SPLIT,
    TP,
    assert_identical,
    compare,
    megatron,
    single,
    spec_in,
    weights_of,
    worst_error,
)
from relax_backends import TrainerConfig
from relax_backends.megatron.config import MegatronConfig
from relax_backends.megatron.families import unsupported_reason
from relax_backends.megatron.layout import ParallelLayout
from relax_backends.trainer.export import export_model
from relax_core import InputError
from tiny_models import VOCAB_SIZE, load_reference, reference_log_probs
from trainer_ranks import Likelihood

ONE_PACK = TrainerConfig(max_tokens_per_gpu=512)
TP4 = {"tensor_model_parallel_size": 4} | FOUR


def trained(trainer, samples=SAMPLES):
    found = trainer.log_probs(samples, Likelihood.temperature)
    return [values[sample.loss_mask] for sample, values in zip(samples, found, strict=True)]


@cache
def in_transformers(folder, dtype=torch.float32):
    """The log-probs of one sequence at a time, and the gradient of `Likelihood`."""
    model = load_reference(folder).to(dtype)
    scored = [
        reference_log_probs(model, each.tokens, Likelihood.temperature)[0][each.loss_mask[1:]] for each in SAMPLES
    ]
    (-torch.cat(scored).sum()).backward()
    return torch.cat(scored).detach().float().numpy(), {name: each.grad for name, each in model.named_parameters()}


@pytest.mark.backends
@pytest.mark.parametrize(
    ("family", "layout"),
    [
        pytest.param(DENSE, TP, id="dense-tp"),
        pytest.param(MOE, TP, id="moe-tp"),
        pytest.param(MISTRAL, TP, id="mistral-tp"),
        pytest.param(DENSE, PP | {"recompute_granularity": "full"}, id="dense-pp-recomputed"),
        pytest.param(MOE, CP | EP, id="moe-cp-ep"),
        pytest.param(DENSE, TP | SP | CP | FOUR, id="dense-tp-sp-cp"),
        pytest.param(MISTRAL, TP | SP | CP | FOUR, id="mistral-tp-sp-cp"),
        pytest.param(DENSE, TP4, id="dense-tp4"),
    ],
)
def test_megatron_family_matches_transformers(family, layout, record_property):
    trainer, (log_probs, gradient) = (
        megatron(folder_of(family), ONE_PACK, **layout),
        in_transformers(folder_of(family)),
    )
    gap = np.abs(np.concatenate(trained(trainer)) - log_probs).max()
    error = worst_error(trainer.gradient(SAMPLES, Likelihood())[0], gradient)
    record_property("errors", {"log_probs": float(gap), "gradient": error})
    assert gap < 1e-4
    assert error < 1e-3


@pytest.mark.backends
@pytest.mark.parametrize("layout", [CP, TP | SP], ids=["cp", "tp-sp"])
def test_megatron_no_state_passes_between_the_samples_of_a_pack(layout):
    trainer = megatron(folder_of(DENSE), ONE_PACK, **layout)
    assert trainer.call(lambda each: len(each._micro_batches(SAMPLES))) == 1
    before = trained(trainer)
    for index in range(len(SAMPLES)):
        samples = deepcopy(SAMPLES)
        samples[index].tokens[:] = (samples[index].tokens + 1) % VOCAB_SIZE
        changed = [not np.array_equal(*pair) for pair in zip(before, trained(trainer, samples), strict=True)]
        assert np.flatnonzero(changed).tolist() == [index]


@pytest.mark.backends
@pytest.mark.parametrize(
    ("family", "architecture", "config", "layout"),
    [
        (DENSE, {"attention_bias": True, "tie_word_embeddings": True}, SGD, TP),
        (MOE, {}, ADAM, TP | SPLIT),
        (MISTRAL, {"sliding_window": None}, SGD, TP),
    ],
)
def test_megatron_family_steps_as_the_torch_trainer_does(family, architecture, config, layout):
    folder = folder_of(family, **architecture)
    compare(megatron(folder, config, **layout), single(folder, config))


@pytest.mark.backends
@pytest.mark.parametrize("family", [DENSE, MOE, MISTRAL])
def test_megatron_family_conversion_there_and_back_is_exact(family, tmp_path):
    folder = folder_of(family)
    trainer = megatron(folder, **TP)
    assert_identical(weights_of(trainer), dict(load_reference(folder).named_parameters()))
    trainer.save(tmp_path / "saved")
    export_model(spec_in(folder), tmp_path / "saved", tmp_path / "exported")
    assert_identical(*(load_file(each / "model.safetensors") for each in (tmp_path / "exported", folder)))


@pytest.mark.backends
@pytest.mark.parametrize("layout", [TP, pytest.param({"ranks": 1, "device": "cuda"}, marks=pytest.mark.gpu)])
@pytest.mark.parametrize("family", [DENSE, MOE, MISTRAL])
def test_megatron_family_in_bfloat16_errs_about_as_much_as_transformers(family, layout):
    folder = folder_of(family)
    trainer, (log_probs, gradient) = megatron(folder, ONE_PACK, dtype="bfloat16", **layout), in_transformers(folder)

    def errors(found_log_probs, found_gradient):
        squares = sum(float((found_gradient[name] - each).square().sum()) for name, each in gradient.items())
        return np.array([np.median(np.abs(found_log_probs - log_probs)), squares**0.5])

    ours = errors(np.concatenate(trained(trainer)), trainer.gradient(SAMPLES, Likelihood())[0])
    ratios = ours / errors(*in_transformers(folder, torch.bfloat16))
    assert 0.1 < ratios.min() < ratios.max() < 2


@pytest.mark.parametrize(
    ("architecture", "layout", "message"),
    [
        ({"linear_num_key_heads": 1}, TP, "tensor-model-parallel-size 2 does not divide the model's 1 Gated DeltaNet"),
        ({"linear_num_key_heads": 2}, TP | CP, "context-parallel-size 2 does not .* on each tensor-parallel rank"),
        ({"shared_expert_intermediate_size": 9}, TP, "9 units in the shared expert"),
    ],
)
def test_megatron_refuses_a_layout_that_does_not_divide_qwen3_5(architecture, layout, message):
    config = spec_in(folder_of(MOE, **architecture)).architecture
    with pytest.raises(InputError, match=message):
        ParallelLayout.of(MegatronConfig(train_backend="megatron", **layout)).check(config, 4)


def test_megatron_refuses_what_would_be_wrong_for_qwen3_5():
    spec = deepcopy(spec_in(folder_of(DENSE)))
    assert unsupported_reason(spec) is None
    assert "no packed sequences" in unsupported_reason(spec, {"deterministic_mode": True})
    spec.text_config.rope_parameters["rope_type"] = "yarn"
    assert "yarn scales only a part" in unsupported_reason(spec)
