"""What the torch trainers keep, save and sync when a model's encoders are frozen."""

from dataclasses import replace

import pytest
import torch

from relax_backends import ModelConfig, Policy, TorchTrainer, TrainerConfig, inspect_model
from relax_backends.memory import LIBRARIES, Workload, trainer_estimate
from relax_backends.trainer.checkpoint import Checkpoint
from relax_backends.trainer.export import export_model
from relax_core import InputError
from tiny_multimodal import load_processor, load_reference, tiny_multimodal
from trainer_ranks import Likelihood, RankedTrainer, saved_weights

CONFIG = TrainerConfig(lr=1e-2)


@pytest.fixture(scope="module")
def spec():
    folder = str(tiny_multimodal("smolvlm"))
    return inspect_model(ModelConfig(hf_checkpoint=folder, device="cpu", dtype="bfloat16", freeze_encoders=True))


def trainer_of(spec):
    return TorchTrainer(Policy(spec, trainable=True), CONFIG)


@pytest.mark.parametrize("sharded", [False, True])
def test_frozen_encoders_are_not_saved_or_synced_and_are_exported_unrounded(spec, sample_of, tmp_path, sharded):
    trainer = RankedTrainer(spec, CONFIG) if sharded else trainer_of(spec)
    trainer.step([sample_of([5, 6], [7, 8])], Likelihood())
    trainer.save(tmp_path)
    original, saved = dict(load_reference(spec.name).named_parameters()), saved_weights(tmp_path)
    language = {name for name in original if name.startswith(("model.text_model.", "lm_head."))}
    assert saved.keys() == dict(trainer.weights()).keys() == language != original.keys()
    export_model(spec, tmp_path, tmp_path / "out")
    exported = dict(load_reference(tmp_path / "out").named_parameters())
    torch.testing.assert_close(exported, original | saved, atol=0, rtol=0)
    assert load_processor(tmp_path / "out").image_processor


def test_frozen_encoders_cost_only_their_working_copy(spec):
    policy = Policy(spec, trainable=True)
    assert {weight.dtype for weight in policy.module.parameters()} == {torch.bfloat16}
    held = sum(weight.nbytes for weight in policy.module.parameters())
    held += 3 * sum(master.nbytes for master in policy.masters.values())
    work = Workload(longest_trained=8, longest_generated=8, samples_per_step=1)
    assert trainer_estimate(spec, CONFIG, work).resident == LIBRARIES + held


@pytest.mark.parametrize(("frozen", "message"), [(True, "with --freeze"), (False, "without --freeze")])
def test_frozen_setting_must_be_the_checkpoints(spec, tmp_path, frozen, message):
    trainer_of(replace(spec, freeze_encoders=frozen)).save(tmp_path)
    with pytest.raises(InputError, match=message):
        trainer_of(replace(spec, freeze_encoders=not frozen)).load(tmp_path)


def test_unfrozen_encoders_have_optimizer_state_after_a_step_of_text_alone(spec, sample_of, tmp_path):
    trainer = trainer_of(replace(spec, freeze_encoders=False))
    trainer.step([sample_of([5, 6], [7, 8])], Likelihood())
    trainer.save(tmp_path)
    checkpoint = Checkpoint(tmp_path)
    assert {key.partition("/")[0] for key in checkpoint.optimizer_keys()} == checkpoint.shapes.keys()
