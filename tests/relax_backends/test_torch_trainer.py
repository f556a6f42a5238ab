"""What the torch trainer promises beyond the `Trainer` contract."""

import errno
import json
import resource
from contextlib import contextmanager
from dataclasses import replace

import pytest
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer, GenerationConfig

from relax_backends import LoraConfig, ModelConfig, Policy, TorchCritic, TorchTrainer, TrainerConfig, inspect_model
from relax_backends.trainer.export import export_model
from relax_backends.trainer.optimizer import learning_rate
from relax_core import InputError, RunError
from tiny_models import CHAT_TEMPLATE, save_tiny_model
from trainer_ranks import host_as_accelerator, saved_weights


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


@pytest.mark.parametrize("name", ["model.safetensors", "optimizer.safetensors", "trainer.json"])
def test_trainer_refuses_a_checkpoint_with_one_bit_changed(spec_of, step, tmp_path, name):
    trainer, _ = trainer_of(spec_of())
    step(trainer)
    trainer.save(tmp_path)
    whole = (tmp_path / name).read_bytes()
    for place in range(len(whole)) if name == "trainer.json" else (0, 20, 100, len(whole) // 2, len(whole) - 1):
        (tmp_path / name).write_bytes(whole[:place] + bytes([whole[place] ^ 1]) + whole[place + 1 :])
        with pytest.raises(InputError, match=name):
            trainer.load(tmp_path)
    if name == "model.safetensors":
        with pytest.raises(InputError, match="damaged"):
            export_model(spec_of(), tmp_path, tmp_path / "out")


@contextmanager
def files_of_at_most(size):
    """Writes past it fail as those to a full disk do, but for the error's number."""
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (size, limits[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)


@pytest.mark.usefixtures("capsys")  # Otherwise output is captured in a file, which has the limit too.
@pytest.mark.parametrize(("rank", "size"), [(0, 10), (0, 20_000), (2, 10), (2, 4000)])
def test_trainer_and_export_name_what_they_cannot_write(spec_of, tmp_path, rank, size):
    spec = replace(spec_of(), lora=LoraConfig(lora_rank=rank) if rank else None)
    trainer, _ = trainer_of(spec)
    trainer.save(tmp_path)
    with pytest.raises(OSError, match=r"next/model\.safetensors") as saving, files_of_at_most(size):
        trainer.save(tmp_path / "next")
    with pytest.raises(OSError, match="exported") as exporting, files_of_at_most(size):
        export_model(spec, tmp_path, tmp_path / "exported")
    assert saving.value.errno == exporting.value.errno == errno.EFBIG


@pytest.mark.parametrize(
    ("spoil", "what"), [(lambda x: x.sum() + torch.nan, "loss"), (lambda x: (x - x.detach()).sqrt().sum(), "gradient")]
)
@pytest.mark.parametrize("is_critic", [False, True])
def test_trainer_applies_nothing_that_is_not_finite(spec_of, sample_of, spoil, what, is_critic):
    class Spoiled(Likelihood):
        def __call__(self, samples, log_probs, entropy):
            return spoil(log_probs), {}

    trainer = TorchCritic(spec_of(), TrainerConfig(lr=0.1)) if is_critic else trainer_of(spec_of())[0]
    before = {key: tensor.clone() for key, tensor in trainer.weights()}
    message = f"The critic's {what} in update 1 .* --critic-lr" if is_critic else f"The {what} in update 1 .* --lr"
    with pytest.raises(RunError, match=message):
        trainer.step([sample_of([5, 6], [7, 8])], Spoiled())
    torch.testing.assert_close(dict(trainer.weights()), before, atol=0, rtol=0)
    assert not trainer._optimizer.state()


def test_trainer_does_not_save_weights_that_an_update_overflowed(spec_of, step, tmp_path):
    trainer, _ = trainer_of(spec_of(), lr=3e38, optimizer="sgd", clip_grad=0)
    step(trainer)
    with pytest.raises(RunError, match="not finite after update 1"):
        trainer.save(tmp_path)
    assert not any(tmp_path.iterdir())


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


def test_trainer_writes_the_current_format_and_loads_the_required_fields_of_the_first(spec_of, step, tmp_path):
    saved, resumed = (trainer_of(spec_of())[0] for _ in range(2))
    step(saved)
    saved.save(tmp_path)
    assert json.loads((tmp_path / "trainer.json").read_text())["format_version"] == 2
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
def test_offload_returns_the_gpus_memory(spec_of, step, pinned, monkeypatch):
    monkeypatch.setattr("relax_backends.trainer.offload.host_memory_per_gpu", lambda: 2**40 * pinned)
    trainer, policy = trainer_of(spec_of(device="cuda", dtype="bfloat16"))
    step(trainer)
    before = {name: weight.cpu() for name, weight in policy.masters.items()}
    awake = torch.cuda.memory_allocated()
    trainer.sleep()
    freed = awake - torch.cuda.memory_allocated()
    trainer.wake()
    assert freed >= 14 * policy.spec.parameter_count
    torch.testing.assert_close(dict(policy.masters), before, atol=0, rtol=0, check_device=False)
