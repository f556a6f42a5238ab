import numpy as np
import pytest
import torch

from relax_backends import TorchCritic, TrainerConfig
from tiny_models import VOCAB_SIZE, load_reference
from trainer_ranks import gradient, host_as_accelerator, saved_weights


class SquaredError:
    """Towards each token's id over 100, so that a value at the wrong position changes the result."""

    temperature = 0.5

    def __call__(self, samples, values, entropy):
        targets = torch.tensor(np.concatenate([sample.tokens[sample.loss_mask] for sample in samples]) / 100)
        return (values - targets.to(values)).square().sum(), {"entropy": entropy.sum()}


@pytest.fixture
def samples(sample_of):
    return [
        sample_of([5, 6, 7], [8, 9, 10, 11]),
        sample_of([5, 6, 7], [8, 9, 40, 41, 42], holes=[5]),
        sample_of([5, 60], [61]),
        sample_of([7], []),
    ]


@pytest.mark.parametrize("family", ["llama", "qwen3_moe", "gpt2", "gemma2", "mamba"])
def test_critic_values_and_gradients_are_those_of_transformers(spec_of, samples, family):
    spec = spec_of(family)
    critic, model = TorchCritic(spec, TrainerConfig()), load_reference(spec.name)
    assert not any(values.any() for values in critic.values(samples))
    torch.manual_seed(0)
    head = torch.nn.Linear(32, 1)
    critic._policy.load_weights(head.named_parameters("lm_head"))
    for sample, actual in zip(samples, critic.values(samples), strict=True):
        hidden = model.base_model(torch.tensor(sample.tokens)[None], use_cache=False).last_hidden_state
        values = torch.cat([torch.zeros(1), head(hidden)[0, :-1, 0]]) * torch.tensor(sample.loss_mask)
        np.testing.assert_allclose(actual, values.detach(), atol=1e-5)
        SquaredError()([sample], values[sample.loss_mask], values)[0].backward()
    named = [*model.base_model.named_parameters(model.base_model_prefix), *head.named_parameters("lm_head")]
    gradients, totals = gradient(critic, samples, SquaredError())
    torch.testing.assert_close(gradients, {name: tensor.grad for name, tensor in named}, atol=2e-4, rtol=1e-3)
    assert totals["entropy"] == 0


def test_critic_keeps_nothing_of_an_untied_head(spec_of, tmp_path):
    critic = TorchCritic(spec_of(tie_word_embeddings=False), TrainerConfig())
    critic.save(tmp_path)
    for tensors in (saved_weights(tmp_path).values(), critic._policy.module.parameters()):
        assert sum(len(tensor) == VOCAB_SIZE for tensor in tensors) == 1


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_critic_learns_and_continues_exactly_after_a_sleep_and_a_load(spec_of, samples, device, tmp_path, dtype):
    spec, config = spec_of(device=device, dtype=dtype), TrainerConfig(lr=3e-3, gradient_checkpointing=True)
    unbroken, resumed = TorchCritic(spec, config), TorchCritic(spec, config)
    for tensor in unbroken._policy.tensors():
        # On a CPU they may be mapped from the model's file, which cannot be freed.
        tensor.data = tensor.data.clone()
    losses = [unbroken.step(samples, SquaredError())["loss"] for _ in range(15)]
    assert losses[-1] < 0.3 * losses[0]
    with host_as_accelerator():
        unbroken.sleep()
        unbroken.save(tmp_path)
        unbroken.wake()
    resumed.load(tmp_path)
    assert resumed.step(samples, SquaredError()) == unbroken.step(samples, SquaredError())
    np.testing.assert_equal(resumed.values(samples), unbroken.values(samples))
