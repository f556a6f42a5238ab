"""What the torch trainer promises beyond the `Trainer` contract."""

import json

import pytest
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer, GenerationConfig

from relax_backends import ModelConfig, Policy, TorchTrainer, TrainerConfig, inspect_model
from relax_backends.trainer.checkpoint import saved_weights
from relax_backends.trainer.export import export_model
from relax_backends.trainer.optimizer import learning_rate
from relax_core import InputError, RunError
from tiny_models import CHAT_TEMPLATE, save_tiny_model
from trainer_ranks import host_as_accelerator


class Likelihood:
    temperature = 1.0

    def __call__(self, samples, log_probs, entropy):
        return -log_probs.sum(), {}


@pytest.fixture
def step(sample_of):
    return lambda trainer: trainer.step([sample_of([5, 6], [7, 8, 9])], Likelihood())


def trainer_of(spec, lr=1e-2, **settings):
    policy = Policy(spec, trainable=True)
    return TorchTrainer(policy, TrainerConfig(lr=lr, **settings)), policy


@pytest.mark.parametrize(
    ("style", "expected"),
    [
        ("constant", [0.5, 1, 1, 1, 1, 1, 1, 1]),
        ("linear", [0.5, 1, 1, 0.8, 0.6, 0.4, 0.2, 0.2]),
        ("cosine", [0.5, 1, 1, 0.882843, 0.6, 0.317157, 0.2, 0.2]),
    ],
)
def test_optimizer_warms_up_then_decays(style, expected):
    config = TrainerConfig(lr=1, min_lr=0.2, lr_warmup_iters=2, lr_decay_style=style)
    assert [learning_rate(config, done, 6) for done in range(8)] == pytest.approx(expected, abs=1e-6)


def test_optimizer_accumulates_updates_too_small_for_bfloat16(spec_of, device, step):
    trainer, policy = trainer_of(spec_of(device=device, dtype="bfloat16"), lr=1e-4)
    weight, master = policy.parameters["model.norm.weight"], policy.masters["model.norm.weight"]
    assert (weight.dtype, master.dtype) == (torch.bfloat16, torch.float32)
    start = master.clone()
    for _ in range(10):
        step(trainer)
    # Near 1, bfloat16 values are at least 0.004 apart.
    assert (master - start).abs().median().item() == pytest.approx(1e-3, rel=0.1)
    assert torch.equal(weight, master.bfloat16())


@pytest.mark.parametrize("restarted", [False, True])
def test_trainer_bfloat16_continues_exactly_from_a_checkpoint(spec_of, step, tmp_path, restarted):
    unbroken, policy = trainer_of(spec_of(dtype="bfloat16"), lr=1e-4)
    step(unbroken)
    unbroken.save(tmp_path / "new")
    metrics, masters = step(unbroken), {name: master.clone() for name, master in policy.masters.items()}
    # A restarted actor builds its trainer on the policy that the engine still holds.
    policy = policy if restarted else Policy(policy.spec, trainable=True)
    resumed = TorchTrainer(policy, TrainerConfig(lr=1e-4))
    resumed.load(tmp_path / "new")
    assert step(resumed) == metrics
    torch.testing.assert_close(policy.masters, masters, atol=0, rtol=0)


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("trainer.json", '{"format_version": 99}', "newer release"),
        ("trainer.json", "{", "Cannot read"),
        ("model.safetensors", "", "Cannot read"),
        ("optimizer.safetensors", "", "Cannot read"),
    ],
)
def test_trainer_refuses_a_bad_checkpoint_untouched(spec_of, step, tmp_path, name, content, message):
    trainer, _ = trainer_of(spec_of())
    trainer.save(tmp_path)
    (tmp_path / name).write_text(content)
    step(trainer)
    before = {key: tensor.clone() for key, tensor in trainer.weights()}
    with pytest.raises(InputError, match=message):
        trainer.load(tmp_path)
    torch.testing.assert_close(dict(trainer.weights()), before, atol=0, rtol=0)


def test_trainer_refuses_the_checkpoint_of_another_model(spec_of, tmp_path):
    trainer_of(spec_of("qwen2"))[0].save(tmp_path)
    with pytest.raises(InputError, match="another model"):
        trainer_of(spec_of())[0].load(tmp_path)


@pytest.mark.parametrize(("family", "tied"), [("llama", True), ("qwen3_moe", False), ("gpt2", True)])
def test_export_gives_transformers_the_master_weights(spec_of, step, tmp_path, family, tied):
    spec = spec_of(family, dtype="bfloat16", tie_word_embeddings=tied)
    trainer, policy = trainer_of(spec)
    step(trainer)
    trainer.save(tmp_path)
    export_model(spec, tmp_path, tmp_path / "out")
    model = AutoModelForCausalLM.from_pretrained(tmp_path / "out")
    torch.testing.assert_close(dict(model.named_parameters()), policy.masters, atol=0, rtol=0)
    assert model.generate(torch.tensor([[5, 6]]), max_new_tokens=1).shape == (1, 3)
    assert AutoTokenizer.from_pretrained(tmp_path / "out").chat_template == CHAT_TEMPLATE


def test_export_keeps_a_generation_config_that_transformers_would_not_save(tmp_path):
    folder = save_tiny_model(tmp_path / "model")
    (folder / "generation_config.json").write_text(json.dumps({"temperature": 0.6, "eos_token_id": [0, 7]}))
    spec = inspect_model(ModelConfig(hf_checkpoint=str(folder), device="cpu"))
    trainer_of(spec)[0].save(tmp_path)
    export_model(spec, tmp_path, tmp_path / "out")
    exported = GenerationConfig.from_pretrained(tmp_path / "out")
    assert (exported.temperature, exported.eos_token_id) == (0.6, [0, 7])


def test_trainer_loads_a_checkpoint_that_does_not_count_its_ranks(spec_of, step, tmp_path):
    saved, resumed = (trainer_of(spec_of())[0] for _ in range(2))
    step(saved)
    saved.save(tmp_path)
    (tmp_path / "trainer.json").write_text('{"format_version": 1, "updates": 1}')
    resumed.load(tmp_path)
    assert step(resumed) == step(saved)


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_offload_frees_every_tensor_and_restores_it(spec_of, device, step, tmp_path, dtype):
    trainer, policy = trainer_of(spec_of(device=device, dtype=dtype, tie_word_embeddings=True))
    held = [*policy.module.parameters(), *policy.module.buffers(), *policy.masters.values()]
    for tensor in held:
        # On a CPU they may be mapped from the model's file, which cannot be freed.
        tensor.data = tensor.data.clone()
    for _ in range(3):
        step(trainer)
        tensors = [*held, *trainer._optimizer.state().values()]
        before = [tensor.clone() for tensor in tensors]
        masters = {name: master.cpu().clone() for name, master in policy.masters.items()}
        with host_as_accelerator():
            trainer.sleep()
            trainer.sleep()
        left = sum(tensor.untyped_storage().nbytes() for tensor in tensors)
        trainer.save(tmp_path)
        for use in (step, TorchTrainer.weights, lambda asleep: asleep.load(tmp_path)):
            with pytest.raises(RunError, match="asleep"):
                use(trainer)
        trainer.wake()
        trainer.wake()
        assert left == 0
        torch.testing.assert_close(tensors, before, atol=0, rtol=0)
        torch.testing.assert_close(saved_weights(tmp_path), masters, atol=0, rtol=0)
    assert policy.module.lm_head.weight is policy.module.get_input_embeddings().weight


def test_offload_leaves_a_cpu_trainer_working(spec_of, step):
    trainer, _ = trainer_of(spec_of())
    trainer.sleep()
    assert step(trainer) == step(trainer_of(spec_of())[0])


@pytest.mark.gpu
@pytest.mark.parametrize("pinned", [False, True])
def test_offload_returns_the_gpus_memory(spec_of, step, pinned):
    trainer, policy = trainer_of(spec_of(device="cuda", dtype="bfloat16"), pinned_offload=pinned)
    step(trainer)
    before = {name: weight.cpu() for name, weight in policy.masters.items()}
    awake = torch.cuda.memory_allocated()
    trainer.sleep()
    freed = awake - torch.cuda.memory_allocated()
    trainer.wake()
    assert freed >= 14 * policy.spec.parameter_count
    torch.testing.assert_close(dict(policy.masters), before, atol=0, rtol=0, check_device=False)
