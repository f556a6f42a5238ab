"""What every `Trainer` must do. An implementation joins by an entry in `IMPLEMENTATIONS`."""

from functools import cache, partial
from unittest.mock import patch

import numpy as np
import pytest
import torch

from relax_backends import ModelConfig, Policy, TorchTrainer, TrainerConfig, inspect_model
from relax_backends.megatron import families as megatron_families
from relax_backends.model import spec as model_spec
from relax_core import Prompt, RunError, Sample
from relax_core.offline.losses import DpoLoss
from tiny_models import EOS_ID, FAMILIES, load_reference, reference_log_probs, shared_reference
from trainer_ranks import Likelihood, RankedMegatron, RankedTrainer


@cache
def _spec(folder, device):
    return inspect_model(ModelConfig(hf_checkpoint=str(folder), device=device, dtype="float32"))


def torch_trainer(folder, config, total_updates, device="cpu"):
    return TorchTrainer(Policy(_spec(folder, device), trainable=True), config, total_updates)


def torch_plain(*args):
    with patch.dict(model_spec.FAMILIES, clear=True):
        return torch_trainer(*args)


def sharded(folder, config, total_updates, device="cpu", **options):
    return RankedTrainer(_spec(folder, device), config, total_updates, **options)


def megatron(folder, config, total_updates, device="cpu", **layout):
    return RankedMegatron(_spec(folder, device), config, total_updates, **layout)


IMPLEMENTATIONS = [
    pytest.param(torch_trainer, id="torch"),
    pytest.param(torch_plain, id="torch-plain"),
    pytest.param(lambda *args: torch_trainer(*args, "cuda"), id="torch-cuda", marks=pytest.mark.gpu),
    pytest.param(sharded, id="sharded"),
    pytest.param(partial(sharded, plain=True), id="sharded-plain"),
    pytest.param(partial(sharded, device="cuda", ranks=1), id="sharded-cuda", marks=pytest.mark.gpu),
    pytest.param(partial(megatron, pipeline_model_parallel_size=2), id="megatron-pp", marks=pytest.mark.backends),
    pytest.param(partial(megatron, tensor_model_parallel_size=2), id="megatron-tp", marks=pytest.mark.backends),
    pytest.param(
        partial(megatron, device="cuda", ranks=1), id="megatron-cuda", marks=[pytest.mark.backends, pytest.mark.gpu]
    ),
]


def for_families(families):
    """Run a test for each implementation, on those of `families` that it supports."""
    cases = [
        pytest.param(*implementation.values, family, id=f"{implementation.id}-{family}", marks=implementation.marks)
        for implementation in IMPLEMENTATIONS
        for family in families
        if family in megatron_families.FAMILIES or not implementation.id.startswith("megatron")
    ]
    return pytest.mark.parametrize(("implementation", "family"), cases)


@pytest.fixture(params=IMPLEMENTATIONS)
def implementation(request):
    return request.param


@pytest.fixture
def make_trainer(implementation, tiny_model):
    def make(folder=None, **settings):
        return implementation(folder or tiny_model(), TrainerConfig(**{"lr": 1e-2, **settings}), 6)

    return make


def sample_of(prompt, response):
    sample = Sample.from_prompt(Prompt(tokens=prompt))
    sample.append_sampled(response, [0] * len(response), [0] * len(response))
    return sample


SAMPLES = [
    sample_of([9, 8, 7], [20, 21, 22, 23, 24, 25]),
    sample_of([3], [4]),
    sample_of([9, 8, 7], [20, 30]),
    sample_of([9, 8], []),
]


def weights_of(trainer):
    return {name: tensor.cpu().clone() for name, tensor in trainer.weights()}


def assert_log_probs_match(trainer, model, samples, temperature):
    for sample, actual in zip(samples, trainer.log_probs(samples, temperature), strict=True):
        expected = reference_log_probs(model, sample.tokens, temperature or 1)[0].detach().numpy()
        assert actual.dtype == np.float32
        np.testing.assert_allclose(actual, np.where(sample.loss_mask, [0, *expected], 0), atol=1e-4)


@for_families(FAMILIES)
def test_trainer_log_probs_align_with_tokens_in_the_callers_order(make_trainer, tiny_model, family):
    folder = tiny_model(family)
    assert_log_probs_match(make_trainer(folder), shared_reference(folder), SAMPLES, 0.6)


def test_trainer_greedy_log_probs_are_unscaled(make_trainer, tiny_model):
    assert_log_probs_match(make_trainer(), shared_reference(tiny_model()), SAMPLES, 0)


def test_trainer_pad_equals_eos_is_attended_to_and_trained(make_trainer, tiny_model):
    sample = sample_of([EOS_ID, 5, EOS_ID, 6], [EOS_ID])
    trainer = make_trainer(lr=1e-3)
    assert_log_probs_match(trainer, shared_reference(tiny_model()), [sample], 1.0)
    (before,) = trainer.log_probs([sample], 1.0)
    trainer.step([sample], Likelihood())
    assert trainer.log_probs([sample], 1.0)[0][-1] > before[-1] + 0.01


@pytest.mark.parametrize("clip_grad", [0, 0.5, 1e6])
def test_trainer_steps_equal_torchs_adamw(make_trainer, tiny_model, clip_grad):
    # With a large epsilon the update depends on the gradient's scale, and so shows clipping.
    adam = {"adam_beta1": 0.8, "adam_beta2": 0.9, "adam_eps": 1e-2, "weight_decay": 0.3}
    trainer = make_trainer(clip_grad=clip_grad, lr_warmup_iters=2, max_tokens_per_gpu=6, **adam)
    model = load_reference(tiny_model())
    groups = [{"params": [tensor], "weight_decay": 0.3 * (tensor.ndim > 1)} for tensor in model.parameters()]
    optimizer = torch.optim.AdamW(groups, betas=(0.8, 0.9), eps=1e-2)
    for rate in (0.005, 0.01, 0.01):
        loss = entropy = 0
        for sample in SAMPLES:
            log_probs, distributions = reference_log_probs(model, sample.tokens, Likelihood.temperature)
            loss -= log_probs[sample.loss_mask[1:]].sum()
            entropy += torch.special.entr(distributions.exp())[sample.loss_mask[1:]].sum().item()
        optimizer.zero_grad()
        loss.backward()
        norm = torch.nn.utils.clip_grad_norm_(model.parameters(), clip_grad or torch.inf)
        for group in optimizer.param_groups:
            group["lr"] = rate
        optimizer.step()
        expected = {"loss": loss.item(), "entropy": entropy, "grad_norm": norm.item(), "lr": rate}
        assert trainer.step(SAMPLES, Likelihood()) == pytest.approx(expected, rel=1e-3)
    torch.testing.assert_close(weights_of(trainer), dict(model.named_parameters()), atol=1e-4, rtol=0)


def test_trainer_sgd_steps_follow_the_gradient_with_no_momentum(make_trainer, tiny_model):
    trainer, model = (
        make_trainer(optimizer="sgd", clip_grad=0, weight_decay=0.3, lr=1e-3),
        load_reference(tiny_model()),
    )
    for _ in range(2):
        model.zero_grad()
        for sample in SAMPLES:
            log_probs, _ = reference_log_probs(model, sample.tokens, Likelihood.temperature)
            (-log_probs[sample.loss_mask[1:]].sum()).backward()
        for tensor in model.parameters():
            tensor.data -= 1e-3 * (tensor.grad + 0.3 * (tensor.ndim > 1) * tensor.data)
        trainer.step(SAMPLES, Likelihood())
    torch.testing.assert_close(weights_of(trainer), dict(model.named_parameters()), atol=1e-5, rtol=0)


def test_trainer_step_with_nothing_to_train_changes_nothing(make_trainer):
    trainer = make_trainer()
    before = weights_of(trainer)
    assert trainer.step(SAMPLES[-1:], Likelihood()) == {"loss": 0, "grad_norm": 0, "lr": 1e-2}
    torch.testing.assert_close(weights_of(trainer), before, atol=0, rtol=0)


def test_trainer_non_finite_gradient_leaves_no_trace(make_trainer):
    trainer, untouched = make_trainer(lr_warmup_iters=3), make_trainer(lr_warmup_iters=3)
    with pytest.raises(RunError, match="not finite"):
        trainer.step(SAMPLES, Likelihood(torch.inf))
    torch.testing.assert_close(weights_of(trainer), weights_of(untouched), atol=0, rtol=0)
    assert trainer.step(SAMPLES, Likelihood()) == pytest.approx(untouched.step(SAMPLES, Likelihood()))


@for_families(["llama", "qwen3_moe", "gpt2"])
def test_trainer_continues_exactly_after_save_and_load(make_trainer, tiny_model, tmp_path, family):
    unbroken, resumed = (make_trainer(tiny_model(family), lr_decay_style="cosine") for _ in range(2))
    for _ in range(2):
        unbroken.step(SAMPLES, Likelihood())
    unbroken.save(tmp_path)
    assert {path.suffix for path in tmp_path.rglob("*") if path.is_file()} == {".safetensors", ".json"}
    resumed.step(SAMPLES[:1], Likelihood())
    resumed.load(tmp_path)
    # A GPU's atomic additions have no fixed order.
    tolerance = 0 if next(iter(resumed.weights()))[1].is_cpu else 1e-3
    for _ in range(2):
        expected = unbroken.step(SAMPLES, Likelihood())
        assert resumed.step(SAMPLES, Likelihood()) == pytest.approx(expected, rel=tolerance, abs=0)
    torch.testing.assert_close(weights_of(resumed), weights_of(unbroken), atol=tolerance, rtol=0)


def test_trainer_saves_while_asleep_and_continues_after_waking(make_trainer, tmp_path):
    rested, unbroken, resumed = (make_trainer() for _ in range(3))
    for _ in range(3):
        assert rested.step(SAMPLES, Likelihood()) == pytest.approx(unbroken.step(SAMPLES, Likelihood()), rel=1e-3)
        before = weights_of(rested)
        rested.sleep()
        rested.sleep()
        rested.save(tmp_path)
        rested.wake()
        rested.wake()
        resumed.load(tmp_path)
        for trainer in (rested, resumed):
            torch.testing.assert_close(weights_of(trainer), before, atol=0, rtol=0)


@pytest.mark.parametrize("limits", [{"max_tokens_per_gpu": 8}, {"micro_batch_size": 1}, {"micro_batch_size": 3}])
def test_trainer_keeps_a_pair_together_and_gives_dpos_gradient(make_trainer, tiny_model, limits):
    # Two pairs have one prompt, so the order of the tree puts their sides between each other's.
    rows = [([9, 8, 7], [20, 21], [40]), ([9, 8, 7], [30], [50, 51, 52, 53, 54, 55]), ([3, 4], [5, 6], [5, 7])]
    model, samples, expected = load_reference(tiny_model()), [], 0
    for pair, (prompt, *sides) in enumerate(rows):
        ratios = []
        for side, response in enumerate(sides):
            samples.append(sample := sample_of(prompt, response))
            sample.group_id, sample.pair_id, sample.trajectory_id = pair, pair, side
            sample.ref_log_probs = np.where(sample.loss_mask, -4.0 - pair / 2, 0).astype(np.float32)
            ratios.append(reference_log_probs(model, sample.tokens)[0][len(prompt) - 1 :].sum())
            ratios[-1] = ratios[-1] - float(sample.ref_log_probs.sum())
        expected = expected + torch.log1p(torch.exp(-0.3 * (ratios[0] - ratios[1]))) / len(rows)
    expected.backward()
    trainer = make_trainer(optimizer="sgd", clip_grad=0, lr=0.1, **limits)
    assert trainer.step(samples, DpoLoss(samples, beta=0.3))["loss"] == pytest.approx(expected.item(), rel=1e-4)
    moved = {name: tensor.detach() - 0.1 * tensor.grad for name, tensor in model.named_parameters()}
    torch.testing.assert_close(weights_of(trainer), moved, atol=1e-5, rtol=0)
